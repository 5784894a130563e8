#include "gpu/device/backend.h"

#include <stdexcept>
#include <string>

#include "cuda/device/runtime.h"
#include "gpu/device/matrix_units.h"
#include "xpufuse/cuda.h"

namespace xpufuse::cuda {

Stream make_stream(int device, void* cuda_stream, Allocator& workspace) {
  const Stream stream{
      .backend = &gpu::backend, .workspace = &workspace, .queue = cuda_stream, .device = device};
  if (const int architecture = device_of(stream).architecture; architecture < 75) {
    throw std::runtime_error("CUDA device " + std::to_string(device) + " is sm_" +
                             std::to_string(architecture) + ", but the kernels need sm_75");
  }
  return stream;
}

}  // namespace xpufuse::cuda

namespace xpufuse::gpu {

bool has_tiles(const Stream& stream) { return cuda::device_of(stream).architecture >= 80; }
int count_cores(const Stream& stream) { return cuda::device_of(stream).multiprocessors; }

}  // namespace xpufuse::gpu
