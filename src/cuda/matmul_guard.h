// Finds the sums that splitting may have spoilt: those that are so small that the bits which their
// operands lost could show. No sum is large enough beside a unit of NaN.
#pragma once

#include "cuda/matmul_block.h"

namespace xpufuse::cuda {

// A bit for each of a thread's sums.
using SumSet = std::uint64_t;

// The units of a split row's blocks so far.
struct RowUnits {
  float largest = 0, total = 0;
  Range lossy{};  // The total over the blocks that lost bits, and whether one lost most.

  XPUFUSE_DEVICE void add(Range block) {
    largest = fmaxf(largest, block.unit());
    total += block.unit();
    const std::uint32_t sum = __float_as_uint(lossy.unit() + block.unit()) & ~Range::kLosesMost;
    if (block.loses_bits()) lossy.bits = sum | ((lossy.bits | block.bits) & Range::kLosesMost);
  }

  XPUFUSE_DEVICE void keep_worse(const RowUnits& other) {
    largest = fmaxf(largest, other.largest);
    total = fmaxf(total, other.total);
    lossy.bits = max(lossy.bits, __float_as_uint(fabsf(other.lossy.unit())));
  }

  // A warp keeps each split row's once, in the order of their units. This asks the keeper of a
  // sum's.
  [[nodiscard]] XPUFUSE_DEVICE RowUnits of_sum(int sum) const {
    const int keeper = sum / 8 * 4 + static_cast<int>(threadIdx.x % 4);
    return {__shfl_sync(~0U, largest, keeper),
            __shfl_sync(~0U, total, keeper),
            {__shfl_sync(~0U, lossy.bits, keeper)}};
  }
};

// What splitting did to a raw line.
struct LineLosses {
  float share;  // Of the line's unit. Its sums carry that, so only 0 and NaN are left of it.
  float lossy_quarters;  // Of blocks.
  bool loses_most;

  static XPUFUSE_DEVICE LineLosses of(const RawScales& scales, int line) {
    Magnitudes seen{scales.largest[line]};
    seen.share_largest<4>();
    std::uint32_t quarters = scales.losses[line] & ~RawScales::kLostMost;
    std::uint32_t losses = scales.losses[line];
#pragma unroll
    for (int mask = 1; mask < 4; mask *= 2) {
      quarters += __shfl_xor_sync(~0U, quarters, mask);
      losses |= __shfl_xor_sync(~0U, losses, mask);
    }
    const Range range = Range::of(seen, scales.lines[line]);
    return {range.unit() > 0 ? 0x1p-19F : range.unit(), static_cast<float>(quarters),
            range.loses_most() || (losses & RawScales::kLostMost) != 0};
  }

  // The least that a sum must be, in the line's unit, for each loss to be under 2^-19 of it.
  [[nodiscard]] XPUFUSE_DEVICE float least_safe(const RowUnits& row) const {
    const float by_line = fminf(lossy_quarters * row.largest, 4 * row.total);
    return share * (by_line + 2 * row.lossy.unit());
  }
};

// Every call needs the whole warp, and takes sums that still carry their raw lines' scales.
template <int kColumns>
struct RangeGuard {
  using Sums = std::array<float, kColumns / 2>;

  std::array<RowUnits, 4> rows;

  static XPUFUSE_DEVICE float4 load(const Range* ranges) {
    return load_now(reinterpret_cast<const float*>(ranges) + threadIdx.x % 32 * 4 % kColumns);
  }

  XPUFUSE_DEVICE void add(float4 ranges) {
#pragma unroll
    for (int i = 0; i < 4; ++i) rows[i].add({__float_as_uint(spread(ranges)[i])});
  }

  // The quick tests. Most warps have lost no bits. The others judge each eight of a thread's sums
  // by the worst of their rows.
  [[nodiscard]] XPUFUSE_DEVICE bool may_doubt(const RawScales& scales, const Sums& sums) const {
    const auto is_whole = [&](int line) {
      return scales.losses[line] == 0 && !scales.lines[line].is_huge();
    };
    RowUnits worst;
#pragma unroll
    for (const RowUnits& row : rows) worst.keep_worse(row);
    if (__all_sync(~0U, worst.lossy.bits == 0 && is_whole(0) && is_whole(1))) return false;

    const std::array lines{LineLosses::of(scales, 0), LineLosses::of(scales, 1)};
    bool are_safe = true;
#pragma unroll
    for (int first = 0; first < kColumns / 2; first += 8) {
      const RowUnits row = worst.of_sum(first);
      std::array<float, 2> smallest{INFINITY, INFINITY};
#pragma unroll
      for (int each = first; each < first + 8; ++each) {
        smallest[line_of(each)] = fminf(smallest[line_of(each)], fabsf(sums[each]));
      }
      are_safe &= smallest[0] >= lines[0].least_safe(row);
      are_safe &= smallest[1] >= lines[1].least_safe(row);
    }
    return !__all_sync(~0U, are_safe);
  }

  // A sum can be small because its terms cancel, which would raise false alarms. So its last block
  // is a second witness of their size. Only the first `split_rows` from the thread's own exist.
  [[nodiscard]] XPUFUSE_DEVICE SumSet doubtful(const RawScales& scales, const Sums& sums,
                                               const Sums& last_products,
                                               const std::array<float4, kColumns / 16>& last_units,
                                               int split_rows) const {
    const std::array lines{LineLosses::of(scales, 0), LineLosses::of(scales, 1)};
    SumSet found = 0;
#pragma unroll
    for (int first = 0; first < kColumns / 2; ++first) {
      if (line_of(first) != 0) continue;
      const RowUnits row = rows[quarter_of(first)].of_sum(first);
      const float last_unit = spread(last_units[first / 8])[quarter_of(first)];
#pragma unroll
      for (int line = 0; line < 2; ++line) {
        const int each = first + 2 * line;
        const float witness = fmaxf(fabsf(sums[each]), fabsf(last_products[each] * last_unit));
        // Sparse operands give many true zeros, which a loss of a few bits cannot feign.
        const bool is_true_zero =
            witness == 0 && !lines[line].loses_most && !row.lossy.loses_most();
        const bool is_safe = is_true_zero || witness >= lines[line].least_safe(row);
        if (!is_safe && split_row_of(each) < split_rows) found |= SumSet{1} << each;
      }
    }
    return found;
  }
};

}  // namespace xpufuse::cuda
