// A plan while it is being written. xpufuse/runtime/recorder.py tells it what the call does.
#pragma once

#include <unordered_map>

#include "bindings/plans/plan.h"
#include "bindings/plans/tidying.h"

namespace xpufuse::bindings {

class Draft {
 public:
  // With `keeps_tensors`, a tensor that is no input becomes a constant, and so does its address.
  Draft(const Slots& inputs, bool keeps_tensors)
      : plan_(std::make_shared<PreparedPlan>()), keeps_tensors_(keeps_tensors) {
    for (const auto& input : inputs) {
      if (PyFloat_CheckExact(input.ptr())) {
        float_slots.append(origins_.size());
        origins_.emplace_back();
      } else {
        new_slot(input);
      }
    }
  }

  // In the order of the arguments. Python puts a float with a `slot` and a `draft` in their place.
  nb::list float_slots;
  bool is_repeatable = true;

  void add_guard(nb::handle function, nb::handle arguments, nb::handle expected) {
    if (!is_repeatable) return;
    Guard guard{keep(function), value_of(arguments, false), keep(expected)};
    if (is_constant(guard.arguments)) guard.query.emplace(function, arguments);
    plan_->guards.push_back(std::move(guard));
  }

  // Each of these follows the call itself, and is given its result.
  void add_call(Step::Kind kind, nb::handle function, nb::handle arguments, nb::handle keywords,
                nb::handle result) {
    if (!is_repeatable) return;
    const bool assumes_layout = kind != Step::Kind::opaque;
    Step step{.kind = kind, .function = keep(function)};
    step.arguments = value_of(arguments, assumes_layout);
    if (PyObject_IsTrue(keywords.ptr()) == 1) {
      step.keywords = value_of(keywords, assumes_layout);
      if (std::ranges::all_of(step.keywords.items, is_constant)) {
        step.keywords = {.object = keep(step.keywords.in({}))};
      }
    }
    const nb::handle first = nb::len(arguments) > 0 ? PyTuple_GetItem(arguments.ptr(), 0) : Py_None;
    if (PyTuple_Check(result.ptr()) || PyList_Check(result.ptr())) {
      int index = 0;
      for (const nb::handle item : result) {
        if (!item.is_none()) add_output(step, index, item, first);
        ++index;
      }
    } else if (!result.is_none() && (kind == Step::Kind::opaque || !is_known(result))) {
      add_output(step, -1, result, first);
    }
    plan_->steps.push_back(std::move(step));
  }

  // A function of sizes, strides and a dtype, which makes an empty tensor on a device of its own.
  void add_allocation(nb::handle function, nb::handle arguments, nb::handle result) {
    add_call(Step::Kind::pure, function, arguments, nb::none(), result);
    Strided layout;
    if (!is_repeatable || !tensors_.read(result, layout) || layout.numel() == 0) return;
    std::int64_t extent = 1;
    for (int dim = 0; dim < layout.rank; ++dim)
      extent += (layout.shape[dim] - 1) * layout.strides[dim];
    origins_.back().bytes = extent * layout.item_size();
  }

  // A call whose result is not used, which is made only while `condition` is true.
  void add_conditional(nb::handle condition, nb::handle function, nb::handle arguments) {
    add_call(Step::Kind::opaque, function, arguments, nb::none(), nb::none());
    if (is_repeatable) plan_->steps.back().condition = keep(condition);
  }

  void add_launch(const nb::capsule& capsule) {
    if (!is_repeatable) return;
    auto launch =
        std::make_unique<Launch>(std::move(*static_cast<Launch*>(capsule.data(Launch::kCapsule))));
    std::erase_if(launch->fields, [&](Launch::Field& field) { return !varies(field); });
    plan_->steps.push_back({.kind = Step::Kind::launch, .launch = std::move(launch)});
  }

  // The steps until end_nested() are a function of this one argument, for the next call after it.
  void begin_nested(nb::handle argument) {
    parameter_ = new_slot(argument);
    plan_->steps.push_back({.kind = Step::Kind::skip});
  }

  void end_nested(nb::handle result) {
    plan_->steps.push_back({.kind = Step::Kind::finish, .arguments = value_of(result, true)});
  }

  void add_nesting_call(nb::handle function, nb::handle arguments, nb::handle result) {
    add_call(Step::Kind::opaque, function, arguments, nb::none(), result);
    if (is_repeatable) plan_->steps.back().parameter = parameter_;
  }

  void finish(nb::handle result) {
    plan_->steps.push_back({.kind = Step::Kind::finish, .arguments = value_of(result, false)});
    is_finished_ = true;
  }

  // Null if the call was not recorded to its end.
  std::shared_ptr<PreparedPlan> take_plan() {
    if (!is_repeatable) plan_->steps.clear();
    tidy(*plan_, origins_);
    is_repeatable = false;
    known_.clear();
    if (!is_finished_) plan_.reset();
    return std::move(plan_);
  }

 private:
  struct Known {
    int slot;
    // Weak for a tensor, so that temporaries die as they would without a recorder.
    nb::object reference;
  };

  static bool is_constant(const Value& value) { return value.kind == Value::Kind::constant; }

  nb::handle keep(nb::handle object) { return plan_->keep(object); }

