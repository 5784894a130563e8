// What the forward and backward kernels of GroupNorm and BatchNorm share.
#pragma once

#include "common/norm_stats.h"
#include "gpu/elementwise/channel_loop.h"

namespace xpufuse::gpu {

// How a norm's passes see x. To a batch norm, a channels-last batch is one long sample. So is a
// contiguous batch of small planes, in which each position of each plane counts as a channel.
inline ChannelLayout norm_layout(const Tensor& x, bool across_samples) {
  const auto layout = ChannelLayout::of(x);
  if (!across_samples) return layout;
  const bool small =
      layout.positions > 0 && layout.positions < 32 * std::min<std::int64_t>(layout.samples, 32);
  if (layout.channels_last || layout.channels == 1 || !small) return layout.samples_merged();
  return {1, layout.channels * layout.positions, layout.samples, true, layout.dtype};
}

// The value before the activation is (x - mean) · scale + offset. Folding the mean into the offset
// too would lose a small variance around a large mean.
struct ChannelMap {
  float mean, scale, offset;

  [[nodiscard]] XPUFUSE_DEVICE float operator()(float x) const {
    return (x - mean) * scale + offset;
  }
};

struct Normalizer {
  StatsRows stats;
  Elements weight, bias, shift;
  Index channels, groups, group_channels;
  bool across_samples;  // Then the weight and the bias go by group.

  Normalizer(const Norm& norm, const ChannelLayout& layout)
      : stats(norm.stats),
        weight(Elements::of(norm.affine.weight)),
        bias(Elements::of(norm.affine.bias)),
        shift(Elements::of(norm.affine.shift)),
        channels(layout.channels),
        groups(norm.groups),
        group_channels(channels / groups),
        across_samples(norm.across_samples) {}

  [[nodiscard]] XPUFUSE_DEVICE Index group_of(Index sample, Index channel) const {
    return (across_samples ? 0 : sample * groups) +
           static_cast<std::uint32_t>(channel) / static_cast<std::uint32_t>(group_channels);
  }

  [[nodiscard]] XPUFUSE_DEVICE ChannelMap map(Index sample, Index channel) const {
    const Index index = group_of(sample, channel);
    const GroupStats group = stats[index];
    const auto own = static_cast<std::uint32_t>(across_samples ? index : channel);
    const float scale = group.rstd * weight.get_or(own, 1);
    const float own_bias = stats.kept == 0
                               ? bias.get_or(own, 0)
                               : stats.biases(index)[own % static_cast<std::uint32_t>(stats.kept)];
    const float added = own_bias + shift.get_or(sample * channels + channel, 0);
    return {group.mean, scale, added - group.remainder * scale};
  }

  // Copies a group's biases into its row of the statistics: from `first` on, one in every `step`.
  XPUFUSE_DEVICE void keep_biases(Index group, int first, int step) const {
    for (int each = first; each < stats.kept; each += step) {
      stats.biases(group)[each] = bias.get_or(group % groups * stats.kept + each, 0);
    }
  }
};

// The sums of each run and channel of a group, shared among a team of work-items. A work-group has
// several teams, interleaved, where the groups have few sums each.
template <int kSums>
struct GroupSums {
  static constexpr int kLocalFloats = kGroupSize;
  const float* sums;
  ChannelPartition partition;
  Index groups, group_channels, group_samples;
  Index count;  // Of the groups in all samples.
  Index terms;  // In each.
  int teams = 1;

  GroupSums(const RunSums& run_sums, const Normalizer& normalizer)
      : sums(run_sums.memory.data()),
        partition(run_sums.partition),
        groups(normalizer.groups),
        group_channels(normalizer.group_channels),
        group_samples(normalizer.across_samples ? partition.layout.samples : 1),
        count(normalizer.across_samples ? groups : partition.layout.samples * groups),
        terms(group_samples * partition.runs * group_channels) {
    while (teams < kSubGroupSize && terms * teams <= kGroupSize) teams *= 2;
  }

  [[nodiscard]] Index work_groups() const { return ceil_div(count, teams); }

  // Which group the work-item's team has. It may be beyond `count`.
  [[nodiscard]] XPUFUSE_DEVICE Index index(const WorkGroup& group) const {
    return group.id() * teams + (group.item() & (teams - 1));
  }

  // True in one work-item for each group.
  [[nodiscard]] XPUFUSE_DEVICE bool leads(const WorkGroup& group) const {
    return group.item() < teams && index(group) < count;
  }

  [[nodiscard]] XPUFUSE_DEVICE float elements() const {
    return static_cast<float>(group_samples * group_channels * partition.layout.positions);
  }

  // Calls visit(channel, run, sums).
  template <class Visit>
  XPUFUSE_DEVICE void for_each(const WorkGroup& group, const Visit& visit) const {
    const Index own = index(group);
    if (own >= count) return;
    const Index first_sample = own / groups;
    const Index first = (own - first_sample * groups) * group_channels;
    const Index channels = partition.layout.channels;
#pragma unroll 2
    for (Index each = group.item() / teams; each < terms; each += kGroupSize / teams) {
      const Index line = group_channels == 1 ? each : each / group_channels;
      const Index channel = first + each - line * group_channels;
      const float* from =
          sums + (first_sample * partition.runs + line) * kSums * channels + channel;
      std::array<float, kSums> values{};
#pragma unroll
      for (int sum = 0; sum < kSums; ++sum) values[sum] = from[sum * channels];
      visit(channel, group_samples == 1 ? line : line % partition.runs, values);
    }
  }

  // The sum over the team, in each of its work-items.
  [[nodiscard]] XPUFUSE_DEVICE float team_sum(const WorkGroup& group, float value) const {
#pragma unroll
    for (int mask = kSubGroupSize / 2; mask > 0; mask /= 2) {
      if (mask >= teams) value += group.shuffle_xor(value, mask);
    }
    group.barrier();
    group.local()[group.item()] = value;
    group.barrier();
    const float* const shares = group.local() + (group.item() & (teams - 1));
    float total = 0;
#pragma unroll
    for (int first = 0; first < kGroupSize; first += kSubGroupSize) total += shares[first];
    return total;
  }
};

}  // namespace xpufuse::gpu
