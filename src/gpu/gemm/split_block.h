// A block as left tiles: value · scale = high + low, where the scale is a power of two that takes
// a line's largest value to just below 2^15.
#pragma once

#include "gpu/gemm/split_lines.h"

namespace xpufuse::gpu::XPUFUSE_TILES {

inline constexpr DType kPart = DType::float16;

XPUFUSE_DEVICE float largest_in_line(const WorkGroup& group, float value) {
  return across_row(group, value, [](float a, float b) { return maximum(a, b); });
}
XPUFUSE_DEVICE float total_in_line(const WorkGroup& group, float value) {
  return across_row(group, value, [](float a, float b) { return a + b; });
}

XPUFUSE_DEVICE std::uint32_t bits_of(float value) {
  return __builtin_bit_cast(std::uint32_t, value);
}
XPUFUSE_DEVICE float power_of_two(int biased) { return __builtin_bit_cast(float, biased << 23); }

// Of a work-item's part of a line. NaN is passed over, since it spoils its sums by itself.
struct Magnitudes {
  float largest = 0;
  std::uint32_t below_smallest = ~0U;  // The bits before those of the smallest that is not zero.

  static XPUFUSE_DEVICE Magnitudes of(const std::array<float, kOwnDepth>& values) {
    Magnitudes found;
#pragma unroll
    for (const float value : values) {
      found.largest = maximum(found.largest, __builtin_fabsf(value));
      // Doubling drops the sign, and a zero wraps around to the highest number.
      found.below_smallest = smaller(found.below_smallest, 2 * bits_of(value) - 1);
    }
    return found;
  }
};

struct LineScale {
  // Under the lowest, the scaled sums would be subnormal.
  static constexpr int kLowest = 27, kHighest = 254;
  static constexpr int kTarget = 14;
  // A split value is off by up to 2^-39 of the line's power of two, besides its relative error. So
  // one that is smaller by more than this many binades keeps under 21 bits.
  static constexpr int kSafeBinades = 18;
  int exponent = kLowest;  // Biased. No value has a higher one.

  static XPUFUSE_DEVICE LineScale of(float largest) {
    return {smaller(larger(static_cast<int>(bits_of(largest) >> 23U), kLowest), kHighest)};
  }

  [[nodiscard]] XPUFUSE_DEVICE bool loses_bits(const Magnitudes& values) const {
    return values.below_smallest < static_cast<std::uint32_t>(exponent - kSafeBinades) << 24U;
  }
  [[nodiscard]] XPUFUSE_DEVICE float scale() const {
    return power_of_two(2 * 127 + kTarget - exponent);
  }
  [[nodiscard]] XPUFUSE_DEVICE float unit() const { return power_of_two(exponent - kTarget); }
};

struct SplitBlock {
  using Tiles = std::array<std::array<LeftTile, kSteps>, kOwnTiles>;
  Tiles high, low;

  XPUFUSE_DEVICE void set_line(int j, const std::array<float, kOwnDepth>& values, float scale) {
#pragma unroll
    for (int v = 0; v < kOwnDepth; v += 2) {
      const float first = values[v] * scale;
      const float second = values[v + 1] * scale;
      const std::uint32_t rounded = pack_pair<kPart>(first, second);
      word(high, j, v) = rounded;
      word(low, j, v) =
          pack_pair<kPart>(first - from_float16(rounded), second - from_float16(rounded >> 16U));
    }
  }

  static XPUFUSE_DEVICE std::uint32_t& word(Tiles& tiles, int j, int v) {
    return tiles[j / kRowsOfItem][v / kColumnsOfItem][j % kRowsOfItem][v % kColumnsOfItem / 2];
  }
};

}  // namespace xpufuse::gpu::XPUFUSE_TILES
