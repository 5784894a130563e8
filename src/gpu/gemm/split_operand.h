// The operand that is split beforehand, and the kernel that does it.
#pragma once

#include "gpu/gemm/split_block.h"

namespace xpufuse::gpu::XPUFUSE_TILES {

// It has a scale for each block of each line.
struct SplitOperand {
  static constexpr int kLineValues = 2 * kBlock;  // The high parts, and then the low ones.
  static constexpr int kLineChunks = kLineValues / kChunkValues;
  using Local = LocalMatrix<kLineValues>;

  std::uint16_t* parts;  // [blocks, padded_lines, kLineValues]
  // [blocks, padded_lines]. Zero for a block of zeros, and negative for one that lost bits.
  float* units;
  int padded_lines;

  [[nodiscard]] XPUFUSE_DEVICE Index index(int block, int line) const {
    return Index{block} * padded_lines + line;
  }

  // Calls copy(local, global) for the work-item's share of some lines.
  template <int kLines, class Copy>
  XPUFUSE_DEVICE void for_each_chunk(const WorkGroup& group, Local local, int block, int first_line,
                                     const Copy& copy) const {
    constexpr int kLinesAtOnce = kGroupLines / kLineChunks;
    const int item = item_of(group) & (kGroupLines - 1);
    std::uint16_t* near =
        local.data + Local::offset(item / kLineChunks, item % kLineChunks * kChunkValues);
    std::uint16_t* far = parts + index(block, first_line) * kLineValues + item * kChunkValues;
#pragma unroll
    for (int line = 0; line < kLines; line += kLinesAtOnce) {
      copy(near + Local::offset(line, 0), far + line * kLineValues);
    }
  }
};

template <bool kAlongLines>
struct SplitBeforehand {
  static constexpr int kSubGroups = kGroupLines / kSubGroupSize;
  static constexpr int kResidentGroups = 4;
  static constexpr int kLocalBytes = 2 * SplitOperand::Local::size(kGroupLines);
  Operand from;
  SplitOperand to;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const int tiles = to.padded_lines / kGroupLines;
    const int block = static_cast<int>(group.id() / tiles);
    const int first_line = static_cast<int>(group.id() % tiles) * kGroupLines;
    const int own = first_own_line(group);
    const Block values = from.load<kAlongLines>(group, first_line + own, block);
    const SplitOperand::Local local{reinterpret_cast<std::uint16_t*>(group.local())};
    SplitBlock split;
#pragma unroll
    for (int j = 0; j < kOwnLines; ++j) {
      const auto magnitudes = Magnitudes::of(values[j]);
      const float largest = largest_in_line(group, magnitudes.largest);
      const auto scale = LineScale::of(largest);
      const bool is_lossy = largest_in_line(group, scale.loses_bits(magnitudes) ? 1 : 0) > 0;
      const float unit = largest == 0 ? 0 : scale.unit();
      if (group.lane() % kLanesInRow == 0) {
        to.units[to.index(block, first_line + own + j)] = is_lossy ? -unit : unit;
      }
      split.set_line(j, values[j], scale.scale());
#pragma unroll
      for (int v = 0; v < kOwnDepth; v += 2) {
        const int column = v / kColumnsOfItem * kTileSide + tile_column(group, v % kColumnsOfItem);
        const auto word_at = [&](int first) {
          return reinterpret_cast<LocalWord*>(local.data +
                                              SplitOperand::Local::offset(own + j, first + column));
        };
        *word_at(0) = SplitBlock::word(split.high, j, v);
        *word_at(kBlock) = SplitBlock::word(split.low, j, v);
      }
    }
    group.barrier();
    to.for_each_chunk<kGroupLines>(group, local, block, first_line, [](auto* near, auto* far) {
      Vectors::store({far}, 0, Vectors::convert({}, Vectors::load({near}, 0)));
    });
  }
};

}  // namespace xpufuse::gpu::XPUFUSE_TILES