  int new_slot(nb::handle object) {
    const int slot = static_cast<int>(origins_.size());
    origins_.push_back({.root = slot});
    known_[object.ptr()] = {slot, tensors_.is_tensor(object)
                                      ? owned(PyWeakref_NewRef(object.ptr(), nullptr))
                                      : nb::borrow(object)};
    return slot;
  }

  bool is_known(nb::handle object) const {
    const auto found = known_.find(object.ptr());
    if (found == known_.end()) return false;
    const nb::object& reference = found->second.reference;
    return reference.is(object) || reference().is(object);
  }

  // -1 for a constant.
  int slot_of(nb::handle object, bool assumes_layout) {
    if (PyFloat_Check(object.ptr()) && !PyFloat_CheckExact(object.ptr())) {
      const nb::object draft = nb::getattr(object, "draft", nb::none());
      const bool is_ours = nb::isinstance<Draft>(draft) && nb::inst_ptr<Draft>(draft) == this;
      return is_ours ? nb::cast<int>(object.attr("slot")) : -1;
    }
    if (!is_known(object)) {
      if (tensors_.is_tensor(object) && !keeps_tensors_) is_repeatable = false;
      return -1;
    }
    const int slot = known_.at(object.ptr()).slot;
    origins_[slot].is_assumed |= assumes_layout;
    return slot;
  }

  // NOLINTNEXTLINE(misc-no-recursion): as deep as the value is nested.
  Value value_of(nb::handle object, bool assumes_layout) {
    Value value;
    if (PyDict_CheckExact(object.ptr())) {
      value.kind = Value::Kind::dict;
      for (const auto [name, item] : nb::borrow<nb::dict>(object)) {
        value.items.push_back({.object = keep(name)});
        value.items.push_back(value_of(item, assumes_layout));
      }
      return value;
    }
    const bool is_tuple = PyTuple_Check(object.ptr());
    if (!is_tuple && !PyList_CheckExact(object.ptr())) {
      value.slot = slot_of(object, assumes_layout);
      if (value.slot >= 0) return {.kind = Value::Kind::slot, .slot = value.slot};
      // A plan that will not run must not keep the tensor that was the reason.
      return {.object = is_repeatable || !tensors_.is_tensor(object) ? keep(object) : Py_None};
    }
    value.kind = is_tuple ? Value::Kind::tuple : Value::Kind::list;
    value.items.reserve(nb::len(object));
    for (const nb::handle item : object) value.items.push_back(value_of(item, assumes_layout));
    if (is_tuple && is_repeatable && std::ranges::all_of(value.items, is_constant)) {
      return {.object = keep(object)};
    }
    if (is_tuple && nb::hasattr(object.type(), "_fields")) value.object = keep(object.type());
    return value;
  }

  void add_output(Step& step, int index, nb::handle result, nb::handle first) {
    if (!tensors_.is_tensor(result)) {
      // Equal numbers and names may be one object, so they could not be told from constants.
      is_repeatable &= step.kind == Step::Kind::opaque && !PyLong_Check(result.ptr()) &&
                       !PyFloat_Check(result.ptr()) && !PyUnicode_Check(result.ptr());
      step.outputs.push_back({index, new_slot(result)});
      return;
    }
    Strided layout;
    const bool is_readable = tensors_.read(result, layout);
    const int source = slot_of(first, false);
    const int slot = new_slot(result);
    step.outputs.push_back({index, slot});
    if (!is_readable) return;
    Origin& origin = origins_[slot];
    if (step.kind != Step::Kind::pure) {
      step.outputs.back().layout = std::make_shared<Strided>(layout);
    } else if (layout.numel() > 0 && is_view_of(result, first)) {
      origin.root = source < 0 ? -1 : origins_[source].root;
      origin.offset =
          (source < 0 ? 0 : origins_[source].offset) +
          (static_cast<std::byte*>(layout.data) - static_cast<std::byte*>(tensors_.address(first)));
    }
  }

  bool is_view_of(nb::handle result, nb::handle source) const {
    Strided layout;
    return tensors_.read(source, layout) && layout.numel() > 0 &&
           is_alias_of_(result, source).is(Py_True);
  }

  // Says where the field's value will come from, if it is not the same for every call.
  bool varies(Launch::Field& field) {
    const nb::handle source = std::exchange(field.source, {});
    if (field.kind == Launch::Field::Kind::list) return true;
    field.slot = slot_of(source, true);
    if (field.slot >= 0 && field.kind == Launch::Field::Kind::address) {
      field.offset = origins_[field.slot].offset;
      field.slot = origins_[field.slot].root;
    }
    if (field.slot < 0 && is_repeatable) keep(source);
    return field.slot >= 0;
  }

  const TensorReader& tensors_ = TensorReader::get();
  nb::object is_alias_of_ = PausedRecorder::stack().core.attr("_is_alias_of");
  std::shared_ptr<PreparedPlan> plan_;
  std::vector<Origin> origins_;
  std::unordered_map<PyObject*, Known> known_;
  int parameter_ = -1;  // The nested function's.
  bool keeps_tensors_;
  bool is_finished_ = false;
};

}  // namespace xpufuse::bindings
