// The magnitudes of a block that is split, the scale that they choose, and what splitting loses.
#pragma once

#include "gpu/device.h"

namespace xpufuse::cuda {

// The largest magnitude among some values, and the smallest that is not zero, as their bits.
struct Magnitudes {
  int largest = 0;
  std::uint32_t smallest = ~0U;

  // The subtraction makes a zero negative: the lowest as an int, and the highest when unsigned.
  XPUFUSE_DEVICE void add(float first, float second) {
    const int a = __float_as_int(fabsf(first) - 0x1p-149F);
    const int b = __float_as_int(fabsf(second) - 0x1p-149F);
    largest = __vimax3_s32(largest, a, b);
    smallest = __vimin3_u32(smallest, a, b);
  }

  // These two share among groups of kLanes neighbouring threads.
  template <int kLanes>
  XPUFUSE_DEVICE void share_largest() {
#pragma unroll
    for (int mask = kLanes / 2; mask > 0; mask /= 2) {
      largest = max(largest, __shfl_xor_sync(~0U, largest, mask));
    }
  }
  template <int kLanes>
  XPUFUSE_DEVICE void share_smallest() {
#pragma unroll
    for (int mask = kLanes / 2; mask > 0; mask /= 2) {
      smallest = min(smallest, __shfl_xor_sync(~0U, smallest, mask));
    }
  }
};

struct BlockScale {
  static constexpr std::uint32_t kLowest = 15, kHighest = 254;  // What a float's scale can reach.
  std::uint32_t exponent = kLowest;  // Biased. No value has a higher one.

  static XPUFUSE_DEVICE BlockScale of(const Magnitudes& values, std::uint32_t spare_bits = 0) {
    const std::uint32_t exponent = (static_cast<std::uint32_t>(values.largest) >> 23U) + spare_bits;
    return {min(max(exponent, kLowest), kHighest)};
  }

  [[nodiscard]] XPUFUSE_DEVICE bool holds(const Magnitudes& values) const {
    return static_cast<std::uint32_t>(values.largest) >> 23U <= exponent;
  }
  [[nodiscard]] XPUFUSE_DEVICE float scale() const {
    return __uint_as_float((2 * 127 + 14 - exponent) << 23U);
  }
  // Both operands' units times kUnitCorrection undo their scales.
  [[nodiscard]] XPUFUSE_DEVICE float unit() const { return __uint_as_float(exponent << 23U); }
};
inline constexpr float kUnitCorrection = 0x1p-28F;

// A unit, or a sum of units, whose two lowest bits say what splitting did to the smallest values.
// Besides its relative error, a split value is off by up to 2^-39 of its unit. Zeros alone have the
// unit 0. Values that are not finite, or so large that a scaled sum could overflow, have NaN.
struct Range {
  static constexpr std::uint32_t kLosesBits = 1;  // A value keeps under 19 bits.
  static constexpr std::uint32_t kLosesMost = 2;  // A value keeps under 13 bits, or none.
  static constexpr std::uint32_t kLosses = kLosesBits | kLosesMost;
  std::uint32_t bits = 0;

  static XPUFUSE_DEVICE Range of(const Magnitudes& values, BlockScale scale) {
    constexpr std::uint32_t kUnknown = 0x7FFFFFFF;
    // Below it, a value's scaled products could be subnormal.
    constexpr float kSmallest = 0x1p-100F;
    const float unit = scale.unit();
    const auto reaches = [&](float share) {
      return values.smallest < __float_as_uint(fmaxf(share * unit, kSmallest));
    };
    const std::uint32_t losses =
        (reaches(0x1p-20F) ? kLosesBits : 0) | (reaches(0x1p-26F) ? kLosesMost : 0);
    if (unit > 0x1p90F) return {kUnknown};
    return {values.largest == 0 ? 0 : __float_as_uint(unit) | losses};
  }

  [[nodiscard]] XPUFUSE_DEVICE float units() const { return __uint_as_float(bits); }
  [[nodiscard]] XPUFUSE_DEVICE std::uint32_t losses() const { return bits & kLosses; }

  XPUFUSE_DEVICE void add(Range other) {
    bits = (__float_as_uint(units() + other.units()) & ~kLosses) | losses() | other.losses();
  }
};

}  // namespace xpufuse::cuda
