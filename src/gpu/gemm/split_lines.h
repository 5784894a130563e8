// How a work-group reads an fp32 operand, a block of its lines at a time.
#pragma once

#include "gpu/tiles.h"

namespace xpufuse::gpu::XPUFUSE_TILES {

inline constexpr int kSteps = 2;
inline constexpr int kBlock = kSteps * kTileSide;  // Along the sum.

// A work-group has this many lines, and each of its work-items a part of a few neighbouring ones.
inline constexpr int kGroupLines = 128;
inline constexpr int kOwnLines = kLanesInRow;
inline constexpr int kOwnTiles = kOwnLines / kRowsOfItem;
inline constexpr int kOwnDepth = kBlock / kLanesInRow;

XPUFUSE_DEVICE int item_of(const WorkGroup& group) {
  return group.sub_group() * kSubGroupSize + group.lane();
}
XPUFUSE_DEVICE int first_own_line(const WorkGroup& group) { return item_of(group) & -kOwnLines; }

template <class T>
using ForLines = std::array<T, kOwnLines>;
using Block = ForLines<std::array<float, kOwnDepth>>;
using Vectors = VectorAccess<OnlyDType<DType::float32>>;

// One value of each of a work-item's lines, which lie side by side and are aligned.
XPUFUSE_DEVICE ForLines<float> load_across(float* from) {
  static_assert(kOwnLines == 1 || kOwnLines == kVectorWidth);
  const auto vector =
      kOwnLines == 1 ? Vectors::Values{*from} : Vectors::convert({}, Vectors::load({from}, 0));
  ForLines<float> values;
#pragma unroll
  for (int j = 0; j < kOwnLines; ++j) values[j] = vector[j];
  return values;
}

// The order within a step is not the tile's, so that a work-item reads whole vectors. Both operands
// have the same.
XPUFUSE_DEVICE int first_own_depth(const WorkGroup& group) {
  return group.lane() % kLanesInRow * kColumnsOfItem;
}
constexpr int depth_of(int v) { return v / kColumnsOfItem * kTileSide + v % kColumnsOfItem; }

// `address(j, depth)` finds the vector that starts at the work-item's line j, so deep in the block.
template <bool kAlongLines, class Address>
XPUFUSE_DEVICE Block load_vectors(const WorkGroup& group, const Address& address) {
  Block values;
#pragma unroll
  for (int v = 0; v < kOwnDepth; v += kAlongLines ? 1 : kVectorWidth) {
    const int depth = first_own_depth(group) + depth_of(v);
    if constexpr (kAlongLines) {
      const auto across = load_across(address(0, depth));
#pragma unroll
      for (int j = 0; j < kOwnLines; ++j) values[j][v] = across[j];
    } else {
#pragma unroll
      for (int j = 0; j < kOwnLines; ++j) {
        const auto vector = Vectors::convert({}, Vectors::load({address(j, depth)}, 0));
#pragma unroll
        for (int i = 0; i < kVectorWidth; ++i) values[j][v + i] = vector[i];
      }
    }
  }
  return values;
}

// A row of the left operand or a column of the right one is a line. The sum runs along its depth.
struct Operand {
  float* data;
  Index line_stride, depth_stride;
  int lines, depth;
  int regular_blocks;  // The first so many are whole, aligned vectors.

  static Operand of(const Tensor& matrix) {
    Operand operand{static_cast<float*>(matrix.data), matrix.strides[0], matrix.strides[1],
                    static_cast<int>(matrix.shape[0]), static_cast<int>(matrix.shape[1])};
    const auto first = static_cast<Index>(reinterpret_cast<std::uintptr_t>(matrix.data) / 4);
    const bool is_regular =
        operand.runs_along_lines()
            ? (first | operand.depth_stride | operand.lines) % kOwnLines == 0
            : operand.depth_stride == 1 && (first | operand.line_stride) % kVectorWidth == 0;
    operand.regular_blocks = is_regular ? operand.depth / kBlock : 0;
    return operand;
  }

  [[nodiscard]] bool runs_along_lines() const { return line_stride == 1 && depth_stride != 1; }

  // Lines beyond the last repeat one, and their results are dropped.
  [[nodiscard]] XPUFUSE_DEVICE float* line(int index) const {
    return data + smaller(index, lines - 1) * line_stride;
  }

  // `first_line` is the work-item's.
  template <bool kAlongLines>
  [[nodiscard]] XPUFUSE_DEVICE Block load(const WorkGroup& group, int first_line, int block) const {
    if (block >= regular_blocks) return load_any(group, first_line, block);
    return load_vectors<kAlongLines>(group, [&](int j, int depth) {
      if (!kAlongLines) return line(first_line + j) + block * kBlock + depth;
      return data + smaller(first_line, lines - kOwnLines) +
             (block * kBlock + depth) * depth_stride;
    });
  }

  [[nodiscard]] XPUFUSE_DEVICE Block load_any(const WorkGroup& group, int first_line,
                                              int block) const {
    const int start = block * kBlock + first_own_depth(group);
    Block values;
#pragma unroll
    for (int j = 0; j < kOwnLines; ++j) {
      const float* next = line(first_line + j) + start * depth_stride;
#pragma unroll
      for (int v = 0; v < kOwnDepth; ++v) {
        values[j][v] = depth_of(v) < depth - start ? *next : 0;
        next += (depth_of(v + 1) - depth_of(v)) * depth_stride;
      }
    }
    return values;
  }
};

// A regular block of a work-group's lines in local memory, as the operand has it.
template <bool kAlongLines>
struct LocalBlock {
  static constexpr int kRowFloats = kAlongLines ? kGroupLines : kBlock;
  std::array<float, kGroupLines * kBlock> floats;

  // Rows that are read together have their vectors in different banks.
  [[nodiscard]] XPUFUSE_DEVICE float* at(int row, int column) {
    return &floats[row * kRowFloats + (column ^ (kAlongLines ? (row & 12) * 2 : (row & 4) * 4))];
  }

  XPUFUSE_DEVICE void start_copying(const WorkGroup& group, const Operand& from, int first_line,
                                    int block) {
    constexpr int kRowsAtOnce = kGroupLines * kVectorWidth / kRowFloats;
    const auto item = static_cast<unsigned>(item_of(group));
    const int row = static_cast<int>(item * kVectorWidth / kRowFloats);
    const int column = static_cast<int>(item * kVectorWidth % kRowFloats);
    const Index pitch = kAlongLines ? from.depth_stride : from.line_stride;
    const int line = first_line + (kAlongLines ? column : row);
    const int depth = block * kBlock + (kAlongLines ? row : column);
    const float* next = from.data + (kAlongLines ? depth * pitch + line : line * pitch + depth);
#pragma unroll
    for (int down = 0; down < kGroupLines * kBlock / kRowFloats; down += kRowsAtOnce) {
      copy_chunk(at(row + down, column), next, (kAlongLines ? 0 : down) < from.lines - line);
      next += kRowsAtOnce * pitch;
    }
  }

  [[nodiscard]] XPUFUSE_DEVICE Block load(const WorkGroup& group) {
    return load_vectors<kAlongLines>(group, [&](int j, int depth) {
      const int line = first_own_line(group) + j;
      return kAlongLines ? at(depth, line) : at(line, depth);
    });
  }
};

}  // namespace xpufuse::gpu::XPUFUSE_TILES
