// With g the gradient before the activation, n the normalised x, and means taken over a group:
// grad_x = rstd · (weight · g - mean(weight · g) - n · mean(weight · g · n)).
#include "common/norm.h"
#include "gpu/device/backend.h"
#include "gpu/device/column_sums.h"
#include "gpu/norm/group_norm.h"

namespace xpufuse::gpu {
namespace {

// Sums g and g · n.
struct GradientSums {
  static constexpr int kSums = 2;
  using Channel = ChannelMap;
  Normalizer normalizer;

  [[nodiscard]] XPUFUSE_DEVICE Channel channel(Index sample, Index index) const {
    return normalizer.map(sample, index);
  }

  static XPUFUSE_DEVICE void add(std::array<float, kSums>& sums, float grad, float deviation) {
    sums[0] += grad;
    sums[1] += grad * deviation;
  }

  XPUFUSE_DEVICE void finish(Index sample, Index index, std::array<float, kSums>& sums) const {
    const GroupStats group = normalizer.stats[normalizer.group_of(sample, index)];
    sums[1] = (sums[1] - group.remainder * sums[0]) * group.rstd;
  }
};

struct SumGradients : GradientSums {
  static constexpr int kInputs = 2;  // x, grad_out
  std::array<Elements, kInputs> inputs;
  Activation activation;

  template <class Access, class Activate, class Channels, class Inputs, class Sums>
  XPUFUSE_DEVICE void step(Index /*offset*/, const Channels& maps, Inputs& values,
                           Sums& sums) const {
    auto& [x, grad] = values;
#pragma unroll
    for (int i = 0; i < Access::kWidth; ++i) {
      add(sums[i], Activate::backward(maps[i](x[i]), grad[i]), x[i] - maps[i].mean);
    }
  }
};

// g is also the skip's gradient. An Arc's registers hold a second gradient or the maps, not both.
template <bool kSkipIsOut>
struct SumGradientsPastSkip : GradientSums {
  static constexpr int kInputs = kSkipIsOut ? 4 : 3;  // x, grad_out, skip, second_grad_out
  std::array<Elements, kInputs> inputs;
  Elements grad_skip;

  template <class Access, class Activate, class Channels, class Inputs, class Sums>
  XPUFUSE_DEVICE void step(Index offset, const Channels& maps, Inputs& values, Sums& sums) const {
    const auto& x = values[0];
    auto& grad = values[1];
    const auto& skip = values[2];
#pragma unroll
    for (int i = 0; i < Access::kWidth; ++i) {
      if constexpr (kSkipIsOut) {
        grad[i] = math::Relu::backward(skip[i], grad[i] + values[3][i]);
      } else {
        grad[i] = math::Relu::backward(maps[i](x[i]) + skip[i], grad[i]);
      }
      add(sums[i], grad[i], x[i] - maps[i].mean);
    }
    Access::store(grad_skip, offset, grad);
  }
};

// What a group's means add to grad_x: slope · (x - mean) + intercept.
struct GroupTerms {
  float slope, intercept;
};

// A batch norm's group has one weight, and its two sums are the parameters' gradients.
struct FinishTerms {
  using Sums = GroupSums<GradientSums::kSums>;
  static constexpr int kLocalFloats = Sums::kLocalFloats;
  Sums sums;
  Normalizer normalizer;
  GroupTerms* terms;
  Elements grad_weight, grad_bias;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const bool batch = normalizer.across_samples;
    LongSum plain_share;
    LongSum correlated_share;
    sums.for_each(group, [&](Index channel, Index /*run*/, const auto& of_run) {
      const auto [grad, grad_by_normalized] = of_run;
      const float weight = batch ? 1 : normalizer.weight.get_or(channel, 1);
      plain_share.add(weight * grad);
      correlated_share.add(weight * grad_by_normalized);
    });
    const float plain = sums.team_sum(group, plain_share.total());
    const float correlated = sums.team_sum(group, correlated_share.total());
    if (!sums.leads(group)) return;

