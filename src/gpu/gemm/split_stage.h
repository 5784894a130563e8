// What a work-group of the split product keeps in local memory, and the products with it.
#pragma once

#include "gpu/gemm/split_guard.h"
#include "gpu/gemm/split_operand.h"

namespace xpufuse::gpu::XPUFUSE_TILES {

// As many as leave a work-item the registers for a block of its lines.
inline constexpr int kColumns = kLanesInRow > 1 ? 128 : 64;
inline constexpr int kColumnTiles = kColumns / kTileSide;
inline constexpr int kTilesAtOnce = kLanesInRow > 1 ? 2 : 1;

// One block of the columns.
struct Stage {
  std::array<std::uint16_t, SplitOperand::Local::size(kColumns)> parts;
  std::array<float, kColumns> units;

  [[nodiscard]] XPUFUSE_DEVICE SplitOperand::Local matrix() { return {parts.data()}; }

  // Adds a block's products to the sums, in ordinary arithmetic: matrix units may truncate.
  XPUFUSE_DEVICE void add(const WorkGroup& group, int tile,
                          const std::array<SumTile, kOwnTiles>& products, LineSums& sums) const {
    for_each_sum([&](int j, int c, SumSet /*bit*/) {
      const float unit = __builtin_fabsf(units[tile * kTileSide + tile_column(group, c)]);
      sums[j][c] = std::fma(products[j / kRowsOfItem][j % kRowsOfItem][c], unit, sums[j][c]);
    });
  }

  XPUFUSE_DEVICE void multiply(const WorkGroup& group, const SplitBlock& split, int tile,
                               LineSums& sums) {
    std::array<SumTile, kOwnTiles> products{};
    std::array<RightTile<kPart>, kSteps> high;
    // The small terms first, so that they are not rounded beside the large ones.
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      high[step] = load_right<kPart>(group, matrix(), tile * kTileSide, step * kTileSide);
      const auto low =
          load_right<kPart>(group, matrix(), tile * kTileSide, kBlock + step * kTileSide);
#pragma unroll
      for (int t = 0; t < kOwnTiles; ++t) multiply_add(products[t], split.low[t][step], high[step]);
#pragma unroll
      for (int t = 0; t < kOwnTiles; ++t) multiply_add(products[t], split.high[t][step], low);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      // With eight lanes a right tile takes too many registers to keep.
      if (kTileRows == 8)
        high[step] = load_right<kPart>(group, matrix(), tile * kTileSide, step * kTileSide);
#pragma unroll
      for (int t = 0; t < kOwnTiles; ++t)
        multiply_add(products[t], split.high[t][step], high[step]);
    }
    add(group, tile, products, sums);
  }

  // The products of the high parts, which must have lost their signs.
  XPUFUSE_DEVICE LineSums magnitudes(const WorkGroup& group, const SplitBlock& split, int tile) {
    std::array<SumTile, kOwnTiles> products{};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto high = load_right<kPart>(group, matrix(), tile * kTileSide, step * kTileSide);
#pragma unroll
      for (int t = 0; t < kOwnTiles; ++t) multiply_add(products[t], split.high[t][step], high);
    }
    LineSums sums{};
    add(group, tile, products, sums);
    return sums;
  }

  XPUFUSE_DEVICE void drop_signs(const WorkGroup& group, SplitBlock& split) {
    constexpr std::uint32_t kMagnitudes = 0x7FFF7FFF;
    for (int at = item_of(group); at < kColumns * kBlock / 2; at += kGroupLines) {
      const int offset = SplitOperand::Local::offset(at / (kBlock / 2), at % (kBlock / 2) * 2);
      *reinterpret_cast<LocalWord*>(parts.data() + offset) &= kMagnitudes;
    }
#pragma unroll
    for (int j = 0; j < kOwnLines; ++j) {
#pragma unroll
      for (int v = 0; v < kOwnDepth; v += 2) SplitBlock::word(split.high, j, v) &= kMagnitudes;
    }
  }
};

struct Task {
  int first_line, first_column, slice, first_block, end_block;
};

// The products need every register, so what they do not read waits here.
struct alignas(16) Shared {
  std::array<Stage, 2> stages;
  std::array<ColumnUnits, kColumns> columns;
  ForLines<std::array<RunningLine, kGroupLines>> lines;  // Each work-item's own.
  std::array<std::array<std::uint16_t, kGroupLines>, kColumnTiles> doubts;
  Task task;

  [[nodiscard]] XPUFUSE_DEVICE RunningLine& line(const WorkGroup& group, int j) {
    return lines[j][item_of(group)];
  }

  // Those of a tile's sums, which still carry their lines' scales, that must be made again.
  XPUFUSE_DEVICE SumSet doubtful(const WorkGroup& group, int tile, const SplitBlock& last,
                                 const LineSums& sums) {
    const auto is_safe = [&](int j, int c, float witness) {
      const ColumnUnits column = columns[tile * kTileSide + tile_column(group, c)];
      return witness >= line(group, j).least_safe(column) && std::isfinite(sums[j][c]);
    };
    bool are_safe = true;
    for_each_sum([&](int j, int c, SumSet /*bit*/) {
      are_safe &= is_safe(j, c, __builtin_fabsf(sums[j][c]));
    });
    if (!in_any_lane(group, !are_safe)) return 0;

    // A sum can be small because its terms cancel. One block's magnitudes are a second witness.
    const LineSums witnesses = stages[task.first_block % 2].magnitudes(group, last, tile);
    SumSet found = 0;
    for_each_sum([&](int j, int c, SumSet bit) {
      if (!is_safe(j, c, maximum(__builtin_fabsf(sums[j][c]), witnesses[j][c]))) found |= bit;
    });
    return found;
  }
};

}  // namespace xpufuse::gpu::XPUFUSE_TILES
