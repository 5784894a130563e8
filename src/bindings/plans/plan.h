// What a call did for one signature, as steps that can be run again on other tensors.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "bindings/launch.h"
#include "bindings/plans/query.h"

namespace xpufuse::bindings {

// Each holds a tensor, a float or an object, from the step that makes it to the last that uses it.
using Slots = std::vector<nb::object>;

// An argument or a result, in terms of slots.
struct Value {
  enum class Kind : std::uint8_t { constant, slot, tuple, list, dict };

  Kind kind = Kind::constant;
  int slot = -1;
  nb::handle object{};         // The constant, or a named tuple's type.
  std::vector<Value> items{};  // A dict's keys and values alternate.

  // NOLINTNEXTLINE(misc-no-recursion): as deep as the value is nested.
  nb::object in(const Slots& slots) const {
    if (kind == Kind::constant) return nb::borrow(object);
    if (kind == Kind::slot) return slots[slot];
    const auto count = static_cast<Py_ssize_t>(items.size());
    if (kind == Kind::dict) {
      nb::dict dict;
      for (Py_ssize_t at = 0; at < count; at += 2) dict[items[at].object] = items[at + 1].in(slots);
      return dict;
    }
    const auto set = kind == Kind::list ? PyList_SetItem : PyTuple_SetItem;
    nb::object sequence = owned(kind == Kind::list ? PyList_New(count) : PyTuple_New(count));
    for (Py_ssize_t at = 0; at < count; ++at) {
      set(sequence.ptr(), at, items[at].in(slots).release().ptr());
    }
    return object.is_valid() ? nb::handle(reinterpret_cast<PyObject*>(&PyTuple_Type))
                                   .attr("__new__")(object, sequence)
                             : sequence;
  }

  template <class Visit>
  // NOLINTNEXTLINE(misc-no-recursion)
  void each_slot(const Visit& visit) const {
    if (kind == Kind::slot) visit(slot);
    for (const Value& item : items) item.each_slot(visit);
  }
};

// A plan holds only while `function(*arguments)` gives what it gave.
struct Guard {
  nb::handle function;
  Value arguments;
  nb::handle expected;
  std::optional<Query> query{};  // The same call, if its arguments are constants.

  bool holds_for(const Slots& inputs) const {
    return query ? query->gives(expected) : Query(function, arguments.in(inputs)).gives(expected);
  }
};

struct Output {
  int index = -1;  // In the call's result, or -1 for all of it.
  int slot = -1;
  // What later steps assume of a tensor whose layout PyTorch chose.
  std::shared_ptr<const Strided> layout{};
};

struct Step {
  enum class Kind : std::uint8_t {
    pure,    // A call that is left out if nothing uses its result.
    call,    // Any other call of PyTorch's.
    opaque,  // A call of Python code, which sees its tensors' layouts for itself.
    launch,
    // A call's last argument may be a function, whose steps come first and are passed over.
    skip,
    finish,  // Ends the plan or such a function, with `arguments` as the result.
  };

  Kind kind = Kind::call;
  nb::handle function{};
  nb::handle condition{};  // If there is one, the step runs only while it is true.
  Value arguments{};
  Value keywords{};
  std::vector<Output> outputs{};
  // For `skip`, the call's index. For that call, where its function starts, and its parameter.
  int partner = -1;
  int parameter = -1;
  std::unique_ptr<Launch> launch{};
  std::vector<int> released{};

  template <class Visit>
  void each_input(const Visit& visit) const {
    arguments.each_slot(visit);
    keywords.each_slot(visit);
    if (!launch) return;
    for (const auto& field : launch->fields) {
      if (field.slot >= 0) visit(field.slot);
    }
  }
};

struct PreparedPlan {
  nb::list kept;  // Owns every object that the rest refers to.
  std::vector<Guard> guards;
  std::vector<Step> steps;  // Empty if the call cannot be repeated, and runs its Python each time.
  std::size_t slots = 0;
  // Whether it only calls PyTorch, as a refusal does, so that no kernel of ours reads its inputs.
  bool is_stock = false;

  nb::handle keep(nb::handle object) {
    kept.append(object);
    return object;
  }

  bool holds_for(const Slots& inputs) const {
    return std::ranges::all_of(guards, [&](const Guard& each) { return each.holds_for(inputs); });
  }
};

}  // namespace xpufuse::bindings
