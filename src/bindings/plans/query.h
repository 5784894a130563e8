// A call with constant arguments, which reads a setting before each run of a plan.
#pragma once

#include "bindings/tensor_reader.h"

namespace xpufuse::bindings {

// It goes straight to the C function where it can. The caller keeps the objects alive.
class Query {
 public:
  Query(nb::handle function, nb::handle arguments)
      : first_(function.ptr()), second_(arguments.ptr()) {
    if (!PyCFunction_Check(function.ptr())) return;
    const Py_ssize_t count = PyTuple_Size(arguments.ptr());
    const int flags = PyCFunction_GetFlags(function.ptr()) & ~METH_COEXIST;
    const auto argument = [&](int index) { return PyTuple_GetItem(arguments.ptr(), index); };
    if (count == 2 && function.is(nb::builtins()["getattr"])) {
      *this = {PyObject_GetAttr, argument(0), argument(1)};
    } else if ((count == 0 && flags == METH_NOARGS) || (count == 1 && flags == METH_O)) {
      *this = {PyCFunction_GetFunction(function.ptr()), PyCFunction_GetSelf(function.ptr()),
               count == 0 ? nullptr : argument(0)};
    }
  }

  nb::object operator()() const { return owned(call_(first_, second_)); }

  bool gives(nb::handle expected) const {
    const nb::object found = (*this)();
    return found.is(expected) || found.equal(expected);
  }

 private:
  Query(PyCFunction call, PyObject* first, PyObject* second)
      : call_(call), first_(first), second_(second) {}

  PyCFunction call_ = PyObject_CallObject;
  PyObject* first_;
  PyObject* second_;
};

}  // namespace xpufuse::bindings
