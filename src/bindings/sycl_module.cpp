#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>

#include <bit>

#include "bindings/operators.h"
#include "bindings/torch_allocator.h"
#include "xpufuse/sycl.h"

// A queue is its address, as torch.xpu gives it.
NB_MODULE(_sycl, module) {
  namespace xpu = xpufuse::xpu;
  using xpufuse::bindings::TorchAllocator;
  xpufuse::bindings::bind_operators(module);
  xpufuse::bindings::bind_torch_allocator(module);
  module.def(
      "make_stream",
      [](std::uintptr_t queue, TorchAllocator& workspace, bool portable, bool deterministic,
         bool tf32, bool blocking) {
        auto stream = xpu::make_stream(std::bit_cast<void*>(queue), workspace,
                                       {deterministic, tf32, blocking, /*xmx=*/true});
        stream->portable = portable;
        return stream;
      },
      nanobind::keep_alive<0, 2>());
  module.def("cpu_queue", [] { return std::bit_cast<std::uintptr_t>(xpu::cpu_queue()); });
  module.def("device_of", [](std::uintptr_t queue) {
    const auto [name, architecture] = xpu::device_of(std::bit_cast<void*>(queue));
    return std::pair{name, architecture};
  });
}
