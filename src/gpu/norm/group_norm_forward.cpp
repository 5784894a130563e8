#include <limits>
#include <type_traits>

#include "common/norm.h"
#include "gpu/device/backend.h"
#include "gpu/norm/group_norm.h"
#include "xpufuse/batch_norm.h"
#include "xpufuse/group_norm.h"

namespace xpufuse::gpu {
namespace {

// A value near a channel's mean, from which deviations lose little when they are squared and
// summed. It is the median of three elements, so that one outlier cannot be it.
struct Pivots {
  Elements x;
  ChannelLayout layout;

  [[nodiscard]] XPUFUSE_DEVICE float of(Index sample, Index channel) const {
    const Index stride = layout.channels_last ? layout.channels : 1;
    const Index first = sample * layout.channels * layout.positions +
                        channel * (layout.channels_last ? 1 : layout.positions);
    const Index fifth = layout.positions / 5;
    const float a = x.get(first + fifth * stride);
    const float b = x.get(first + layout.positions / 2 * stride);
    const float c = x.get(first + (layout.positions - 1 - fifth) * stride);
    return larger(smaller(a, b), smaller(larger(a, b), c));
  }
};

// Leaves the sum of the deviations, that of their squares, and the pivot.
struct SumDeviations {
  static constexpr int kInputs = 1;
  static constexpr int kSums = 3;
  using Channel = float;
  std::array<Elements, kInputs> inputs;
  Pivots pivots;

  [[nodiscard]] XPUFUSE_DEVICE Channel channel(Index sample, Index index) const {
    return pivots.of(sample, index);
  }

  template <class Access, class Activate, class Channels, class Inputs, class Sums>
  XPUFUSE_DEVICE void step(Index /*offset*/, const Channels& pivot, Inputs& values,
                           Sums& sums) const {
#pragma unroll
    for (int i = 0; i < Access::kWidth; ++i) {
      const float deviation = values[0][i] - pivot[i];
      sums[i][0] += deviation;
      sums[i][1] += deviation * deviation;
    }
  }

  XPUFUSE_DEVICE void finish(Index sample, Index index, std::array<float, kSums>& sums) const {
    sums[2] = pivots.of(sample, index);
  }
};

struct Running {
  Elements mean, variance;
  float momentum;

  XPUFUSE_DEVICE void move_towards(Index index, const GroupStats& stats, float elements) const {
    if (mean.data == nullptr) return;
    const float unbiased = stats.variance * (elements / (elements - 1));
    const float old_mean = mean.get(index);
    const float old_variance = variance.get(index);
    mean.set(index, (1 - momentum) * old_mean + momentum * (stats.mean + stats.remainder));
    variance.set(index, (1 - momentum) * old_variance + momentum * unbiased);
  }
};

XPUFUSE_DEVICE GroupStats stats_of(float mean, float remainder, float variance, float eps) {
  return {mean, remainder, 1 / math::Number<float>::sqrt(variance + eps), variance};
}

struct FinishStats {
  using Sums = GroupSums<SumDeviations::kSums>;
  static constexpr int kLocalFloats = Sums::kLocalFloats;
  Sums sums;
  Running running;
  float eps;
  Normalizer normalizer;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const auto length = [&](Index run) {
      return static_cast<float>(sums.partition.length_of(run));
    };

    LongSum total;
    sums.for_each(group, [&](Index /*channel*/, Index run, const auto& of_run) {
      const auto [deviations, squares, pivot] = of_run;
      total.add(pivot * length(run) + deviations);
    });
    const float mean = sums.team_sum(group, total.total()) / sums.elements();

