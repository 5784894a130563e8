// The two products of a step on the matrix tiles.
#pragma once

#include "gpu/attention/tiling.h"

namespace xpufuse::gpu::XPUFUSE_TILES {

// The work-item's part of its sub-group's own rows, kColumnTiles wide.
template <class Tiles, int kColumnTiles>
struct RowTiles {
  static constexpr int kColumns = kColumnTiles * kColumnsOfItem;
  std::array<std::array<SumTile, kColumnTiles>, Tiles::kOwnTiles> tiles{};

  XPUFUSE_DEVICE float& operator()(int r, int j) {
    return tiles[r / kRowsOfItem][j / kColumnsOfItem][r % kRowsOfItem][j % kColumnsOfItem];
  }

  // Calls visit(value, r, j).
  template <class Visit>
  XPUFUSE_DEVICE void for_each(const Visit& visit) {
#pragma unroll
    for (int r = 0; r < Tiles::kOwnOfItem; ++r) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) visit((*this)(r, j), r, j);
    }
  }

  // Moves each row to the place before it, and the first to the last. A loop that is not unrolled
  // reaches all rows that way, since registers cannot be indexed.
  XPUFUSE_DEVICE void rotate() {
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      const float first = (*this)(0, j);
#pragma unroll
      for (int r = 1; r < Tiles::kOwnOfItem; ++r) (*this)(r - 1, j) = (*this)(r, j);
      (*this)(Tiles::kOwnOfItem - 1, j) = first;
    }
  }
};

// A number for each pair of an own row r and another token j.
template <class Tiles>
using Scores = RowTiles<Tiles, Tiles::kStepTiles>;

template <class Tiles, int kWidth>
using RowSums = RowTiles<Tiles, kWidth / kTileSide>;

// Each of the sub-group's own rows times each of the others.
template <class Tiles, DType kDType, int kWidth>
XPUFUSE_DEVICE Scores<Tiles> dot_rows(const WorkGroup& group, CopiedMatrix<kWidth> own,
                                      CopiedMatrix<kWidth> others) {
  const int first_row = group.sub_group() * Tiles::kRowsOfSubGroup;
  // With a whole row in each lane, there are no registers to load every tile ahead.
  constexpr int kAhead = kLanesInRow == 1 ? 2 : kWidth / kTileSide;
  Scores<Tiles> products;
#pragma unroll kAhead
  for (int feature = 0; feature < kWidth; feature += kTileSide) {
    std::array<LeftTile, Tiles::kOwnTiles> lefts;
#pragma unroll
    for (int i = 0; i < Tiles::kOwnTiles; ++i) {
      lefts[i] = load_left(group, own, first_row + i * kTileRows, feature);
    }
#pragma unroll
    for (int j = 0; j < Tiles::kStepTiles; ++j) {
      const auto right = load_right<kDType>(group, others, j * kTileSide, feature);
#pragma unroll
      for (int i = 0; i < Tiles::kOwnTiles; ++i)
        multiply_add(products.tiles[i][j], lefts[i], right);
    }
  }
  return products;
}

// Scores in 16 bits.
template <class Tiles>
using Weights = std::array<std::array<LeftTile, Tiles::kStepTiles>, Tiles::kOwnTiles>;

// Rounds the values, and leaves in them what that lost.
template <class Tiles, DType kDType>
XPUFUSE_DEVICE Weights<Tiles> take_rounded(Scores<Tiles>& values) {
  Weights<Tiles> rounded;
#pragma unroll
  for (int i = 0; i < Tiles::kOwnTiles; ++i) {
#pragma unroll
    for (int j = 0; j < Tiles::kStepTiles; ++j) rounded[i][j] = as_left<kDType>(values.tiles[i][j]);
  }
  values.for_each([&](float& value, int r, int j) XPUFUSE_INLINE_LAMBDA {
    const LeftTile& tile = rounded[r / kRowsOfItem][j / kColumnsOfItem];
    const std::uint32_t pair = tile[r % kRowsOfItem][j % kColumnsOfItem / 2];
    value -= widen(static_cast<std::uint16_t>(pair >> j % 2 * 16), kDType);
  });
  return rounded;
}

// Adds the other rows, weighted by the sum of `parts`. Each part takes a product.
template <class Tiles, DType kDType, int kWidth, class... Parts>
XPUFUSE_DEVICE void mix_rows(const WorkGroup& group, CopiedMatrix<kWidth> others,
                             RowSums<Tiles, kWidth>& sums, const Parts&... parts) {
#pragma unroll
  for (int j = 0; j < Tiles::kStepTiles; ++j) {
#pragma unroll
    for (int at = 0; at < kWidth / kTileSide; ++at) {
      const auto right =
          load_right_transposed<kDType>(group, others, j * kTileSide, at * kTileSide);
#pragma unroll
      for (int i = 0; i < Tiles::kOwnTiles; ++i)
        (multiply_add(sums.tiles[i][at], parts[i][j], right), ...);
    }
  }
}

// For each own row, the largest of `peaks` and of measure(value) in the whole sub-group.
template <class Tiles, class Measure>
XPUFUSE_DEVICE void raise_peaks(const WorkGroup& group, Scores<Tiles>& values,
                                std::array<float, Tiles::kOwnOfItem>& peaks,
                                const Measure& measure) {
  values.for_each([&](float value, int r, int /*j*/)
                      XPUFUSE_INLINE_LAMBDA { peaks[r] = maximum(peaks[r], measure(value)); });
#pragma unroll
  for (int r = 0; r < Tiles::kOwnOfItem; ++r) {
    peaks[r] = across_row(group, peaks[r], [](float a, float b) { return maximum(a, b); });
  }
}

}  // namespace xpufuse::gpu::XPUFUSE_TILES
