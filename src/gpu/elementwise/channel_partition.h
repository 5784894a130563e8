// Shares a dense [N, C, positions] tensor among work-items so that each stays in its own channels,
// and neighbours read neighbouring memory.
#pragma once

#include <algorithm>

#include "common/shapes.h"
#include "gpu/device.h"

namespace xpufuse::gpu {

// One work-item's share: `steps` vectors, `stride` elements apart. A vector holds neighbouring
// channels in channels-last layout, and otherwise neighbouring positions of one channel.
struct ItemSlice {
  Index sample, run, channel;
  Index offset, stride;
  int steps;
  bool exists;

  XPUFUSE_DEVICE void reverse() {
    offset += (steps - 1) * stride;
    stride = -stride;
  }
};

// Each channel's positions are cut into `runs` of `run_length`. In channels-last layout, a
// work-group takes a run of `columns` vectors of channels. Otherwise it takes kPlanarRuns runs of
// one channel each.
//
// One long channels-last sample is dealt out instead, `rows` positions to each run in turn. Then a
// few long runs move through memory side by side, and leave few sums to finish.
struct ChannelPartition {
  static constexpr int kMostColumns = 64;
  static constexpr int kFewColumns = 16;
  static constexpr int kPlanarRuns = 4;
  static constexpr int kPlanarItems = kGroupSize / kPlanarRuns;

  ChannelLayout layout;
  int width;  // Of a vector.
  int columns = 0, rows = 0;
  Index column_blocks = 0, run_length = 0, runs = 0, groups = 0;
  bool interleaved;
  int rounds = 0, left_over = 0;  // Of dealing: the whole rounds, and the positions after them.

  // `costly_channels` have several values each to look up or to sum, as a norm's do.
  ChannelPartition(const ChannelLayout& layout, int width, int resident,
                   bool costly_channels = false)
      : layout(layout), width(width), interleaved(layout.channels_last && layout.samples == 1) {
    if (layout.channels_last) {
      // A narrow block has less of that to do, but must still read whole cache lines.
      const Index vectors = layout.channels / width;
      const bool narrow = costly_channels && interleaved && width > 1 && vectors % kFewColumns == 0;
      columns = static_cast<int>(even_block(vectors, narrow ? kFewColumns : kMostColumns, 1));
      rows = kGroupSize / columns;
      column_blocks = ceil_div(vectors, columns);
    }
    const auto groups_for = [&](Index count) {
      return layout.channels_last ? layout.samples * count * column_blocks
                                  : ceil_div(layout.samples * layout.channels * count, kPlanarRuns);
    };
    // Short slices even out the end of a pass, and long ones repay looking up their channels,
    // which weighs more on 16-bit data. Near that length, fill the device a whole number of times.
    const Index short_steps = layout.dtype == DType::float32 ? 16 : 64;
    const Index steps = interleaved ? 128 : short_steps;
    const Index step = layout.channels_last ? rows : kPlanarItems * width;
    const Index slots = round_up(groups_for(ceil_div(layout.positions, steps * step)), resident);
    const Index fitting = std::max<Index>(slots / std::max<Index>(groups_for(1), 1), 1);
    run_length = std::max(round_up(ceil_div(layout.positions, fitting), step), 4 * step);
    runs = ceil_div(layout.positions, run_length);
    groups = groups_for(runs);
    if (interleaved && runs > 0) {
      rounds = static_cast<int>(layout.positions / (runs * rows));
      left_over = static_cast<int>(layout.positions % (runs * rows));
    }
  }

  [[nodiscard]] XPUFUSE_DEVICE int length_of(Index run) const {
    if (interleaved) {
      return rounds * rows + smaller(larger(left_over - static_cast<int>(run) * rows, 0), rows);
    }
    return static_cast<int>(smaller(run_length, layout.positions - run * run_length));
  }

  [[nodiscard]] XPUFUSE_DEVICE ItemSlice of(Index group, int item) const {
    return layout.channels_last ? across_channels(group, item) : along_positions(group, item);
  }

 private:
  [[nodiscard]] XPUFUSE_DEVICE ItemSlice across_channels(Index group, int item) const {
    const Index line = group / column_blocks;
    const Index sample = line / runs;
    const Index run = line - sample * runs;
    const int row = item / columns;
    const Index channel = ((group - line * column_blocks) * columns + item % columns) * width;
    const bool exists = row < rows && channel < layout.channels;
    const Index position =
        sample * layout.positions + run * (interleaved ? rows : run_length) + row;
    const Index stride = (interleaved ? runs : 1) * rows * layout.channels;
    const int steps = exists ? (length_of(run) - row + rows - 1) / rows : 0;
    return {sample, run, channel, position * layout.channels + channel, stride, steps, exists};
  }

  [[nodiscard]] XPUFUSE_DEVICE ItemSlice along_positions(Index group, int item) const {
    const Index task = group * kPlanarRuns + item / kPlanarItems;
    const Index plane = task / runs;
    const Index run = task - plane * runs;
    const Index sample = plane / layout.channels;
    const bool exists = sample < layout.samples;
    const int first = item % kPlanarItems * width;
    const int stride = kPlanarItems * width;
    const int steps = exists ? (length_of(run) - first + stride - 1) / stride : 0;
    const Index offset = plane * layout.positions + run * run_length + first;
    return {sample, run, plane - sample * layout.channels, offset, stride, steps, exists};
  }
};

}  // namespace xpufuse::gpu
