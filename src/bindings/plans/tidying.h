// Makes a recorded plan cheap to run: without unused steps, and with few allocations.
#pragma once

#include <map>
#include <ranges>

#include "bindings/plans/plan.h"

namespace xpufuse::bindings {

// Where a slot's tensor lies. A kernel takes a view's address from its root, so the view itself
// is made only if PyTorch or the caller needs it.
struct Origin {
  int root = -1;  // -1 in a constant.
  std::ptrdiff_t offset = 0;
  bool is_assumed = false;    // Whether a step relies on the tensor's layout.
  std::ptrdiff_t bytes = -1;  // Of an allocation.
};

inline void drop_unused_steps(PreparedPlan& plan, const std::vector<Origin>& origins) {
  std::vector<bool> is_used(plan.slots);
  const auto is_idle = [](const Step& step) {
    return step.kind == Step::Kind::pure && step.outputs.empty();
  };
  for (Step& step : std::views::reverse(plan.steps)) {
    std::erase_if(step.outputs, [&](const Output& output) { return !is_used[output.slot]; });
    if (is_idle(step)) continue;
    for (Output& output : step.outputs) {
      if (!origins[output.slot].is_assumed) output.layout.reset();
    }
    step.each_input([&](int slot) { is_used[slot] = true; });
  }
  std::erase_if(plan.steps, is_idle);
}

// Small temporaries that only kernels see become parts of one allocation.
class Scratch {
 public:
  Scratch(PreparedPlan& plan, const std::vector<Origin>& origins)
      : plan_(plan), origins_(origins), last_use_(plan.slots), offsets_(plan.slots, -1) {}

  void share() {
    note_uses();
    int count = 0;
    for (int index = 0; index < std::ssize(plan_.steps); ++index) count += place(index) ? 1 : 0;
    if (count < 2) return;

    const int slot = static_cast<int>(plan_.slots++);
    std::erase_if(plan_.steps, [&](const Step& step) {
      return step.outputs.size() == 1 && offsets_[step.outputs[0].slot] >= 0;
    });
    for (Step& step : plan_.steps) {
      if (!step.launch) continue;
      for (Launch::Field& field : step.launch->fields) {
        if (field.slot < 0 || offsets_[field.slot] < 0) continue;
        field.offset += offsets_[field.slot];
        field.slot = slot;
      }
    }
    plan_.steps.insert(plan_.steps.begin(), allocation_into(slot));
  }

 private:
  static constexpr std::ptrdiff_t kMostBytes = 1 << 18;
  static constexpr std::ptrdiff_t kAlignment = 256;
  static constexpr int kIsAnObject = -1;

  struct Part {
    std::ptrdiff_t end;
    int last_use;
  };

  void note_uses() {
    for (int index = 0; index < std::ssize(plan_.steps); ++index) {
      const Step& step = plan_.steps[index];
      step.each_input([&](int slot) {
        last_use_[slot] = step.launch && last_use_[slot] != kIsAnObject ? index : kIsAnObject;
      });
    }
  }

  // In the first gap that is large enough.
  bool place(int index) {
    const Step& step = plan_.steps[index];
    if (step.outputs.size() != 1) return false;
    const int slot = step.outputs[0].slot;
    const std::ptrdiff_t bytes = origins_[slot].bytes;
    if (bytes <= 0 || bytes > kMostBytes || last_use_[slot] == kIsAnObject) return false;
    if (allocate_.is_valid() && !step.function.is(allocate_)) return false;
    allocate_ = step.function;

    std::erase_if(parts_, [&](const auto& part) { return part.second.last_use < index; });
    std::ptrdiff_t start = 0;
    for (const auto& [offset, part] : parts_) {
      if (offset >= start + bytes) break;
      start = part.end;
    }
    const std::ptrdiff_t end = start + (bytes + kAlignment - 1) / kAlignment * kAlignment;
    parts_[offsets_[slot] = start] = {end, last_use_[slot]};
    size_ = std::max(size_, end);
    return true;
  }

  Step allocation_into(int slot) {
    const nb::tuple arguments = nb::make_tuple(nb::make_tuple(size_), nb::make_tuple(1),
                                               nb::module_::import_("torch").attr("uint8"));
    return {.kind = Step::Kind::pure,
            .function = allocate_,
            .arguments = {.object = plan_.keep(arguments)},
            .outputs = {{.slot = slot}}};
  }

  PreparedPlan& plan_;
  const std::vector<Origin>& origins_;
  std::vector<int> last_use_;
  std::vector<std::ptrdiff_t> offsets_;
  std::map<std::ptrdiff_t, Part> parts_;  // Those in use, by their offsets.
  std::ptrdiff_t size_ = 0;
  nb::handle allocate_;  // Each device has its own.
};

inline void release_after_last_use(PreparedPlan& plan) {
  std::vector<bool> is_used(plan.slots);
  for (Step& step : std::views::reverse(plan.steps)) {
    step.each_input([&](int slot) {
      if (!is_used[slot]) step.released.push_back(slot);
      is_used[slot] = true;
    });
  }
}

inline void link_nested_steps(PreparedPlan& plan) {
  int skip = -1;
  for (int index = 0; index < std::ssize(plan.steps); ++index) {
    if (plan.steps[index].kind == Step::Kind::skip) skip = index;
    if (plan.steps[index].parameter < 0) continue;
    plan.steps[skip].partner = index;
    plan.steps[index].partner = skip + 1;
  }
}

inline void tidy(PreparedPlan& plan, const std::vector<Origin>& origins) {
  plan.slots = origins.size();
  drop_unused_steps(plan, origins);
  Scratch(plan, origins).share();
  release_after_last_use(plan);
  link_nested_steps(plan);
  plan.steps.shrink_to_fit();
  plan.is_stock = std::ranges::none_of(plan.steps, [](const Step& step) {
    return step.launch || (step.kind == Step::Kind::opaque && !step.condition.is_valid());
  });
}

}  // namespace xpufuse::bindings
