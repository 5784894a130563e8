// With g the gradient before the activation, n the normalised x, and means taken over a group:
// grad_x = rstd · (weight · g - mean(weight · g) - n · mean(weight · g · n)).
#include "gpu/column_sums.h"
#include "gpu/group_norm.h"
#include "gpu/operators.h"

namespace xpufuse::gpu {
namespace {

// Sums g and g · n.
struct SumGradients {
  static constexpr int kInputs = 2;  // x, grad_out
  static constexpr int kSums = 2;
  using Channel = ChannelMap;
  std::array<Elements, kInputs> inputs;
  Normalizer normalizer;
  Activation activation;

  [[nodiscard]] XPUFUSE_DEVICE Channel channel(Index sample, Index index) const {
    return normalizer.map(sample, index);
  }

  template <class Access, class Activate, class Channels, class Inputs, class Sums>
  XPUFUSE_DEVICE void step(Index /*offset*/, const Channels& maps, Inputs& values,
                           Sums& sums) const {
    auto& [x, grad] = values;
#pragma unroll
    for (int i = 0; i < Access::kWidth; ++i) {
      grad[i] = Activate::backward(maps[i](x[i]), grad[i]);
      sums[i][0] += grad[i];
      sums[i][1] += grad[i] * (x[i] - maps[i].mean);
    }
  }

  XPUFUSE_DEVICE void finish(Index sample, Index index, std::array<float, kSums>& sums) const {
    const GroupStats group = normalizer.stats[normalizer.group_of(sample, index)];
    sums[1] = (sums[1] - group.mean_remainder * sums[0]) * group.rstd;
  }
};

// What a group's means add to grad_x: slope · (x - mean) + intercept.
struct GroupTerms {
  float slope, intercept;
};

// One work-group for each sample and group.
struct FinishTerms {
  static constexpr int kLocalFloats = kGroupSumFloats;
  GroupSums sums;
  Normalizer normalizer;
  GroupTerms* terms;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    LongSum plain;
    LongSum correlated;
    sums.for_each(group, [&](Index channel, Index /*run*/, float grad, float grad_by_normalized) {
      const float weight = normalizer.weight.get_or(channel, 1);
      plain.add(weight * grad);
      correlated.add(weight * grad_by_normalized);
    });
    const GroupStats stats = normalizer.stats[group.id()];
    const float factor = -stats.rstd / sums.elements();
    const float slope = group_sum(group, correlated.total()) * factor * stats.rstd;
    const float intercept = group_sum(group, plain.total()) * factor - slope * stats.mean_remainder;
    if (group.item() == 0) terms[group.id()] = {slope, intercept};
  }
};

struct InputGradient {
  static constexpr int kInputs = 2;  // x, grad_out
  static constexpr int kSums = 0;
  struct Channel : ChannelMap, GroupTerms {};  // NOLINT(misc-multiple-inheritance)
  std::array<Elements, kInputs> inputs;
  Normalizer normalizer;
  Activation activation;
  const GroupTerms* terms;
  Elements grad_x;

  [[nodiscard]] XPUFUSE_DEVICE Channel channel(Index sample, Index index) const {
    return {normalizer.map(sample, index), terms[normalizer.group_of(sample, index)]};
  }

  template <class Access, class Activate, class Channels, class Inputs, class Sums>
  XPUFUSE_DEVICE void step(Index offset, const Channels& channels, Inputs& values,
                           Sums& /*sums*/) const {
    auto& [x, grad] = values;
#pragma unroll
    for (int i = 0; i < Access::kWidth; ++i) {
      const Channel& each = channels[i];
      grad[i] = Activate::backward(each(x[i]), grad[i]);
      grad[i] = each.scale * grad[i] + (each.slope * (x[i] - each.mean) + each.intercept);
    }
    Access::store(grad_x, offset, grad);
  }
};

}  // namespace

void Operators::group_norm_backward(const Stream& stream, const GroupNorm& norm,
                                    const Tensor& grad_out, const Tensor& grad_x,
                                    const GroupNormAffine& grad_affine) {
  const auto layout = ChannelLayout::of(norm.x);
  const Normalizer normalizer(norm);
  const std::array inputs{Elements::of(norm.x), Elements::of(grad_out)};
  const RunSums sums =
      walk_channels(stream, layout, SumGradients{inputs, normalizer, norm.activation}, {});

  if (grad_x) {
    const Index groups = layout.samples * normalizer.groups;
    const Workspace<GroupTerms> terms(stream, groups);
    launch(stream, groups, FinishTerms{{sums, normalizer}, normalizer, terms.data()});
    walk_channels(
        stream, layout,
        InputGradient{inputs, normalizer, norm.activation, terms.data(), Elements::of(grad_x)},
        {Elements::of(grad_x)});
  }

  const float* plain = sums.memory.data();
  const Index runs = sums.strands.runs;
  const Index rows = layout.samples * runs;
  const Index stride = 2 * layout.channels;
  sum_columns(
      stream, layout.channels,
      {ColumnSum{plain + layout.channels, 1, rows, stride, Elements::of(grad_affine.weight)},
       ColumnSum{plain, 1, rows, stride, Elements::of(grad_affine.bias)},
       ColumnSum{plain, layout.samples, runs, stride, Elements::of(grad_affine.shift)}});
}

}  // namespace xpufuse::gpu
