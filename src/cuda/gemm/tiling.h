// How a product is cut into tiles, and its sum into slices.
#pragma once

#include <algorithm>

#include "common/shapes.h"
#include "gpu/gemm/slices.h"

namespace xpufuse::cuda {

using gpu::blocks_in_a_slice;

inline constexpr int kTileRows = 128;

// The width that wastes least, given that a tile's rows cost about as much as 32 more columns.
constexpr int tile_columns_for(std::int64_t columns) {
  const auto cost = [columns](int width) { return ceil_div(columns, width) * (width + 32); };
  return std::min({128, 96, 64}, [&](int a, int b) { return cost(a) < cost(b); });
}

}  // namespace xpufuse::cuda
