// A function's plans, by signature. The GIL guards it, and any call of Python may give that up.
#pragma once

#include <unordered_map>

#include "bindings/plans/ambient.h"
#include "bindings/plans/draft.h"
#include "bindings/plans/run.h"
#include "bindings/plans/signature.h"

namespace xpufuse::bindings {

// While it lasts, Dynamo compiles no frame. It ends by emptying PyTorch's stack of function modes,
// as it was before. Python could not promise either, since Ctrl-C may interrupt any of its lines.
class Recording {
 public:
  Recording() : compiler_(set_compiler_(nb::none())) {}
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording() {
    Py_XDECREF(PyObject_CallFunctionObjArgs(set_compiler_.ptr(), compiler_.ptr(), nullptr));
    const nb::object depth = nb::steal(PyObject_CallNoArgs(stack_.depth.ptr()));
    for (long left = PyLong_AsLong(depth.ptr()); left > 0; --left) {
      Py_XDECREF(PyObject_CallNoArgs(stack_.pop.ptr()));
    }
  }

 private:
  const PausedRecorder::Stack& stack_ = PausedRecorder::stack();
  nb::object set_compiler_ = stack_.core.attr("_dynamo").attr("eval_frame").attr("set_eval_frame");
  nb::object compiler_;
};

class Cache {
 public:
  static constexpr std::size_t kMostPlans = 4096;
  // For one signature, under different guards.
  static constexpr std::size_t kMostVariants = 64;
  // After this many plans in a row that were never run, a signature is recorded only when it
  // comes a second time.
  static constexpr int kMostUnused = 16;

  Cache(nb::object function, Ambient& ambient, bool keeps_tensors)
      : function_(std::move(function)), ambient_(ambient), keeps_tensors_(keeps_tensors) {}

  std::size_t plans = 0;

  nb::object call(nb::handle arguments, nb::handle keywords) {
    const Memory memory(*this);
    Signature& signature = memory.buffers->signature;
    if (!describe(signature, arguments, keywords)) return call_python(arguments, keywords);
    const std::shared_ptr<const PreparedPlan> plan = find(signature);
    if (!(plan && plan->is_stock) &&
        (!ambient_.allows_kernels() || signature.has_negated_tensor())) {
      return call_python(arguments, keywords);
    }
    if (!plan) return prepare(signature, arguments, keywords);
    if (plan->steps.empty()) return call_python(arguments, keywords);
    return Run(*plan, signature.inputs, memory.buffers->arguments).from(0);
  }

  void clear() {
    const auto dropped = std::exchange(entries_, {});
    ++changes_;
    latest_ = nullptr;
    plans = 0;
    unused_ = 0;
  }

  int traverse(visitproc visit, void* arg) const {
    Py_VISIT(function_.ptr());
    for (const auto& [key, variants] : entries_) {
      for (const Variant& variant : variants) {
        // One that is running is held from outside.
        if (variant.plan.use_count() == 1) Py_VISIT(variant.plan->kept.ptr());
      }
    }
    return 0;
  }

  void release() {
    clear();
    function_ = nb::none();
  }

 private:
  struct Variant {
    std::shared_ptr<const PreparedPlan> plan;
    std::size_t last_use = 0;
    bool was_run = false;
  };
  struct Hash {
    std::size_t operator()(const Signature::Key& key) const { return Signature::hash(key); }
  };

  struct Buffers {
    Signature signature;
    std::vector<std::max_align_t> arguments;
  };

  // One call's. It takes the last call's buffers, unless another call is using them.
  struct Memory {
    explicit Memory(Cache& owner) : cache(owner), buffers(std::move(owner.spare_)) {
      if (!buffers)
        buffers = std::make_unique<Buffers>(Buffers{Signature(owner.ambient_.constant_types), {}});
    }
    Memory(const Memory&) = delete;
    Memory& operator=(const Memory&) = delete;
    ~Memory() {
      buffers->signature.clear();
      cache.spare_ = std::move(buffers);
    }

    Cache& cache;
    std::unique_ptr<Buffers> buffers;
  };

  nb::object call_python(nb::handle arguments, nb::handle keywords) const {
    return owned(PyObject_Call(function_.ptr(), arguments.ptr(), keywords.ptr()));
  }

