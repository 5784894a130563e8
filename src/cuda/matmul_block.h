// One warpgroup's work on one block of the sum: take the raw operand, split it, and multiply.
#pragma once

#include "cuda/boxes.h"
#include "cuda/wgmma.h"

namespace xpufuse::cuda {

// A thread's place in wgmma's layout. It holds two rows, and two of every eight of their values.
// wgmma's rows r and r + 8 stand for neighbours, so that they load and store as a pair.
struct Place {
  int row, pair;
};

struct RawBlock {
  using Row = std::array<float, kBlock / 4>;
  std::array<Row, 2> rows;
  std::array<BlockScale, 2> scales;

  // With kSumsLines a box's lines run along the sum. Neither case has a bank conflict.
  template <bool kSumsLines>
  XPUFUSE_DEVICE void load(SharedAddress boxes, Place place) {
#pragma unroll
    for (int each = 0; each < 2; ++each) {
      const unsigned line = (kSumsLines ? 2 * place.pair : place.row) + each;
      const unsigned index = kSumsLines ? place.row : 2 * place.pair;
      const unsigned swizzled = (index % kChunk * 4) ^ (line % 8 * 16);
      const SharedAddress first = boxes + (index / kChunk * kBoxBytes + line * 128 + swizzled);
#pragma unroll
      for (int eighth = 0; eighth < kBlock / 8; ++eighth) {
        if constexpr (kSumsLines) {
          const float2 pair = load_shared_pair(first + eighth * 8 * 128);
          rows[0][2 * eighth + each] = pair.x;
          rows[1][2 * eighth + each] = pair.y;
        } else {
          const float2 pair =
              load_shared_pair((first ^ (eighth % 4 * 32)) + eighth / 4 * kBoxBytes);
          rows[each][2 * eighth] = pair.x;
          rows[each][2 * eighth + 1] = pair.y;
        }
      }
    }
    scales = {scale_of(rows[0]), scale_of(rows[1])};
  }

  // Four neighbouring threads hold a row.
  static XPUFUSE_DEVICE BlockScale scale_of(const Row& row) {
    std::array<float, 4> largest;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      largest[i] = fmaxf(fmaxf(fabsf(row[4 * i]), fabsf(row[4 * i + 1])),
                         fmaxf(fabsf(row[4 * i + 2]), fabsf(row[4 * i + 3])));
    }
    float all = fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3]));
    all = fmaxf(all, __shfl_xor_sync(~0U, all, 1));
    return BlockScale::of(fmaxf(all, __shfl_xor_sync(~0U, all, 2)));
  }
};

// The units of the split operand's rows whose sums this thread holds.
template <int kColumns>
XPUFUSE_DEVICE std::array<float4, kColumns / 16> load_units(const float* units, Place place) {
  std::array<float4, kColumns / 16> columns;
#pragma unroll
  for (int group = 0; group < kColumns / 16; ++group) {
    columns[group] = load_now(units + 16 * group + 4 * place.pair);
  }
  return columns;
}

struct SplitBlock {
  static constexpr int kSteps = kBlock / 16;
  std::array<Fragment, kSteps> high, low;
  std::array<float, 2> units;

  XPUFUSE_DEVICE explicit SplitBlock(const RawBlock& raw) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      units[row] = raw.scales[row].unit() * kUnitCorrection;
#pragma unroll
      for (int eighth = 0; eighth < kBlock / 8; ++eighth) {
        const SplitPair parts = split_pair<false>(
            raw.rows[row][2 * eighth], raw.rows[row][2 * eighth + 1], raw.scales[row].scale());
        high[eighth / 2][eighth % 2 * 2 + row] = parts.high;
        low[eighth / 2][eighth % 2 * 2 + row] = parts.low;
      }
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      pin(high[step]);
      pin(low[step]);
    }
  }

  // Tensor cores round toward zero at every step, so the small terms go first.
  template <std::size_t kSums>
  XPUFUSE_DEVICE void start_products(std::array<float, kSums>& products, SharedAddress tile) const {
    const std::uint64_t first = describe_tile(tile, 8 * SplitMatrix::kRowBytes);
    const auto part = [first](int step, int offset) { return first + (step * 32 + offset) / 16; };
    begin_products();
    multiply<false>(products, low[0], part(0, 0));
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step > 0) multiply<true>(products, low[step], part(step, 0));
      multiply<true>(products, high[step], part(step, SplitMatrix::kLowOffset));
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) multiply<true>(products, high[step], part(step, 0));
    commit_products();
  }

  // Undoes both scales, and goes on summing in ordinary fp32, which rounds to nearest.
  template <std::size_t kSums>
  XPUFUSE_DEVICE void add_products(const std::array<float, kSums>& products,
                                   const std::array<float4, kSums / 8>& columns,
                                   std::array<float, kSums>& sums) const {
#pragma unroll
    for (int each = 0; each < kSums; ++each) {
      const auto [a, b, c, d] = columns[each / 8];
      const std::array column_units{a, b, c, d};
      sums[each] +=
          products[each] * units[each / 2 % 2] * column_units[each / 4 % 2 * 2 + each % 2];
    }
  }
};

}  // namespace xpufuse::cuda
