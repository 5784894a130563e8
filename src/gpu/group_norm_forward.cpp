#include <limits>

#include "gpu/group_norm.h"
#include "gpu/operators.h"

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

struct SumDeviations {
  static constexpr int kInputs = 1;
  static constexpr int kSums = 2;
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

  static XPUFUSE_DEVICE void finish(Index /*sample*/, Index /*index*/,
                                    std::array<float, kSums>& /*sums*/) {}
};

// One work-group for each sample and group.
struct FinishStats {
  static constexpr int kLocalFloats = kGroupSumFloats;
  GroupSums sums;
  Pivots pivots;
  float eps;
  GroupStats* stats;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const Index sample = group.id() / sums.groups;
    const auto length = [&](Index run) { return static_cast<float>(sums.strands.length_of(run)); };

    LongSum total;
    sums.for_each(group, [&](Index channel, Index run, float deviations, float /*squares*/) {
      total.add(pivots.of(sample, channel) * length(run) + deviations);
    });
    const float mean = group_sum(group, total.total()) / sums.elements();

    // Move each run's sums from its pivot to that mean, and find what its rounding left out.
    LongSum left_out;
    LongSum spread;
    sums.for_each(group, [&](Index channel, Index run, float deviations, float squares) {
      const float distance = pivots.of(sample, channel) - mean;
      const float moved = distance * length(run) + deviations;
      left_out.add(moved);
      spread.add(squares + distance * (moved + deviations));
    });
    const float remainder = group_sum(group, left_out.total()) / sums.elements();
    const float variance =
        group_sum(group, spread.total()) / sums.elements() - remainder * remainder;
    if (group.item() == 0) {
      stats[group.id()] = {mean, remainder,
                           1 / math::Number<float>::sqrt(larger(variance, 0.0F) + eps)};
    }
  }
};

struct Normalize {
  static constexpr int kInputs = 2;  // x, residual
  static constexpr int kSums = 0;
  using Channel = ChannelMap;
  std::array<Elements, kInputs> inputs;
  Normalizer normalizer;
  Activation activation;
  Elements out;

  [[nodiscard]] XPUFUSE_DEVICE Channel channel(Index sample, Index index) const {
    return normalizer.map(sample, index);
  }

  template <class Access, class Activate, class Channels, class Inputs, class Sums>
  XPUFUSE_DEVICE void step(Index offset, const Channels& maps, Inputs& values,
                           Sums& /*sums*/) const {
    auto& [x, residual] = values;
#pragma unroll
    for (int i = 0; i < Access::kWidth; ++i) x[i] = Activate::value(maps[i](x[i])) + residual[i];
    Access::store(out, offset, x);
  }
};

}  // namespace

Plan Operators::plan_group_norm(const Stream& /*stream*/, const Tensor& x,
                                Activation /*activation*/) {
  if (x.shape[1] > std::numeric_limits<int>::max()) return {nullptr, "x has 2^31 channels or more"};
  const bool few = ChannelLayout::of(x).positions < 16;
  return {"fused", few ? "each channel has too few positions to repay its tables" : nullptr};
}

void Operators::group_norm_forward(const Stream& stream, const GroupNorm& norm, float eps,
                                   const Tensor& residual, const Tensor& out) {
  const auto layout = ChannelLayout::of(norm.x);
  const Normalizer normalizer(norm);
  const Pivots pivots{Elements::of(norm.x), layout};
  const RunSums sums =
      walk_channels(stream, layout, SumDeviations{{Elements::of(norm.x)}, pivots}, {});
  launch(stream, layout.samples * normalizer.groups,
         FinishStats{{sums, normalizer}, pivots, eps, normalizer.stats});
  walk_channels(stream, layout,
                Normalize{{Elements::of(norm.x), Elements::of(residual)},
                          normalizer,
                          norm.activation,
                          Elements::of(out)},
                {Elements::of(out)});
}

}  // namespace xpufuse::gpu