    // Move each run's sums from its pivot to that mean, and find what its rounding left out.
    LongSum left_out;
    LongSum squared_deviations;
    sums.for_each(group, [&](Index /*channel*/, Index run, const auto& of_run) {
      const auto [deviations, squares, pivot] = of_run;
      const float distance = pivot - mean;
      const float moved = distance * length(run) + deviations;
      left_out.add(moved);
      squared_deviations.add(squares + distance * (moved + deviations));
    });
    const float remainder = sums.team_sum(group, left_out.total()) / sums.elements();
    const float variance =
        sums.team_sum(group, squared_deviations.total()) / sums.elements() - remainder * remainder;
    if (sums.index(group) < sums.count) {
      // From the team's far end, so that the leader does not also wait for this memory.
      const int member = (kGroupSize - 1 - group.item()) / sums.teams;
      normalizer.keep_biases(sums.index(group), member, kGroupSize / sums.teams);
    }
    if (!sums.leads(group)) return;
    const GroupStats found = stats_of(mean, remainder, larger(variance, 0.0F), eps);
    normalizer.stats[sums.index(group)] = found;
    running.move_towards(sums.index(group), found, sums.elements());
  }
};

struct TakeRunningStats {
  static constexpr int kLocalFloats = 0;
  Running running;
  Index count;
  float eps;
  Normalizer normalizer;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const Index index = group.id() * kGroupSize + group.item();
    if (index >= count) return;
    normalizer.stats[index] =
        stats_of(running.mean.get(index), 0, running.variance.get(index), eps);
    normalizer.keep_biases(index, 0, 1);
  }
};

struct Normalize {
  static constexpr int kInputs = 2;  // x, and a residual or a skip
  static constexpr int kSums = 0;
  using Channel = ChannelMap;
  std::array<Elements, kInputs> inputs;
  Normalizer normalizer;
  Activation activation;
  bool skips;
  Elements out;

  [[nodiscard]] XPUFUSE_DEVICE Channel channel(Index sample, Index index) const {
    return normalizer.map(sample, index);
  }

  template <class Access, class Activate, class Channels, class Inputs, class Sums>
  XPUFUSE_DEVICE void step(Index offset, const Channels& maps, Inputs& values,
                           Sums& /*sums*/) const {
    auto& [x, addend] = values;
#pragma unroll
    for (int i = 0; i < Access::kWidth; ++i) {
      const float z = maps[i](x[i]);
      if constexpr (std::is_same_v<Activate, math::Relu>) {
        x[i] = skips ? Activate::value(z + addend[i]) : Activate::value(z) + addend[i];
      } else {
        x[i] = Activate::value(z) + addend[i];
      }
    }
    Access::store(out, offset, x);
  }
};

Plan plan_norm(const ChannelLayout& layout) {
  if (layout.channels > std::numeric_limits<int>::max())
    return {nullptr, "x has too many channels"};
  const bool few = layout.positions < 16;
  return {"fused", few ? "each channel has too few positions to repay its tables" : nullptr};
}

Plan plan_group_norm(const Stream& /*stream*/, const Tensor& x, Activation /*activation*/) {
  return plan_norm(norm_layout(x, false));
}
XPUFUSE_REGISTER(plan_group_norm);

Plan plan_batch_norm(const Stream& /*stream*/, const Tensor& x, Activation /*activation*/) {
  return plan_norm(norm_layout(x, true));
}
XPUFUSE_REGISTER(plan_batch_norm);

void norm_forward(const Stream& stream, const Norm& norm, float eps, const Tensor& residual,
                  const Tensor& out) {
  const auto layout = norm_layout(norm.x, norm.across_samples);
  const Normalizer normalizer(norm, layout);
  const Elements x = Elements::of(norm.x);
  const Running running{Elements::of(norm.running.mean), Elements::of(norm.running.variance),
                        norm.running.momentum};
  if (norm.measures) {
    const RunSums run_sums =
        loop_over_channels(stream, layout, SumDeviations{{x}, {x, layout}}, {});
    const FinishStats::Sums sums(run_sums, normalizer);
    launch(stream, sums.work_groups(), FinishStats{sums, running, eps, normalizer});
  } else {
    launch(stream, ceil_div(norm.groups, kGroupSize),
           TakeRunningStats{running, norm.groups, eps, normalizer});
  }
  const bool skips = static_cast<bool>(norm.skip);
  const Normalize normalize{{x, Elements::of(skips ? norm.skip : residual)},
                            normalizer,
                            norm.activation,
                            skips,
                            Elements::of(out)};
  loop_over_channels(stream, layout, normalize, {normalize.out});
}
XPUFUSE_REGISTER(norm_forward);

}  // namespace
}  // namespace xpufuse::gpu
