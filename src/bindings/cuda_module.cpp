#include "bindings/operators.h"
#include "bindings/torch_allocator.h"
#include "xpufuse/cuda.h"

NB_MODULE(_cuda, module) {
  using xpufuse::bindings::TorchAllocator;
  xpufuse::bindings::bind_operators(module);
  xpufuse::bindings::bind_torch_allocator(module);
  module.def(
      "make_stream",
      [](int device, const nanobind::int_& stream, TorchAllocator& workspace) {
        return xpufuse::cuda::make_stream(device, PyLong_AsVoidPtr(stream.ptr()), workspace);
      },
      nanobind::keep_alive<0, 3>());
}
