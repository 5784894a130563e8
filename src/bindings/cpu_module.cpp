#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "bindings/attention_dropout.h"
#include "bindings/buffer.h"
#include "bindings/casters.h"
#include "bindings/operators.h"
#include "bindings/pooled_storage.h"
#include "xpufuse/cpu.h"

namespace xpufuse::bindings {
namespace {

// As torch.OutOfMemoryError, which is what a loop that retries with a smaller batch catches.
void translate_out_of_memory(const std::exception_ptr& thrown, void* python_type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const cpu::OutOfMemory& error) {
    PyErr_SetString(static_cast<PyObject*>(python_type), error.what());
  }
}

}  // namespace
}  // namespace xpufuse::bindings

NB_MODULE(_cpu, module) {
  namespace cpu = xpufuse::cpu;
  xpufuse::bindings::bind_operators(module);
  xpufuse::bindings::bind_buffer(module);
  xpufuse::bindings::bind_attention_dropout(module);
  nanobind::register_exception_translator(
      &xpufuse::bindings::translate_out_of_memory,
      nanobind::getattr(nanobind::module_::import_("torch"), "OutOfMemoryError").release().ptr());
  module.def("instruction_sets", &cpu::instruction_sets);
  module.def("make_stream", &cpu::make_stream);
  module.def("can_lend", &xpufuse::bindings::can_lend);
  module.def("lend", &xpufuse::bindings::lend);
  module.def("empty_pool", &cpu::empty_pool);
  module.def("pool_usage", [] {
    const auto usage = cpu::pool_usage();
    return std::pair{usage.in_use, usage.reserved};
  });
  module.def("measure_fma_peak", &cpu::measure_fma_peak,
             nanobind::call_guard<nanobind::gil_scoped_release>());
}
