// Steps many parameters in each launch. Their addresses travel in the kernel's arguments, so there
// is no table to copy to the device and the launch can be captured in a graph.
#include "math/optimizers.h"

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "common/shapes.h"
#include "common/workspace.h"
#include "gpu/device/backend.h"
#include "gpu/elements.h"
#include "gpu/optim/optimizers.h"
#include "xpufuse/linear.h"
#include "xpufuse/optimizers.h"

namespace xpufuse::gpu {
namespace {

// A work-group's elements. In fp32, one vector for each work-item measured 3% faster than four.
Index chunk_of(DType dtype) {
  return Index{kGroupSize} * kVectorWidth * (dtype == DType::float32 ? 1 : 4);
}

struct Entry {
  Index first_group, elements;
  void* value;
  void* grad;
  std::array<void*, 3> state;
  const float* step;
};

template <class Rule, class Access>
struct Step {
  static constexpr int kLocalFloats = 0;
  static constexpr int kEntries = (kMostKernelBytes - 128) / sizeof(Entry);
  Rule rule;
  DType dtype;
  int states;
  Index chunk = chunk_of(dtype);
  std::array<Entry, kEntries> entries{};

  // A search unrolled at compile time: a run-time index would copy the table to private memory.
  template <int kBegin, int kEnd>
  [[nodiscard]] XPUFUSE_DEVICE Entry find(Index group) const {
    if constexpr (kEnd - kBegin == 1) {
      return entries[kBegin];
    } else {
      constexpr int kMiddle = (kBegin + kEnd) / 2;
      if (group < entries[kMiddle].first_group) return find<kBegin, kMiddle>(group);
      return find<kMiddle, kEnd>(group);
    }
  }

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const Entry entry = find<0, kEntries>(group.id());
    const Rule own = entry.step == nullptr ? rule : rule.at_step(*entry.step);
    const Index begin = (group.id() - entry.first_group) * chunk;
    const Index end = smaller(begin + chunk, entry.elements);
    const Index tail = end - end % Access::kWidth;
    for (Index index = begin + Index{group.item()} * Access::kWidth; index < tail;
         index += Index{kGroupSize} * Access::kWidth) {
      update<Access>(own, entry, index);
    }
    if (Access::kWidth > 1 && tail + group.item() < end) {
      update<ScalarAccess>(own, entry, tail + group.item());
    }
  }

  template <class By>
  XPUFUSE_DEVICE void update(const Rule& own, const Entry& entry, Index index) const {
    const auto loaded_value = By::load({entry.value, dtype}, index);
    const auto loaded_grad = By::load({entry.grad, dtype}, index);
    std::array<typename By::Loaded, 3> loaded_state{};
#pragma unroll
    for (int which = 0; which < Rule::kMostStates; ++which) {
      if (which < states) loaded_state[which] = By::load({entry.state[which], dtype}, index);
    }

    const auto convert = [this](const auto& loaded) {
      return By::convert({nullptr, dtype}, loaded);
    };
    auto value = convert(loaded_value);
    const auto grad = convert(loaded_grad);
    std::array state{convert(loaded_state[0]), convert(loaded_state[1]), convert(loaded_state[2])};
#pragma unroll
    for (int i = 0; i < By::kWidth; ++i) {
      value[i] =
          own.update(value[i], grad[i], math::StateInRegisters<typename By::Values>{state, i});
    }

    By::store({entry.value, dtype}, index, value);
#pragma unroll
    for (int which = 0; which < Rule::kMostStates; ++which) {
      if (which < states) By::store({entry.state[which], dtype}, index, state[which]);
    }
  }
};

template <class Kernel>
void launch_in_batches(const Stream& stream, Kernel kernel, std::span<const Entry> entries) {
  static_assert(sizeof(Kernel) <= kMostKernelBytes);
  for (std::size_t first = 0; first < entries.size(); first += Kernel::kEntries) {
    Index groups = 0;
    for (std::size_t each = 0; each < Kernel::kEntries; ++each) {
      Entry& entry = kernel.entries[each];
      entry = first + each < entries.size() ? entries[first + each] : Entry{};
      entry.first_group = groups;
      groups += ceil_div(entry.elements, kernel.chunk);
    }
    launch(stream, groups, kernel);
  }
}

template <class Rule, class Options>
void step_stored(const Stream& stream, std::span<const Parameter> parameters,
                 const Options& options, int states) {
  // A launch has one step count, one dtype and one kind of access.
  std::map<std::tuple<Index, DType, bool>, std::vector<Entry>> kinds;
  for (const auto& [value, grad, state, step, step_on_device, factors] : parameters) {
    if (!grad) continue;
    const std::array addresses{value.data, grad.data, state[0].data, state[1].data, state[2].data};
    const DType dtype = value.dtype;
    const bool vectors = std::all_of(addresses.begin(), addresses.end(), [&](void* data) {
      return Elements{data, dtype}.is_vector_aligned();
    });
    kinds[{step, dtype, vectors}].push_back({0,
                                             value.numel(),
                                             value.data,
                                             grad.data,
                                             {state[0].data, state[1].data, state[2].data},
                                             static_cast<const float*>(step_on_device.data)});
  }
  for (const auto& kind : kinds) {
    const Rule rule(options, std::get<Index>(kind.first));
    const DType dtype = std::get<DType>(kind.first);
    if (std::get<bool>(kind.first)) {
      launch_in_batches(stream, Step<Rule, VectorAccess<AnyDType>>{rule, dtype, states},
                        kind.second);
    } else {
      launch_in_batches(stream, Step<Rule, ScalarAccess>{rule, dtype, states}, kind.second);
    }
  }
}

template <class Rule, class Options>
void step_all(const Stream& stream, std::span<const Parameter> parameters, const Options& options,
              int states) {
  step_stored<Rule>(stream, parameters, options, states);
  for (const Parameter& parameter : parameters) {
    if (parameter.grad) continue;
#ifdef __CUDACC__  // Elsewhere the product is a vendor's.
    if (step_in_product(stream, parameter, Rule(options, parameter.step), states)) continue;
#endif
    const auto grad = TemporaryTensor::like(stream, parameter.value, false);
    const auto& [left, right] = parameter.grad_factors;
    XPUFUSE_KERNEL(linear_backward)(stream, right, parameter.value, {.grad_out = left}, {},
                                    grad.view);
    Parameter stored = parameter;
    stored.grad = grad.view;
    step_stored<Rule>(stream, {&stored, 1}, options, states);
  }
}

void sgd_step(const Stream& stream, std::span<const Parameter> parameters,
              const SgdOptions& options) {
  step_all<math::SgdRule>(stream, parameters, options, options.momentum != 0 ? 1 : 0);
}
XPUFUSE_REGISTER(sgd_step);

void adam_step(const Stream& stream, std::span<const Parameter> parameters,
               const AdamOptions& options) {
  step_all<math::AdamRule>(stream, parameters, options, options.amsgrad ? 3 : 2);
}
XPUFUSE_REGISTER(adam_step);

}  // namespace
}  // namespace xpufuse::gpu
