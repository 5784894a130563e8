// What this folder's kernels are written against. Each GPU back end compiles the folder with its
// own platform header, which defines the following in xpufuse::gpu.
//
//   XPUFUSE_DEVICE    marks a function that kernels call
//   kGroupSize        work-items in a work-group
//   kSubGroupSize     lanes in a sub-group: 16 or 32
//   kLoadsInFlight    how many 8-byte loads of a tensor a work-item issues ahead; 1 for none
//   kMostKernelBytes  the largest kernel object
//   WorkGroup         id(), item(), barrier(), local(), lane(), lanes(), sub_group(),
//                     sub_group_sum(), sub_group_max(), shuffle(value, lane) and
//                     shuffle_xor(value, mask), which every lane of the sub-group must reach
//   from_float16(), to_float16(), to_bfloat16()
//   maximum()         of two floats, passing over NaN
//   exponent_of()     a power of two
//   fetch_into_cache(first, end)    a hint from one work-item, for bytes that others will read
//   launch(stream, groups, kernel)  queues kernel(WorkGroup), with Kernel::kLocalFloats at local().
//                                   A Kernel::kResidentGroups of 1 or 2 asks for more registers.
//   resident_groups<Kernel>(stream) about how many work-groups the device runs at once
#pragma once

#include <cmath>
#include <cstdint>

#include XPUFUSE_GPU_PLATFORM

namespace xpufuse::gpu {

using Index = std::int64_t;

// std::min takes references, which device code cannot form to a constant of the host's.
template <class T>
XPUFUSE_DEVICE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
XPUFUSE_DEVICE T larger(T a, T b) {
  return a < b ? b : a;
}

// Kahan's summation, for sums whose length has no bound.
class LongSum {
 public:
  XPUFUSE_DEVICE void add(float value) {
    const float term = value - excess_;
    const float total = total_ + term;
    // Past an infinity the excess would be NaN, and make the total so.
    excess_ = std::isfinite(total) ? (total - total_) - term : 0;
    total_ = total;
  }
  [[nodiscard]] XPUFUSE_DEVICE float total() const { return total_; }

 private:
  float total_ = 0;
  float excess_ = 0;
};

}  // namespace xpufuse::gpu