    const Index index = sums.index(group);
    const GroupStats stats = normalizer.stats[index];
    const float weight = batch ? normalizer.weight.get_or(index, 1) : 1;
    const float factor = -stats.rstd * weight / sums.elements();
    const float slope = correlated * factor * stats.rstd;
    terms[index] = {slope, plain * factor - slope * stats.remainder};
    if (batch && grad_weight.data != nullptr) grad_weight.set(index, correlated);
    if (batch && grad_bias.data != nullptr) grad_bias.set(index, plain);
  }
};

struct InputGradient {
  static constexpr int kInputs = 2;  // x, grad_out
  static constexpr int kSums = 0;
  struct Channel : ChannelMap, GroupTerms {};  // NOLINT(misc-multiple-inheritance)
  std::array<Elements, kInputs> inputs;
  Normalizer normalizer;
  Activation activation;
  const GroupTerms* terms;  // Null where the statistics do not depend on x.
  Elements grad_x;

  [[nodiscard]] XPUFUSE_DEVICE Channel channel(Index sample, Index index) const {
    return {normalizer.map(sample, index),
            terms == nullptr ? GroupTerms{} : terms[normalizer.group_of(sample, index)]};
  }

  template <class Access, class Activate, class Channels, class Inputs, class Sums>
  XPUFUSE_DEVICE void step(Index offset, const Channels& channels, Inputs& values,
                           Sums& /*sums*/) const {
    auto& [x, grad] = values;
#pragma unroll
    for (int i = 0; i < Access::kWidth; ++i) {
      const Channel& each = channels[i];
      grad[i] = Activate::backward(each(x[i]), grad[i]);
      const float through_stats = each.slope * (x[i] - each.mean) + each.intercept;
      grad[i] = each.scale * grad[i] + (terms == nullptr ? 0 : through_stats);
    }
    Access::store(grad_x, offset, grad);
  }
};

void norm_backward(const Stream& stream, const Norm& norm, const Tensor& grad_out,
                   const NormGrads& grads, const Tensor& second_grad_out) {
  const auto layout = norm_layout(norm.x, norm.across_samples);
  const Normalizer normalizer(norm, layout);
  const Elements x = Elements::of(norm.x);
  const Elements grad = Elements::of(grad_out);
  const Elements grad_skip = Elements::of(grads.skip);
  const Elements grad_weight = Elements::of(grads.affine.weight);
  const Elements grad_bias = Elements::of(grads.affine.bias);
  const Elements skip = Elements::of(norm.skip);
  const auto sum = [&](const auto& body) {
    return loop_over_channels(stream, layout, body, {grad_skip});
  };
  const RunSums sums = [&] {
    if (!norm.skip) return sum(SumGradients{{normalizer}, {x, grad}, norm.activation});
    if (norm.activation != Activation::none) {
      return sum(SumGradientsPastSkip<false>{{normalizer}, {x, grad, skip}, grad_skip});
    }
    const Elements second = Elements::of(second_grad_out);
    return sum(SumGradientsPastSkip<true>{{normalizer}, {x, grad, skip, second}, grad_skip});
  }();

  const FinishTerms::Sums group_sums(sums, normalizer);
  const Workspace<GroupTerms> terms(stream, group_sums.count);
  if (grads.x || norm.across_samples) {
    launch(stream, group_sums.work_groups(),
           FinishTerms{group_sums, normalizer, terms.data(), grad_weight, grad_bias});
  }
  if (grads.x) {
    const InputGradient last{{x, norm.skip ? grad_skip : grad},
                             normalizer,
                             norm.skip ? Activation::none : norm.activation,
                             norm.measures ? terms.data() : nullptr,
                             Elements::of(grads.x)};
    loop_over_channels(stream, layout, last, {last.grad_x});
  }
  if (norm.across_samples) return;

  const float* plain = sums.memory.data();
  const Index runs = sums.partition.runs;
  const Index rows = layout.samples * runs;
  const Index stride = 2 * layout.channels;
  sum_columns(stream, layout.channels,
              {ColumnSum{plain + layout.channels, 1, rows, stride, grad_weight},
               ColumnSum{plain, 1, rows, stride, grad_bias},
               ColumnSum{plain, layout.samples, runs, stride, Elements::of(grads.affine.shift)}});
}
XPUFUSE_REGISTER(norm_backward);

}  // namespace
}  // namespace xpufuse::gpu
