#include "gpu/device/backend.h"

#include <map>
#include <mutex>
#include <new>
#include <stdexcept>
#include <string>

#include "cuda/device/probes.h"
#include "cuda/device/runtime.h"
#include "gpu/device/matrix_units.h"
#include "xpufuse/cuda.h"

namespace xpufuse::cuda {
namespace {

// Has the driver find the kernel's binary, or compile its PTX, as a launch would.
cudaError_t try_to_load(const void* kernel) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);
  if (status != cudaSuccess) cudaGetLastError();
  // That says nothing about the code, and must not be remembered.
  if (status == cudaErrorMemoryAllocation) throw std::bad_alloc();
  return status;
}

struct Code {
  cudaError_t status;  // Of the kernels that the plans take for granted.
  bool has_tiles;
};

// Loading needs a context, so a device is asked only when it gets a stream.
Code code_for(const Stream& stream) {
  static std::mutex mutex;
  static std::map<int, Code> known;
  const std::scoped_lock lock(mutex);
  if (const auto found = known.find(stream.device); found != known.end()) return found->second;

  const int architecture = device_of(stream).architecture;
  const DeviceGuard guard(stream);
  cudaError_t status = try_to_load(shared_probe());
  if (status == cudaSuccess && architecture == 90) status = try_to_load(hopper_probe());
  const bool has_tiles = architecture >= 80 && try_to_load(tiles_probe()) == cudaSuccess;
  return known[stream.device] = {status, has_tiles};
}

std::runtime_error refusal(const Stream& stream, const std::string& reason) {
  return std::runtime_error("CUDA device " + std::to_string(stream.device) + " is sm_" +
                            std::to_string(device_of(stream).architecture) + ", " + reason);
}

}  // namespace

void check_device(int device) {
  const Stream stream{.device = device};
  if (device_of(stream).architecture < 75) throw refusal(stream, "but the kernels need sm_75");
}

Stream make_stream(int device, void* cuda_stream, Allocator& workspace) {
  check_device(device);
  const Stream stream{
      .backend = &gpu::backend, .workspace = &workspace, .queue = cuda_stream, .device = device};
  if (const cudaError_t status = code_for(stream).status; status != cudaSuccess) {
    throw refusal(stream, std::string("and cannot load this build's kernels (") +
                              cudaGetErrorString(status) +
                              "); update the driver, or build with that architecture in "
                              "XPUFUSE_CUDA_ARCHITECTURES");
  }
  return stream;
}

}  // namespace xpufuse::cuda

namespace xpufuse::gpu {

bool has_tiles(const Stream& stream) { return cuda::code_for(stream).has_tiles; }
int count_cores(const Stream& stream) { return cuda::device_of(stream).multiprocessors; }

}  // namespace xpufuse::gpu
