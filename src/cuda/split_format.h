// An fp32 value as two fp16 parts: value · scale = high + low. Each block of kBlock values along
// the summed dimension has its own scale, a power of two that takes its largest to [2^14, 2^15).
#pragma once

#include "gpu/device.h"

namespace xpufuse::cuda {

inline constexpr int kBlock = 64;

struct BlockScale {
  std::uint32_t exponent;  // The largest value's, biased, within what a float's scale can reach.

  static XPUFUSE_DEVICE BlockScale of(float largest) {
    return {min(max(__float_as_uint(largest) >> 23U, 15U), 254U)};
  }

  [[nodiscard]] XPUFUSE_DEVICE float scale() const {
    return __uint_as_float((2 * 127 + 14 - exponent) << 23U);
  }
  // Both operands' units times kUnitCorrection undo their scales.
  [[nodiscard]] XPUFUSE_DEVICE float unit() const { return __uint_as_float(exponent << 23U); }
};
inline constexpr float kUnitCorrection = 0x1p-28F;

// Two values' parts, packed as tensor cores take them.
struct SplitPair {
  std::uint32_t high, low;
};

// Tensor cores truncate, which shrinks a block's sum by 1e-7 of itself on centred data and by 2e-7
// on positive data. Stretching one operand by their middle halves the error. A value that fp16
// holds exactly is left alone, so that products of small integers stay exact.
inline constexpr float kStretch = 1.45e-7F;

template <bool kStretched>
XPUFUSE_DEVICE SplitPair split_pair(float first, float second, float scale) {
  const __half2 high = __floats2half2_rn(first * scale, second * scale);
  const auto rest = [scale](float value, float rounded) {
    const float difference = value * scale - rounded;
    return kStretched && difference != 0 ? difference + kStretch * rounded : difference;
  };
  const __half2 low =
      __floats2half2_rn(rest(first, __low2float(high)), rest(second, __high2float(high)));
  return {reinterpret_cast<const std::uint32_t&>(high),
          reinterpret_cast<const std::uint32_t&>(low)};
}

// A split matrix in memory, already as wgmma wants it in shared memory, so that one linear copy
// fetches a tile. For each block, every eight rows are 1024 bytes of high parts and then 1024 of
// low ones, in the 128-byte swizzle.
struct SplitMatrix {
  static constexpr int kRowBytes = 2 * kBlock * sizeof(__half);
  static constexpr int kLowOffset = 8 * kRowBytes / 2;

  char* parts = nullptr;
  float* units = nullptr;  // [blocks, padded_rows]
  int rows = 0, padded_rows = 0, blocks = 0;

  [[nodiscard]] XPUFUSE_DEVICE gpu::Index line(int block, int row) const {
    return gpu::Index{block} * padded_rows + row;
  }
  // Of every sixteen rows, the four whose sums one thread holds have their units side by side.
  [[nodiscard]] XPUFUSE_DEVICE float& unit(int block, int row) const {
    return units[line(block, (row & ~14) | (row & 6) << 1 | (row & 8) >> 2)];
  }
  [[nodiscard]] XPUFUSE_DEVICE char* high_part(int block, int row, int index) const {
    return parts + line(block, row & ~7) * kRowBytes + (row & 7) * 128 +
           ((index * 2) ^ ((row & 7) * 16));
  }
};

}  // namespace xpufuse::cuda