  bool describe(Signature& signature, nb::handle arguments, nb::handle keywords) const {
    const auto state = ambient_.read();
    if (!state) return false;
    signature.key.push_back(*state);
    return signature.add(arguments) && signature.add(keywords);
  }

  std::shared_ptr<const PreparedPlan> find(const Signature& signature) {
    // A guard may let another thread change the entries, so they are looked up for each.
    for (std::size_t index = 0;; ++index) {
      if (latest_ == nullptr || latest_->first != signature.key) {
        const auto entry = entries_.find(signature.key);
        if (entry == entries_.end()) return nullptr;
        latest_ = &*entry;
      }
      if (index >= latest_->second.size()) return nullptr;
      Variant* const variant = &latest_->second[index];
      const std::size_t changes = changes_;
      std::shared_ptr<const PreparedPlan> plan = variant->plan;
      if (!plan->holds_for(signature.inputs)) continue;
      if (changes == changes_) {
        variant->last_use = ++clock_;
        if (!std::exchange(variant->was_run, true)) unused_ = 0;
      }
      return plan;
    }
  }

  nb::object prepare(Signature& signature, nb::handle arguments, nb::handle keywords) {
    if (unused_ >= kMostUnused && !was_seen(signature)) return call_python(arguments, keywords);
    const nb::object draft = nb::cast(Draft(signature.inputs, keeps_tensors_));
    const Recording recording;
    nb::object result = ambient_.record(draft, function_, arguments, keywords);
    if (auto plan = nb::inst_ptr<Draft>(draft)->take_plan()) {
      for (const nb::handle constant : signature.constants) plan->kept.append(constant);
      add(signature.key, std::move(plan));
    }
    return result;
  }

  bool was_seen(const Signature& signature) {
    seen_.resize(kMostPlans);
    const std::size_t hash = signature.full_hash();
    // Two places for each, so that two signatures that alternate do not keep each other out.
    std::size_t* const pair = &seen_[hash % (kMostPlans / 2) * 2];
    if (pair[0] == hash || pair[1] == hash) return true;
    pair[1] = std::exchange(pair[0], hash);
    return false;
  }

  void add(const Signature::Key& key, std::shared_ptr<const PreparedPlan> plan) {
    // Freeing a plan can run Python, so that waits until the entries are in order.
    std::vector<Variant> dropped;
    ++changes_;
    latest_ = nullptr;
    if (plans >= kMostPlans) drop_older_half(dropped);
    auto& variants = entries_[key];
    if (variants.size() >= kMostVariants) {
      const auto oldest = std::ranges::min_element(variants, {}, &Variant::last_use);
      dropped.push_back(std::move(*oldest));
      variants.erase(oldest);
    }
    variants.push_back({std::move(plan), ++clock_});
    plans = plans + 1 - dropped.size();
    unused_ = std::min(unused_ + 1, kMostUnused);
  }

  void drop_older_half(std::vector<Variant>& dropped) {
    std::vector<std::size_t> uses;
    for (const auto& [key, variants] : entries_) {
      for (const Variant& variant : variants) uses.push_back(variant.last_use);
    }
    const auto median = uses.begin() + std::ssize(uses) / 2;
    std::ranges::nth_element(uses, median);
    for (auto& [key, variants] : entries_) {
      for (Variant& variant : variants) {
        if (variant.last_use < *median) dropped.push_back(std::move(variant));
      }
      std::erase_if(variants, [](const Variant& variant) { return !variant.plan; });
    }
    std::erase_if(entries_, [](const auto& entry) { return entry.second.empty(); });
  }

  nb::object function_;
  Ambient& ambient_;
  bool keeps_tensors_;
  std::unordered_map<Signature::Key, std::vector<Variant>, Hash> entries_;
  decltype(entries_)::value_type* latest_ = nullptr;  // The entry that was found last.
  std::unique_ptr<Buffers> spare_;
  std::vector<std::size_t> seen_;
  std::size_t clock_ = 0;
  std::size_t changes_ = 0;
  int unused_ = 0;
};

}  // namespace xpufuse::bindings
