// How a product is cut into tasks and cache blocks.
#pragma once

#include <algorithm>

#include "core/shapes.h"
#include "cpu/kernels/tile.h"

namespace xpufuse::cpu::XPUFUSE_ISA {

struct MatmulBlocking {
  Index task_rows;      // A task computes task_rows × task_columns of the output,
  Index task_columns;   // over the whole depth, writing nothing that others read.
  Index depth;          // It sums this much of the depth in registers,
  Index block_columns;  // against a packed block of the right operand that stays in L2.

  static MatmulBlocking choose(Index rows, Index columns, Index total_depth, int threads) {
    constexpr Index kMostDepth = 256;
    constexpr Index kBlockFloats = 32 << 10;
    constexpr Index kMostTaskSide = 1024;

    // Each task packs its own operands, which costs least when it is square.
    Index down = ceil_div(rows, kMostTaskSide);
    Index across = ceil_div(columns, kMostTaskSide);
    while (down * across < 8 * Index{threads} && down * across % threads != 0) {
      ++(rows / down > columns / across ? down : across);
    }
    const Index depth = even_block(total_depth, kMostDepth, Prefetcher::kDepthPerStep);
    const Index task_columns = ceil_div(columns, across);
    const Index block_columns = even_block(task_columns, kBlockFloats / depth, kTileColumns);
    return {round_up(ceil_div(rows, down), kTileRows), round_up(task_columns, block_columns), depth,
            block_columns};
  }
};

}  // namespace xpufuse::cpu::XPUFUSE_ISA
