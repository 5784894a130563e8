// Makes a warp's doubtful sums again in plain fp32, from the operands in global memory.
#pragma once

#include "cuda/matmul_guard.h"
#include "cuda/matmul_pipeline.h"

namespace xpufuse::cuda {

// `raw_line` and `split_row` are the thread's first. Every call needs the whole warp.
template <bool kSumsLines>
struct PlainSums {
  const Matmul& matmul;
  Task task;
  int raw_line, split_row;

  // About as many as take the time of all the warp's sums together.
  static constexpr int kMostOneByOne = 32;
  static constexpr int kAtOnce = 8;  // Reads of the split operand.

  template <std::size_t kSums>
  XPUFUSE_DEVICE void redo(SumSet doubtful, std::array<float, kSums>& sums) const {
    if (__reduce_add_sync(~0U, __popcll(doubtful)) > kMostOneByOne) {
      all(doubtful, sums);
      // Only one() knows of gaps.
      doubtful &= matmul.split.unsplit.has_gaps ? non_finite(sums) : 0;
    }
    while (const unsigned lanes = __ballot_sync(~0U, doubtful != 0)) {
      const int owner = gpu::exponent_of(static_cast<int>(lanes));
      const int own = __ffsll(static_cast<long long>(doubtful)) - 1;
      const float sum = one(__shfl_sync(~0U, raw_line + line_of(own), owner),
                            __shfl_sync(~0U, split_row + split_row_of(own), owner));
      if (lane() == owner) {
        doubtful &= doubtful - 1;
#pragma unroll
        for (int each = 0; each < kSums; ++each) sums[each] = each == own ? sum : sums[each];
      }
      __syncwarp();
    }
  }

  static XPUFUSE_DEVICE int lane() { return static_cast<int>(threadIdx.x % 32); }

  // Or the compiler would keep every row's address across a loop, and run out of registers.
  static XPUFUSE_DEVICE int opaque(int value) {
    asm volatile("" : "+r"(value));
    return value;
  }

  template <std::size_t kSums>
  static XPUFUSE_DEVICE SumSet non_finite(const std::array<float, kSums>& sums) {
    SumSet found = 0;
#pragma unroll
    for (int each = 0; each < kSums; ++each) found |= SumSet{!std::isfinite(sums[each])} << each;
    return found;
  }

  [[nodiscard]] XPUFUSE_DEVICE float raw(int line, int term) const {
    return kSumsLines ? matmul.raw.at(term, line) : matmul.raw.at(line, term);
  }

  // The threads share out the terms of a single sum.
  [[nodiscard]] XPUFUSE_DEVICE float one(int line, int row) const {
    const Unsplit& unsplit = matmul.split.unsplit;
    const int end = task.end_block * kBlock;
    float sum = 0;
#pragma unroll 1
    for (int first = task.first_block * kBlock; first < end; first += 32 * kAtOnce) {
      const auto term = [&](int i) { return first + 32 * i + lane(); };
      std::array<float, kAtOnce> left;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) left[i] = raw(line, term(i));
      const auto right = unsplit.read<kAtOnce>([&](int i) { return int2{row, term(i)}; });
      float run = 0;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const bool is_gap = unsplit.has_gaps && right[i] == 0 && signbit(right[i]);
        if (term(i) < end && !is_gap) run += left[i] * right[i];
      }
      sum += run;
    }
    return gpu::WorkGroup(nullptr).sub_group_sum(sum);
  }

  // Eight terms at a time. Each four neighbouring threads read one of them for all the split rows,
  // so that a load touches few cache lines in either orientation.
  template <std::size_t kSums>
  XPUFUSE_DEVICE void all(SumSet wanted, std::array<float, kSums>& sums) const {
    const int pair = lane() % 4;
#pragma unroll 1
    for (int block = task.first_block; block < task.end_block; ++block) {
      std::array<float, kSums> run{};
#pragma unroll 1
      for (int first = block * kBlock; first < (block + 1) * kBlock; first += 8) {
        std::array<float, 4> own;
#pragma unroll
        for (int i = 0; i < 4; ++i) own[i] = raw(raw_line + i % 2, first + 2 * pair + i / 2);
        std::array<std::array<float, kAtOnce>, kSums / 2 / kAtOnce> right;
#pragma unroll
        for (int part = 0; part < right.size(); ++part) {
          const int row = opaque(split_row + part * 4 * kAtOnce);
          right[part] = matmul.split.unsplit.template read<kAtOnce>(
              [&](int i) { return int2{row + i / 2 * 8 + i % 2, first + lane() / 4}; });
        }
#pragma unroll 1
        for (int term = 0; term < 8; ++term) {
          const std::array left{__shfl_sync(~0U, term % 2 == 0 ? own[0] : own[2], term / 2, 4),
                                __shfl_sync(~0U, term % 2 == 0 ? own[1] : own[3], term / 2, 4)};
#pragma unroll
          for (int i = 0; i < kSums / 2; ++i) {
            const float value = __shfl_sync(~0U, right[i / kAtOnce][i % kAtOnce], 4 * term + pair);
            run[i / 2 * 4 + i % 2] += left[0] * value;
            run[i / 2 * 4 + i % 2 + 2] += left[1] * value;
          }
        }
      }
#pragma unroll
      for (int each = 0; each < kSums; ++each) {
        if ((wanted >> each & 1U) != 0)
          sums[each] = (block == task.first_block ? 0 : sums[each]) + run[each];
      }
    }
  }
};

}  // namespace xpufuse::cuda
