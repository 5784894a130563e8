// Matrix tiles: a sub-group multiplies kTileRows × 16 values of 16 bits by 16 × 16, into fp32 sums.
// A source named *_on_tiles.cpp is compiled once for each implementation, in the namespace
// xpufuse::gpu::XPUFUSE_TILES. There the back end's header defines the following.
//
//   kTileRows            8 or 16
//   kRowsOfItem          of those, how many a work-item has a part of
//   kLanesInRow          the neighbouring lanes that share those rows
//   kColumnsOfItem       a work-item's part of the kTileSide columns
//   SumTile, LeftTile    its floats [row][column], and its words [row][pair of columns]
//   kMostLocalBytes      of a work-group
//   tile_row(group, r)   which row the work-item's row r is
//   tile_column(group, c)     the same for its columns. An even c and the next are neighbours.
//   LocalMatrix<kColumns>     16-bit values at `data`, of which size(rows) make whole tiles.
//                             offset(row, column) finds one. Eight from a multiple of 8 lie
//                             together.
//   CopiedMatrix<kColumns>    the same for multiples of 64 columns. copy_chunk() fills it faster.
//                             Its offsets cannot be added to each other.
//   load_left(group, matrix, row, column)          left[i][k] is at (row + i, column + k)
//   load_right<kDType>(group, matrix, row, column) right[k][j] is at (row + j, column + k)
//   load_right_transposed<kDType>(...)             right[k][j] is at (row + k, column + j)
//   multiply_add(sums, left, right)   sums[i][j] += left[i][k] · right[k][j]
//   in_any_lane(group, holds)         asks the whole sub-group
//   pack_pair<kDType>(first, second)  rounds two floats into a word
//   copy_chunk(local, global, is_present)   starts to copy 16 aligned bytes, or else zeros
//   kCopiesInBackground               whether the work-item goes on meanwhile
//   commit_copies(), await_copies<kPending>()   end a batch of those, and wait for all but the last
//                                               few. Other work-items see them after a barrier.
//   launch_on_tiles(stream, groups, kernel)  queues Kernel::kSubGroups sub-groups for each group,
//       with Kernel::kLocalBytes at local(), and registers for Kernel::kResidentGroups on NVIDIA
//   groups_on_a_core<Kernel>(stream)  about how many of those groups a core really holds
//
// The whole sub-group must reach each load and multiplication. A right tile may be read as late as
// it is multiplied, so no barrier may come between the two.
#pragma once

#include "gpu/device.h"
#include "gpu/elements.h"

#include XPUFUSE_GPU_TILES

namespace xpufuse::gpu::XPUFUSE_TILES {

inline constexpr int kChunkValues = 8;

// Sums are the left tile of a next product as they lie.
template <DType kDType>
XPUFUSE_DEVICE LeftTile as_left(const SumTile& sums) {
  LeftTile left;
#pragma unroll
  for (int r = 0; r < kRowsOfItem; ++r) {
#pragma unroll
    for (int c = 0; c < kColumnsOfItem; c += 2) {
      left[r][c / 2] = pack_pair<kDType>(sums[r][c], sums[r][c + 1]);
    }
  }
  return left;
}

// To floats whose rows are kPitch apart.
template <int kPitch>
XPUFUSE_DEVICE void store_sums(const WorkGroup& group, float* corner, const SumTile& sums) {
#pragma unroll
  for (int r = 0; r < kRowsOfItem; ++r) {
#pragma unroll
    for (int c = 0; c < kColumnsOfItem; ++c) {
      corner[tile_row(group, r) * kPitch + tile_column(group, c)] = sums[r][c];
    }
  }
}

// Combines the values of the lanes that share a row. All of them get the same bits.
template <class T, class Combine>
XPUFUSE_DEVICE T across_row(const WorkGroup& group, T value, Combine combine) {
#pragma unroll
  for (int mask = 1; mask < kLanesInRow; mask *= 2) {
    value = combine(value, group.shuffle_xor(value, mask));
  }
  return value;
}

}  // namespace xpufuse::gpu::XPUFUSE_TILES
