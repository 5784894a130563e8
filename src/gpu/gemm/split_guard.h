// Finds the sums that splitting may have spoilt, and makes them again in plain fp32.
#pragma once

#include "gpu/gemm/split_block.h"

namespace xpufuse::gpu::XPUFUSE_TILES {

// A work-item's sums for one tile of columns.
using LineSums = ForLines<std::array<float, kColumnsOfItem>>;
// A bit for each of those.
using SumSet = std::uint32_t;

template <class Visit>
XPUFUSE_DEVICE void for_each_sum(const Visit& visit) {
#pragma unroll
  for (int j = 0; j < kOwnLines; ++j) {
#pragma unroll
    for (int c = 0; c < kColumnsOfItem; ++c) visit(j, c, SumSet{1} << (j * kColumnsOfItem + c));
  }
}

// Over the blocks of a line that was split beforehand.
struct alignas(8) ColumnUnits {
  float largest = 0;
  float lossy = 0;  // The total over the blocks that lost bits.

  XPUFUSE_DEVICE void add(float unit) {
    largest = maximum(largest, __builtin_fabsf(unit));
    lossy += maximum(-unit, 0);
  }
};

// A line that is split as it is loaded. It keeps its scale until a value outgrows it, so its sums
// are unscaled only once.
struct alignas(8) RunningLine {
  float limit = 0;         // The most that the scale holds. Zero while every value is.
  float lossy_blocks = 0;  // In this work-item's part of the line.

  [[nodiscard]] XPUFUSE_DEVICE LineScale scale() const { return LineScale::of(limit); }
  [[nodiscard]] XPUFUSE_DEVICE bool is_outgrown_by(float largest) const { return largest > limit; }

  // What the sums so far must be multiplied by, given the largest of a new block.
  XPUFUSE_DEVICE float grow(float largest, int blocks_done) {
    if (!is_outgrown_by(largest)) return 1;
    // Room to spare, or one of a sub-group's lines would grow in most blocks.
    const LineScale grown = LineScale::of(2 * largest);
    const int binades = grown.exponent - scale().exponent;
    // After such a step they may be subnormal.
    if (binades > LineScale::kSafeBinades && limit > 0)
      lossy_blocks = static_cast<float>(blocks_done);
    limit = __builtin_bit_cast(float, grown.exponent << 23 | 0x7FFFFF);
    return power_of_two(larger(127 - binades, 0));
  }

  // A block of either operand that lost bits is off by up to 2^-5 of the column's unit. This is the
  // least that the products' magnitudes must add up to for all those losses to be 2^-19 of it.
  [[nodiscard]] XPUFUSE_DEVICE float least_safe(ColumnUnits column) const {
    return (limit == 0 ? 0 : 0x1p14F) * (lossy_blocks * column.largest + column.lossy);
  }
};

// One tile of columns, over a range of the depth.
struct Recount {
  const Operand &lines, &columns;
  int first_column, first, end;

  // Replaces the doubtful ones among a work-item's sums. The whole sub-group must come here.
  XPUFUSE_DEVICE void mend(const WorkGroup& group, int first_line, SumSet doubtful,
                           LineSums& sums) const {
    // A long sum waits for memory, so if few lanes have doubts, all lanes help each in turn.
    constexpr float kFewLanes = kSubGroupSize / 4.0F;
    const bool helps = group.sub_group_sum(doubtful == 0 ? 0 : 1) <= kFewLanes;
    while (in_any_lane(group, doubtful != 0)) {
      const float last = group.sub_group_max(doubtful == 0 ? 0 : static_cast<float>(group.lane()));
      const int owner = helps ? static_cast<int>(last) : group.lane();
      const SumSet replaced = owner == group.lane() ? doubtful : 0;
      doubtful &= ~replaced;
      replace(group, first_line, owner, helps, replaced, sums);
    }
  }

 private:
  static constexpr Index kRun = 64;

  XPUFUSE_DEVICE void replace(const WorkGroup& group, int first_line, int owner, bool helps,
                              SumSet replaced, LineSums& sums) const {
    for_each_sum([&](int j, int c, SumSet bit) {
      if ((replaced & bit) != 0) sums[j][c] = 0;
    });
    const int line = group.shuffle(first_line, owner);
    const int column = first_column + group.shuffle(tile_column(group, 0), owner);
    const int stride = helps ? kSubGroupSize : 1;
    // In runs, which keeps a long sum as accurate as the others.
    for (Index start = first; start < end; start += kRun * stride) {
      const auto stop = static_cast<int>(smaller<Index>(start + kRun * stride, end));
      const LineSums run = sum(group, line, column,
                               static_cast<int>(start) + (helps ? group.lane() : 0), stop, stride);
      for_each_sum([&](int j, int c, SumSet bit) {
        const float total = helps ? group.sub_group_sum(run[j][c]) : run[j][c];
        if ((replaced & bit) != 0) sums[j][c] += total;
      });
    }
  }

  [[nodiscard]] XPUFUSE_DEVICE LineSums sum(const WorkGroup& group, int line, int column, int start,
                                            int stop, int stride) const {
    LineSums sums{};
#pragma unroll 2
    for (int k = start; k < stop; k += stride) {
      for_each_sum([&](int j, int c, SumSet /*bit*/) {
        const float* other = columns.line(column + tile_column(group, c) - tile_column(group, 0));
        sums[j][c] = std::fma(lines.line(line + j)[k * lines.depth_stride],
                              other[k * columns.depth_stride], sums[j][c]);
      });
    }
    return sums;
  }
};

}  // namespace xpufuse::gpu::XPUFUSE_TILES
