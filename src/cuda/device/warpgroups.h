// What the matrix kernels share: a block of three warpgroups on each multiprocessor.
#pragma once

#include <algorithm>

#include "cuda/device/hopper.h"

namespace xpufuse::cuda {

inline constexpr int kWarpgroup = 128;
inline constexpr int kMatmulThreads = 3 * kWarpgroup;

XPUFUSE_DEVICE SharedAddress aligned_shared_memory() {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): its size is set at launch.
  extern __shared__ char shared[];
  const auto start = static_cast<SharedAddress>(__cvta_generic_to_shared(shared));
  // Through a shuffle, or the compiler would work it out again in every turn of a loop.
  return __shfl_sync(~0U, (start + kSwizzlePeriod - 1) / kSwizzlePeriod * kSwizzlePeriod, 0);
}

// Waits at a numbered barrier for a warpgroup's threads, and says whether any of them voted for.
XPUFUSE_DEVICE bool any_in_warpgroup(int barrier, bool vote) {
  int any = 0;  // NOLINT(misc-const-correctness): the statement writes it.
  asm volatile(
      "{ .reg .pred vote, any; setp.ne.b32 vote, %3, 0; bar.red.or.pred any, %1, %2, vote;"
      "selp.b32 %0, 1, 0, any; }"
      : "=r"(any)
      : "r"(barrier), "n"(kWarpgroup), "r"(static_cast<int>(vote))
      : "memory");
  return in_any_lane(any != 0);  // This tells the compiler that a warp's threads agree.
}

// The kernel finds `kBytes` at aligned_shared_memory(), and loops over the job's tasks.
template <auto kKernel, int kBytes, class Job>
void launch_persistent(const Stream& stream, const Job& job) {
  constexpr int kPadded = kBytes + kSwizzlePeriod;
  static_assert(kPadded <= 227 * 1024);
  launch_with_shared<kKernel, kPadded>(
      stream, std::min<gpu::Index>(job.tasks, device_of(stream).multiprocessors), kMatmulThreads,
      &job);
}

}  // namespace xpufuse::cuda
