// Finds the sums that splitting may have spoilt: those whose operands lost bits, and whose products
// are all far smaller than the two units suggest. No sum is large beside a unit of NaN.
#pragma once

#include "cuda/matmul_block.h"

namespace xpufuse::cuda {

// A bit for each of a thread's sums.
using SumSet = std::uint64_t;

// A warp's record of the scales that went into its sums. Every call needs the whole warp, and takes
// sums that still carry their raw lines' scales.
template <int kColumns>
class RangeGuard {
 public:
  using Sums = std::array<float, kColumns / 2>;

  static XPUFUSE_DEVICE float4 load(const Range* ranges) {
    return load_now(reinterpret_cast<const float*>(ranges) + threadIdx.x % 32 * 4 % kColumns);
  }

  XPUFUSE_DEVICE void add(float4 ranges) {
#pragma unroll
    for (int i = 0; i < 4; ++i) split_[i].add({__float_as_uint(spread(ranges)[i])});
  }

  // The quick tests, after the last block. Most warps have lost no bits. The others judge each
  // eight of a thread's sums by the worst of their rows.
  [[nodiscard]] XPUFUSE_DEVICE bool may_doubt(RawScales scales, const Sums& sums) {
    std::uint32_t largest = 0;
    std::uint32_t losses = 0;
#pragma unroll
    for (const Range range : split_) {
      largest = max(largest, __float_as_uint(fabsf(range.units())));
      losses |= range.losses();
    }
    judge_lines(scales);
    if (__all_sync(~0U, (losses | line_losses_[0] | line_losses_[1]) == 0)) return false;

#pragma unroll
    for (Magnitudes& seen : scales.seen) {
      seen.share_largest<4>();
      seen.share_smallest<4>();
    }
    judge_lines(scales);
    bool is_any_small = std::isnan(shares_[0] + shares_[1]);
#pragma unroll
    for (int first = 0; first < kColumns / 2; first += 8) {
      const Range rows = kept_for(first, {(largest & ~Range::kLosses) | losses});
      float smallest = INFINITY;
#pragma unroll
      for (int each = first; each < first + 8; ++each)
        smallest = fminf(smallest, fabsf(sums[each]));
      const bool is_large = smallest >= kSafeShare * rows.units();
      is_any_small |= !is_large && (rows.losses() | line_losses_[0] | line_losses_[1]) != 0;
    }
    return __any_sync(~0U, is_any_small);
  }

  // A sum can be small because its terms cancel, which would raise false alarms. So its last block
  // is a second witness of their size. Only the first `split_rows` from the thread's own exist.
  [[nodiscard]] XPUFUSE_DEVICE SumSet doubtful(const Sums& sums, const Sums& last_products,
                                               const std::array<float4, kColumns / 16>& last_units,
                                               int split_rows) const {
    SumSet found = 0;
#pragma unroll
    for (int each = 0; each < kColumns / 2; ++each) {
      const Range row = kept_for(each, split_[quarter_of(each)]);
      const float last = last_products[each] * spread(last_units[each / 8])[quarter_of(each)];
      const float witness = fmaxf(fabsf(sums[each]), fabsf(last));
      const bool is_large = witness >= shares_[line_of(each)] * row.units();
      // Sparse operands give many true zeros, which a loss of a few bits cannot feign.
      const std::uint32_t harmful = witness == 0 ? Range::kLosesMost : Range::kLosesBits;
      const bool has_lost = ((line_losses_[line_of(each)] | row.losses()) & harmful) != 0;
      if (has_lost && !is_large && split_row_of(each) < split_rows) found |= SumSet{1} << each;
    }
    return found;
  }

 private:
  // A sum is safe from this share of its blocks' units on.
  static constexpr float kSafeShare = 0x1p-17F;

  XPUFUSE_DEVICE void judge_lines(const RawScales& scales) {
#pragma unroll
    for (int line = 0; line < 2; ++line) {
      const Range range = Range::of(scales.seen[line], scales.lines[line]);
      line_losses_[line] = range.losses();
      // The sums carry the unit, so only 0 and NaN are left of it.
      shares_[line] = range.units() > 0 ? kSafeShare : range.units();
    }
  }

  // What the thread that keeps this sum's split row passes as `own`.
  static XPUFUSE_DEVICE Range kept_for(int sum, Range own) {
    return {__shfl_sync(~0U, own.bits, sum / 8 * 4 + static_cast<int>(threadIdx.x % 4))};
  }

  // Over the blocks so far. The warp keeps each split row's once, in the order of their units.
  std::array<Range, 4> split_;
  std::array<std::uint32_t, 2> line_losses_{};
  std::array<float, 2> shares_{};
};

}  // namespace xpufuse::cuda
