#include <unordered_set>

#include "bindings/operators.h"
#include "bindings/torch_allocator.h"
#include "xpufuse/cuda.h"

namespace xpufuse::bindings {
namespace {

// PyTorch lends CUDA memory without a tensor, at a fraction of the cost, on the current device.
class CudaAllocator : public TorchAllocator {
 public:
  CudaAllocator(nb::object allocate, int device, nb::int_ stream)
      : TorchAllocator(std::move(allocate)), device_(device), stream_(std::move(stream)) {}

  void* allocate(std::size_t bytes) override {
    const nb::gil_scoped_acquire gil;
    if (nb::cast<int>(current_device_()) != device_) return TorchAllocator::allocate(bytes);
    void* memory = PyLong_AsVoidPtr(allocate_raw_(bytes, stream_).ptr());
    raw_.insert(memory);
    return memory;
  }

  void release(void* memory) noexcept override {
    const nb::gil_scoped_acquire gil;
    if (raw_.erase(memory) == 0) {
      TorchAllocator::release(memory);
      return;
    }
    PyObject* const done =
        PyObject_CallFunction(release_raw_.ptr(), "N", PyLong_FromVoidPtr(memory));
    if (done == nullptr) PyErr_WriteUnraisable(release_raw_.ptr());
    Py_XDECREF(done);
  }

  Stream make_stream(bool portable) {
    Stream stream = cuda::make_stream(device_, PyLong_AsVoidPtr(stream_.ptr()), *this);
    stream.portable = portable;
    return stream;
  }

 private:
  int device_;
  nb::int_ stream_;
  nb::module_ core_ = nb::module_::import_("torch._C");
  nb::object current_device_ = core_.attr("_cuda_getDevice");
  nb::object allocate_raw_ = core_.attr("_cuda_cudaCachingAllocator_raw_alloc");
  nb::object release_raw_ = core_.attr("_cuda_cudaCachingAllocator_raw_delete");
  std::unordered_set<void*> raw_;  // Guarded by the GIL.
};

}  // namespace
}  // namespace xpufuse::bindings

NB_MODULE(_cuda, module) {
  namespace nb = nanobind;
  using xpufuse::bindings::CudaAllocator;
  xpufuse::bindings::bind_operators(module);
  module.def("check_device", &xpufuse::cuda::check_device);
  nb::class_<CudaAllocator>(module, "Allocator")
      .def(nb::init<nb::object, int, nb::int_>())
      .def("make_stream", &CudaAllocator::make_stream, nb::keep_alive<0, 1>());
}
