// The matrix tiles of gpu/tiles.h, as mma.sync has them from sm_80 on.
#pragma once

#include <array>
#include <cstdint>

#include "cuda/device/platform.h"
#include "gpu/device/backend.h"
#include "xpufuse/tensor.h"

namespace xpufuse::gpu::mma {

inline constexpr int kTileSide = 16;
inline constexpr int kTileRows = 16;
inline constexpr int kRowsOfItem = 2;
inline constexpr int kLanesInRow = 4;
inline constexpr int kColumnsOfItem = kTileSide / kLanesInRow;
// What sm_86, sm_89 and sm_120 give a block.
inline constexpr int kMostLocalBytes = 99 * 1024;

using LocalWord = std::uint32_t;
using SumTile = std::array<std::array<float, kColumnsOfItem>, kRowsOfItem>;
using LeftTile = std::array<std::array<std::uint32_t, kColumnsOfItem / 2>, kRowsOfItem>;

// Two words for the first eight columns, and two for the others.
template <DType kDType>
struct RightTile {
  std::array<std::uint32_t, 4> words;
};

XPUFUSE_DEVICE int tile_row(const WorkGroup& group, int r) { return group.lane() / 4 + 8 * r; }
XPUFUSE_DEVICE int tile_column(const WorkGroup& group, int c) {
  return group.lane() % 4 * 2 + c % 2 + c / 2 * 8;
}

XPUFUSE_DEVICE bool in_any_lane(const WorkGroup& /*group*/, bool holds) {
  return __any_sync(~0U, static_cast<int>(holds)) != 0;
}

template <int kColumns>
struct LocalMatrix {
  // The padding puts eight rows into different banks.
  static constexpr int kPitch = kColumns + 8;
  std::uint16_t* data;

  static constexpr int size(int rows) { return rows * kPitch; }
  static constexpr int offset(int row, int column) { return row * kPitch + column; }
  // A place inside the tile at `row` and `column`.
  [[nodiscard]] constexpr std::uint16_t* in_tile(int row, int column, int down, int across) const {
    return data + offset(down, across) + offset(row, column);
  }
};

// A copy to a padded row asks the L2 cache for half as much again. So here a row's chunks are
// permuted instead, which costs a few registers.
template <int kColumns>
struct CopiedMatrix {
  static_assert(kColumns % 64 == 0);
  std::uint16_t* data;

  static constexpr int size(int rows) { return rows * kColumns; }
  static constexpr int offset(int row, int column) {
    return row * kColumns + (column ^ (row & 7) * 8);
  }
  [[nodiscard]] constexpr std::uint16_t* in_tile(int row, int column, int down, int across) const {
    return data + (offset(down, across) ^ (column & 63)) + size(row) + (column & ~63);
  }
};

// NOLINTBEGIN(misc-const-correctness): the assembly writes them.

// Four 8 × 8 blocks. Each eight lanes give the addresses of one block's rows.
template <bool kTransposes>
XPUFUSE_DEVICE std::array<std::uint32_t, 4> load_blocks(const std::uint16_t* row) {
  const auto address = static_cast<std::uint32_t>(__cvta_generic_to_shared(row));
  std::array<std::uint32_t, 4> words;
  if constexpr (kTransposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }
  return words;
}

template <class Matrix>
XPUFUSE_DEVICE LeftTile load_left(const WorkGroup& group, Matrix matrix, int row, int column) {
  const auto* own = matrix.in_tile(row, column, group.lane() % 16, group.lane() / 16 * 8);
  const auto words = load_blocks<false>(own);
  return {{{words[0], words[2]}, {words[1], words[3]}}};
}

template <DType kDType, class Matrix>
XPUFUSE_DEVICE RightTile<kDType> load_right(const WorkGroup& group, Matrix matrix, int row,
                                            int column) {
  const int down = group.lane() % 8 + group.lane() / 16 * 8;
  return {load_blocks<false>(matrix.in_tile(row, column, down, group.lane() & 8))};
}

template <DType kDType, class Matrix>
XPUFUSE_DEVICE RightTile<kDType> load_right_transposed(const WorkGroup& group, Matrix matrix,
                                                       int row, int column) {
  const auto* own = matrix.in_tile(row, column, group.lane() % 16, group.lane() / 16 * 8);
  return {load_blocks<true>(own)};
}

#define XPUFUSE_MMA(type)                                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                     \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
      : "+f"(sums[0][c]), "+f"(sums[0][c + 1]), "+f"(sums[1][c]), "+f"(sums[1][c + 1])           \
      : "r"(left[0][0]), "r"(left[1][0]), "r"(left[0][1]), "r"(left[1][1]), "r"(right.words[c]), \
        "r"(right.words[c + 1]))

template <DType kDType>
XPUFUSE_DEVICE void multiply_add(SumTile& sums, const LeftTile& left,
                                 const RightTile<kDType>& right) {
#pragma unroll
  for (int c = 0; c < kColumnsOfItem; c += 2) {
    if constexpr (kDType == DType::float16) {
      XPUFUSE_MMA("f16");
    } else {
      XPUFUSE_MMA("bf16");
    }
  }
}
#undef XPUFUSE_MMA

// NOLINTEND(misc-const-correctness)

template <DType kDType>
XPUFUSE_DEVICE std::uint32_t pack_pair(float first, float second) {
  if constexpr (kDType == DType::float16) {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const std::uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const std::uint32_t&>(pair);
  }
}

inline constexpr bool kCopiesInBackground = true;

// NOLINTNEXTLINE(misc-const-correctness): the assembly writes there.
XPUFUSE_DEVICE void copy_chunk(void* local, const void* global, bool is_present = true) {
  const auto address = static_cast<std::uint32_t>(__cvta_generic_to_shared(local));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(global),
               "r"(is_present ? 16 : 0)
               : "memory");
}

XPUFUSE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
XPUFUSE_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kSubGroups* kSubGroupSize, Kernel::kResidentGroups)
    run_on_tiles(const __grid_constant__ Kernel kernel) {
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): its size comes with the launch.
  extern __shared__ float4 local[];
  await_earlier_kernels();
  kernel(WorkGroup(&local[0].x));
}

template <class Kernel>
void launch_on_tiles(const Stream& stream, std::int64_t groups, const Kernel& kernel) {
  static_assert(Kernel::kLocalBytes <= kMostLocalBytes);
  cuda::launch_with_shared<&run_on_tiles<Kernel>, Kernel::kLocalBytes>(
      stream, groups, Kernel::kSubGroups * kSubGroupSize, &kernel);
}

template <class Kernel>
int groups_on_a_core(const Stream& stream) {
  return cuda::allow_shared<&run_on_tiles<Kernel>, Kernel::kLocalBytes>(
      stream, Kernel::kSubGroups * kSubGroupSize);
}

}  // namespace xpufuse::gpu::mma
