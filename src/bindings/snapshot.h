// Tells whether some Python objects are still as they were. A decoding step asks that of every
// module's attributes and weights, which in Python would cost as much as its kernels.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "bindings/tensor_reader.h"

namespace xpufuse::bindings {

// The very objects that some dicts and lists hold.
class Containers {
 public:
  void add(nanobind::handle container) {
    (PyDict_Check(container.ptr()) ? dicts_ : lists_).push_back(container.ptr());
  }

  void take(nanobind::list& kept) {
    all_contents([&](PyObject* each) {
      contents_.push_back(each);
      kept.append(nanobind::handle(each));
      return true;
    });
  }

  [[nodiscard]] bool holds() const {
    // The weights have pushed the dicts out of the caches. In these loops the misses overlap.
    for (const PyObject* const dict : dicts_) __builtin_prefetch(dict);
    for (PyObject* const dict : dicts_) {
      Py_ssize_t first = 0;
      PyDict_Next(dict, &first, nullptr, nullptr);
    }
    std::size_t next = 0;
    return all_contents([&](const PyObject* each) {
      const std::size_t index = next++;
      return index < contents_.size() && contents_[index] == each;
    });
  }

 private:
  // Whether `visit` accepts each container's keys and values, or items, and then the container.
  template <class Visit>
  bool all_contents(Visit visit) const {
    const auto all_entries = [&](PyObject* dict) {
      PyObject* key = nullptr;
      PyObject* value = nullptr;
      for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value) != 0;) {
        if (!visit(key) || !visit(value)) return false;
      }
      return visit(dict);
    };
    const auto all_items = [&](PyObject* list) {
      const Py_ssize_t size = PyList_Size(list);
      for (Py_ssize_t index = 0; index < size; ++index) {
        if (!visit(PyList_GetItem(list, index))) return false;
      }
      return visit(list);
    };
    return std::ranges::all_of(dicts_, all_entries) && std::ranges::all_of(lists_, all_items);
  }

  std::vector<PyObject*> dicts_;
  std::vector<PyObject*> lists_;
  std::vector<PyObject*> contents_;
};

// The same for single entries of dicts that are too large to compare whole, such as a module's
// globals, and for the attributes that other objects store.
class Bindings {
 public:
  void add(nanobind::handle owner_and_name, nanobind::list& kept) {
    Binding binding{owner_and_name[0].ptr(), owner_and_name[1].ptr()};
    binding.value = look_up(binding);
    if (PyDict_CheckExact(binding.owner)) find_entry(binding);
    bindings_.push_back(binding);
    for (const nanobind::handle object : {binding.key, binding.value}) {
      if (object.is_valid()) kept.append(object);
    }
  }

  [[nodiscard]] bool holds() const {
    for (const Binding& each : bindings_) __builtin_prefetch(each.owner);
    return std::ranges::all_of(bindings_, [](const Binding& each) {
      return is_in_place(each) || look_up(each) == each.value;
    });
  }

 private:
  struct Binding {
    PyObject* owner;
    PyObject* name;
    PyObject* value = nullptr;  // Null if there is none.
    // The dict's own key, and where its entry was. Going there spares a look-up's cache misses.
    PyObject* key = nullptr;
    Py_ssize_t position = 0;
  };

  static void find_entry(Binding& binding) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t next = 0; PyDict_Next(binding.owner, &next, &key, &value) != 0;) {
      if (value == binding.value && PyObject_RichCompareBool(key, binding.name, Py_EQ) == 1) {
        binding.key = key;
        return;
      }
      binding.position = next;
    }
  }

  static bool is_in_place(const Binding& binding) {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    Py_ssize_t position = binding.position;
    return binding.key != nullptr && PyDict_Next(binding.owner, &position, &key, &value) != 0 &&
           key == binding.key && value == binding.value;
  }

  // The owner holds the value, so no reference is needed.
  static PyObject* look_up(const Binding& binding) {
    if (PyDict_CheckExact(binding.owner)) return PyDict_GetItem(binding.owner, binding.name);
    const auto value = nanobind::steal(PyObject_GetAttr(binding.owner, binding.name));
    if (!value.is_valid()) PyErr_Clear();
    return value.ptr();
  }

  std::vector<Binding> bindings_;
};

// The addresses and layouts of some tensors.
class Placements {
 public:
  void add(nanobind::handle tensor) {
    const auto native = [](nanobind::handle each) {
      return static_cast<const char*>(PyLong_AsVoidPtr(each.attr("_cdata").ptr()));
    };
    places_.push_back(
        {tensor, native(tensor), native(tensor.attr("untyped_storage")()), read(tensor)});
  }

  [[nodiscard]] bool holds() const {
    for (const Place& each : places_) {
      __builtin_prefetch(each.tensor.ptr());
      for (int line = 0; line < kTensorLines; ++line) __builtin_prefetch(each.impl + line * kLine);
      for (int line = 0; line < kStorageLines; ++line)
        __builtin_prefetch(each.storage + line * kLine);
    }
    return std::ranges::all_of(places_, [](const Place& each) {
      const Strided now = read(each.tensor);
      const Strided& then = each.layout;
      return now.data == then.data && now.element == then.element && now.rank == then.rank &&
             now.shape == then.shape && now.strides == then.strides;
    });
  }

 private:
  static constexpr std::ptrdiff_t kLine = 64;
  static constexpr int kTensorLines = 4;
  static constexpr int kStorageLines = 2;

  struct Place {
    nanobind::handle tensor;
    // PyTorch's own objects, through which a read goes. They are only ever prefetched.
    const char* impl;
    const char* storage;
    Strided layout;
  };

  // As much as can be read. The dtype may be one that no kernel knows.
  static Strided read(nanobind::handle tensor) {
    Strided layout;
    TensorReader::get().read(tensor, layout);
    return layout;
  }

  std::vector<Place> places_;
};

// Of dicts and lists, pairs of an owner and a name, functions' results, and tensors.
//
// It holds addresses, so that it hides no cycle from the garbage collector. Whoever takes it keeps
// those items alive, and `kept`, to which it adds the objects that it finds in them.
class Snapshot {
 public:
  Snapshot(const nanobind::list& items, nanobind::list kept) {
    for (const auto each : items) {
      if (PyDict_Check(each.ptr()) || PyList_Check(each.ptr())) {
        containers_.add(each);
      } else if (PyTuple_Check(each.ptr())) {
        bindings_.add(each, kept);
      } else if (PyCallable_Check(each.ptr()) != 0) {
        const nanobind::object result = each();
        results_.emplace_back(each, result);
        kept.append(result);
      } else {
        placements_.add(each);
      }
    }
    containers_.take(kept);
  }

  [[nodiscard]] bool holds() const {
    const auto is_same = [](const auto& each) { return each.first().is(each.second); };
    return containers_.holds() && bindings_.holds() && placements_.holds() &&
           std::ranges::all_of(results_, is_same);
  }

 private:
  Containers containers_;
  Bindings bindings_;
  Placements placements_;
  std::vector<std::pair<nanobind::handle, nanobind::handle>> results_;
};

inline void bind_snapshot(const nanobind::module_& module) {
  nanobind::class_<Snapshot>(module, "Snapshot")
      .def(nanobind::init<const nanobind::list&, nanobind::list>())
      .def("holds", &Snapshot::holds);
}

}  // namespace xpufuse::bindings
