// What GroupNorm's forward and backward kernels share.
#pragma once

#include "gpu/channel_walk.h"
#include "xpufuse/group_norm.h"

namespace xpufuse::gpu {

// One entry of GroupNorm::stats.
struct GroupStats {
  float mean, mean_remainder, rstd;
};
static_assert(sizeof(GroupStats) == kGroupNormStats * sizeof(float));

// The value before the activation is (x - mean) · scale + offset. Folding the mean into the offset
// too would lose a small spread around a large mean.
struct ChannelMap {
  float mean, scale, offset;

  [[nodiscard]] XPUFUSE_DEVICE float operator()(float x) const {
    return (x - mean) * scale + offset;
  }
};

struct Normalizer {
  GroupStats* stats;
  Elements weight, bias, shift;
  Index channels, groups, group_channels;

  explicit Normalizer(const GroupNorm& norm)
      : stats(static_cast<GroupStats*>(norm.stats.data)),
        weight(Elements::of(norm.affine.weight)),
        bias(Elements::of(norm.affine.bias)),
        shift(Elements::of(norm.affine.shift)),
        channels(norm.x.shape[1]),
        groups(norm.stats.shape[1]),
        group_channels(channels / groups) {}

  [[nodiscard]] XPUFUSE_DEVICE Index group_of(Index sample, Index channel) const {
    return sample * groups +
           static_cast<std::uint32_t>(channel) / static_cast<std::uint32_t>(group_channels);
  }

  [[nodiscard]] XPUFUSE_DEVICE ChannelMap map(Index sample, Index channel) const {
    const GroupStats group = stats[group_of(sample, channel)];
    const float scale = group.rstd * weight.get_or(channel, 1);
    const float added = bias.get_or(channel, 0) + shift.get_or(sample * channels + channel, 0);
    return {group.mean, scale, added - group.mean_remainder * scale};
  }
};

// The two sums of each run and channel in one sample's group, shared among a work-group.
struct GroupSums {
  const float* sums;
  Strands strands;
  Index groups, group_channels;

  GroupSums(const RunSums& run_sums, const Normalizer& normalizer)
      : sums(run_sums.memory.data()),
        strands(run_sums.strands),
        groups(normalizer.groups),
        group_channels(normalizer.group_channels) {}

  [[nodiscard]] XPUFUSE_DEVICE float elements() const {
    return static_cast<float>(group_channels * strands.layout.positions);
  }

  // Calls visit(channel, run, first sum, second sum).
  template <class Visit>
  XPUFUSE_DEVICE void for_each(const WorkGroup& group, const Visit& visit) const {
    const Index sample = group.id() / groups;
    const Index first = (group.id() - sample * groups) * group_channels;
    const Index channels = strands.layout.channels;
    for (Index each = group.item(); each < strands.runs * group_channels; each += kGroupSize) {
      const Index run = each / group_channels;
      const Index channel = first + each - run * group_channels;
      const float* pair = sums + (sample * strands.runs + run) * 2 * channels + channel;
      visit(channel, run, pair[0], pair[channels]);
    }
  }
};

}  // namespace xpufuse::gpu
