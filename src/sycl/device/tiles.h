// The matrix tiles of gpu/tiles.h, in SYCL. A lane has a row, so a tile has as many as a sub-group
// has lanes. The plain tiles and XMX's differ only in their right tile and in multiplying.
#pragma once

#include <array>
#include <cstdint>
#include <sycl/ext/intel/experimental/grf_size_properties.hpp>

#include "gpu/elements.h"
#include "sycl/device/platform.h"
#include "sycl/device/tile_kernels.h"

namespace xpufuse::gpu::XPUFUSE_TILES {

inline constexpr int kTileSide = 16;
inline constexpr int kTileRows = kSubGroupSize;
inline constexpr int kRowsOfItem = 1;
inline constexpr int kLanesInRow = 1;
inline constexpr int kColumnsOfItem = kTileSide;
// What an Arc A-series gives a work-group.
inline constexpr int kMostLocalBytes = 64 * 1024;

using LocalWord [[gnu::may_alias]] = std::uint32_t;
using LocalChunk [[gnu::may_alias]] = std::uint32_t __attribute__((vector_size(16)));
using SumTile = std::array<std::array<float, kColumnsOfItem>, kRowsOfItem>;
using LeftTile = std::array<std::array<std::uint32_t, kColumnsOfItem / 2>, kRowsOfItem>;

XPUFUSE_DEVICE int tile_row(const WorkGroup& group, int /*r*/) { return group.lane(); }
XPUFUSE_DEVICE int tile_column(const WorkGroup& /*group*/, int c) { return c; }

XPUFUSE_DEVICE bool in_any_lane(const WorkGroup& group, bool holds) {
  return group.sub_group_max(holds ? 1 : 0) > 0;
}

// In blocks of 8 × 16, each of which XMX takes in one read.
template <int kColumns>
struct LocalMatrix {
  std::uint16_t* data;

  static constexpr int size(int rows) { return rows * kColumns; }
  static constexpr int offset(int row, int column) {
    return (row & ~7) * kColumns + (column & ~15) * 8 + (row & 7) * 16 + (column & 15);
  }
};

template <int kColumns>
using CopiedMatrix = LocalMatrix<kColumns>;

XPUFUSE_DEVICE LocalChunk chunk_at(const void* values) {
  return *static_cast<const LocalChunk*>(values);
}

template <int kColumns>
XPUFUSE_DEVICE LeftTile load_left(const WorkGroup& group, LocalMatrix<kColumns> matrix, int row,
                                  int column) {
  const std::uint16_t* own = matrix.data + matrix.offset(row + group.lane(), column);
  const LocalChunk low = chunk_at(own);
  const LocalChunk high = chunk_at(own + 8);
  return {{{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}}};
}

template <DType kDType>
XPUFUSE_DEVICE std::uint32_t pack_pair(float first, float second) {
  return narrow(first, kDType) | static_cast<std::uint32_t>(narrow(second, kDType)) << 16U;
}

// These GPUs hide the wait behind their other threads.
inline constexpr bool kCopiesInBackground = false;

XPUFUSE_DEVICE void copy_chunk(void* local, const void* global, bool is_present = true) {
  *static_cast<LocalChunk*>(local) = is_present ? chunk_at(global) : LocalChunk{};
}
XPUFUSE_DEVICE void commit_copies() {}
template <int kPending>
XPUFUSE_DEVICE void await_copies() {}

template <class Kernel>
struct LaunchedOnTiles {
  static constexpr int kItems = Kernel::kSubGroups * kSubGroupSize;
  Kernel kernel;
  std::int64_t first_group;

  [[nodiscard]] auto get(sycl::ext::oneapi::experimental::properties_tag /*tag*/) const {
    namespace oneapi = sycl::ext::oneapi::experimental;
    return oneapi::properties{
#ifdef XPUFUSE_XMX
        // Half as many threads, each with twice the registers.
        sycl::ext::intel::experimental::grf_size<256>,
#endif
        oneapi::work_group_size<kItems>, oneapi::sub_group_size<kSubGroupSize>};
  }

  void operator()(sycl::nd_item<1> item) const {
    struct alignas(64) Local {
      std::array<float, std::max<int>(Kernel::kLocalBytes / sizeof(float), 1)> floats;
    };
    const auto local = sycl::ext::oneapi::group_local_memory_for_overwrite<Local>(item.get_group());
    kernel(WorkGroup(item, first_group, local->floats.data()));
  }
};

template <class Kernel>
void launch_on_tiles(const Stream& stream, std::int64_t groups, const Kernel& kernel) {
  static_assert(Kernel::kLocalBytes <= kMostLocalBytes);
  launch_in_parts<LaunchedOnTiles<Kernel>>(stream, groups, kernel);
}

template <class Kernel>
int groups_on_a_core(const Stream& /*stream*/) {
  return Kernel::kResidentGroups;
}

}  // namespace xpufuse::gpu::XPUFUSE_TILES

#ifdef XPUFUSE_XMX
#include "sycl/device/xmx_tiles.h"
#else
#include "sycl/device/plain_tiles.h"
#endif
