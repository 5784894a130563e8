#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "bindings/buffer.h"
#include "bindings/casters.h"
#include "bindings/operators.h"
#include "xpufuse/cpu.h"

namespace xpufuse::bindings {
namespace {

namespace nb = nanobind;

// DLPack's DLManagedTensor, followed by what it points to. nanobind's own export would take the GIL
// to free a tensor, which autograd's threads do without it.
struct Loan {
  nb::dlpack::dltensor tensor;
  void* context = nullptr;
  void (*deleter)(Loan*) = [](Loan* loan) {
    cpu::buffer_pool().release(loan->tensor.data);
    delete loan;
  };
  std::vector<std::int64_t> shape{};
  std::vector<std::int64_t> strides{};
};

// Pool memory for a dense tensor, as a capsule for torch.from_dlpack. It returns to the pool when
// the tensor's last view dies.
nb::capsule lend(std::vector<std::int64_t> shape, std::vector<std::int64_t> strides, DType dtype) {
  if (shape.size() != strides.size()) throw std::invalid_argument("lend: one stride per size");
  std::int64_t bytes = size_of(dtype);
  for (const auto size : shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) throw std::bad_alloc();
  }
  const auto code =
      dtype == DType::bfloat16 ? nb::dlpack::dtype_code::Bfloat : nb::dlpack::dtype_code::Float;

  auto loan = std::make_unique<Loan>();
  loan->shape = std::move(shape);
  loan->strides = std::move(strides);
  loan->tensor = {
      .data = cpu::buffer_pool().allocate(bytes),
      .device = {nb::device::cpu::value, 0},
      .ndim = static_cast<std::int32_t>(loan->shape.size()),
      .dtype = {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1},
      .shape = loan->shape.data(),
      .strides = loan->strides.data()};

  // Whoever takes the tensor renames the capsule.
  const auto discard = [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor") == 0) return;
    auto* untaken = static_cast<Loan*>(PyCapsule_GetPointer(capsule, "dltensor"));
    untaken->deleter(untaken);
  };
  return nb::steal<nb::capsule>(PyCapsule_New(loan.release(), "dltensor", discard));
}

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
  nanobind::register_exception_translator(
      &xpufuse::bindings::translate_out_of_memory,
      nanobind::getattr(nanobind::module_::import_("torch"), "OutOfMemoryError").release().ptr());
  module.def("instruction_sets", &cpu::instruction_sets);
  module.def("make_stream", &cpu::make_stream);
  module.def("lend", &xpufuse::bindings::lend);
  module.def("empty_pool", &cpu::empty_pool);
  module.def("pool_usage", [] {
    const auto usage = cpu::pool_usage();
    return std::pair{usage.in_use, usage.reserved};
  });
  module.def("measure_fma_peak", &cpu::measure_fma_peak,
             nanobind::call_guard<nanobind::gil_scoped_release>());
}
