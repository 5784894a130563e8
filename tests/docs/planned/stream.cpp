// A stream for asking the plans that are linked with this file. Its device is an architecture.
#include <new>

#include "cuda/device/properties.h"
#include "gpu/device/backend.h"
#include "gpu/device/matrix_units.h"
#include "sycl/device/context.h"
#include "sycl/gemm/product.h"

namespace xpufuse {
namespace {

struct NoMemory final : Allocator {
  void* allocate(std::size_t /*bytes*/) override { throw std::bad_alloc(); }
  void release(void* /*memory*/) noexcept override {}
};

}  // namespace

const cuda::Device& cuda::device_of(const Stream& stream) {
  static Device device;
  device.architecture = stream.device;
  return device;
}

// The Intel GPU has XMX, and the NVIDIA ones are from sm_80 on.
bool gpu::has_tiles(const Stream& /*stream*/) { return true; }

// It has oneDNN too, and the table's operands are far from too large for that.
Plan xpu::plan_product(const Stream& /*stream*/, std::initializer_list<std::int64_t> /*elements*/) {
  return {"onednn"};
}

extern "C" [[gnu::visibility("default")]] const Stream* planned_stream(int architecture) {
  static NoMemory workspace;
  static const xpu::Context context{gpu::backend};
  static Stream stream;
  stream = {.backend = &context, .workspace = &workspace, .device = architecture};
  return &stream;
}

}  // namespace xpufuse
