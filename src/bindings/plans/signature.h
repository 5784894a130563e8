// All that a plan may assume of a call's arguments, and the values that it takes afresh each time.
#pragma once

#include <bit>
#include <span>
#include <utility>
#include <vector>

#include "bindings/tensor_reader.h"

namespace xpufuse::bindings {

class Signature {
 public:
  using Key = std::vector<std::int64_t>;

  // What the key does not fix: tensors, floats, and objects with `signature_fields`.
  std::vector<nb::object> inputs;
  // The objects that the key names by their addresses, which a plan must therefore keep alive.
  std::vector<nb::handle> constants;
  Key key;

  // `constant_types` are those whose instances never change, and are told apart by identity.
  explicit Signature(std::span<const nb::object> constant_types)
      : constant_types_(constant_types) {}

  void clear() {
    inputs.clear();
    constants.clear();
    key.clear();
    fixes_floats_ = false;
  }

  // False for a value that the key cannot describe.
  // NOLINTNEXTLINE(misc-no-recursion): as deep as the arguments are nested.
  bool add(nb::handle value, int depth = 0) {
    PyObject* const object = value.ptr();
    if (object == Py_None || object == Py_True || object == Py_False) {
      key.push_back(address_of(value));
      return true;
    }
    if (tensors_.has_plain_type(value)) return add_tensor(value);
    if (depth > kMostNesting) return false;
    key.push_back(address_of(value.type()));
    if (PyTuple_CheckExact(object)) {
      return add_items(value, PyTuple_Size(object), PyTuple_GetItem, depth);
    }
    if (PyUnicode_CheckExact(object)) {
      key.push_back(PyObject_Hash(object));
      return true;
    }
    if (PyLong_CheckExact(object)) {
      int overflow = 0;
      key.push_back(PyLong_AsLongLongAndOverflow(object, &overflow));
      return overflow == 0;
    }
    if (PyFloat_CheckExact(object)) {
      if (fixes_floats_) {
        key.push_back(std::bit_cast<std::int64_t>(PyFloat_AsDouble(object)));
      } else {
        inputs.push_back(nb::borrow(value));
      }
      return true;
    }
    if (PyList_CheckExact(object))
      return add_items(value, PyList_Size(object), PyList_GetItem, depth);
    if (PyDict_CheckExact(object)) return add_dict(value, depth);
    if (PyTuple_Check(object)) {
      constants.push_back(value.type());
      return add_items(value, PyTuple_Size(object), PyTuple_GetItem, depth);
    }
    return add_object(value, depth);
  }

  // This is the slowest fact to read, and PyTorch's own calls do without it. So it is not in the
  // key.
  bool has_negated_tensor() const {
    return std::ranges::any_of(inputs, [&](const nb::object& input) {
      return tensors_.has_plain_type(input) && tensors_.is_neg(input);
    });
  }

  static std::size_t hash(const Key& key) {
    std::uint64_t hash = 0;
    for (const auto word : key) {
      hash = (std::rotl(hash, 23) ^ static_cast<std::uint64_t>(word)) * 0x9E3779B97F4A7C15U;
    }
    return hash ^ (hash >> 32);
  }

  // With the floats' values.
  std::size_t full_hash() const {
    Key numbers{static_cast<std::int64_t>(hash(key))};
    for (const auto& input : inputs) {
      if (!PyFloat_CheckExact(input.ptr())) continue;
      numbers.push_back(std::bit_cast<std::int64_t>(PyFloat_AsDouble(input.ptr())));
    }
    return hash(numbers);
  }

  // Called when the module loads.
  static nb::handle device_type() {
    static const nb::handle type = nb::getattr(nb::module_::import_("torch"), "device").release();
    return type;
  }

 private:
  static constexpr int kMostNesting = 16;
  // Kernels and views ask for no more than this.
  static constexpr std::uintptr_t kAlignment = 16;

  static std::int64_t address_of(nb::handle value) {
    return reinterpret_cast<std::intptr_t>(value.ptr());
  }

  // Whether the same object was given earlier, which the key then says.
  bool is_repeated(nb::handle value) {
    for (std::size_t index = 0; index < inputs.size(); ++index) {
      if (!inputs[index].is(value)) continue;
      key.push_back(-1 - static_cast<std::int64_t>(index));
      return true;
    }
    inputs.push_back(nb::borrow(value));
    return false;
  }

  bool add_tensor(nb::handle value) {
    if (is_repeated(value)) return true;
    Strided tensor;
    if (!tensors_.read(value, tensor)) return false;
    // A tensor of implied zeros has no memory. Nor has a freed one, which backward may not read.
    if (tensor.data == nullptr && value.attr("_is_zerotensor")().is(Py_True)) return false;
    std::int64_t facts = 1;  // So that it is never taken for an address.
    for (const std::int64_t fact :
         {static_cast<int>(tensor.element), static_cast<int>(tensor.device.type),
          tensor.device.index & 0xFF, tensor.rank,
          static_cast<int>(reinterpret_cast<std::uintptr_t>(tensor.data) % kAlignment) * 2 +
              static_cast<int>(tensors_.requires_grad(value))}) {
      facts = facts << 12 | fact;
    }
    key.push_back(facts);
    for (int dim = 0; dim < tensor.rank; ++dim) {
      key.push_back(tensor.shape[dim]);
      key.push_back(tensor.strides[dim]);
    }
    return true;
  }

  // NOLINTBEGIN(misc-no-recursion)
  bool add_items(nb::handle sequence, Py_ssize_t count, PyObject* (*item)(PyObject*, Py_ssize_t),
                 int depth) {
    key.push_back(count);
    for (Py_ssize_t index = 0; index < count; ++index) {
      // Another thread may change a list meanwhile.
      const nb::object each = nb::borrow(item(sequence.ptr(), index));
      if (!each.is_valid()) throw nb::python_error();
      if (!add(each, depth + 1)) return false;
    }
    return true;
  }

  bool add_dict(nb::handle dict, int depth) {
    const Py_ssize_t count = PyDict_Size(dict.ptr());
    key.push_back(count);
    if (count == 0) return true;
    PyObject* name = nullptr;
    PyObject* item = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, &name, &item) != 0;) {
      if (!PyUnicode_CheckExact(name)) return false;
      key.push_back(PyObject_Hash(name));
      if (!add(item, depth + 1)) return false;
    }
    return true;
  }

  bool add_object(nb::handle value, int depth) {
    if (value.type().is(device_type())) {
      key.push_back(PyObject_Hash(value.ptr()));
      return true;
    }
    const auto is_its_type = [&](const nb::object& type) {
      return PyType_IsSubtype(Py_TYPE(value.ptr()), reinterpret_cast<PyTypeObject*>(type.ptr())) !=
             0;
    };
    if (std::ranges::any_of(constant_types_, is_its_type)) {
      constants.push_back(value);
      key.push_back(address_of(value));
      return true;
    }
    const nb::object fields = nb::getattr(value.type(), "signature_fields", nb::none());
    if (!PyTuple_Check(fields.ptr())) return false;
    constants.push_back(value.type());
    if (is_repeated(value)) return true;
    const bool fixed_floats = std::exchange(fixes_floats_, true);
    bool is_described = true;
    for (const nb::handle name : fields) {
      is_described = is_described && add(nb::getattr(value, name), depth + 1);
    }
    fixes_floats_ = fixed_floats;
    return is_described;
  }
  // NOLINTEND(misc-no-recursion)

  const TensorReader& tensors_ = TensorReader::get();
  std::span<const nb::object> constant_types_;
  bool fixes_floats_ = false;
};

}  // namespace xpufuse::bindings
