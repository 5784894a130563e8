// With too few tiles to fill a GPU, several work-groups each sum a slice of a tile's products.
#pragma once

#include <algorithm>

#include "common/shapes.h"
#include "xpufuse/epilogue.h"

namespace xpufuse::gpu {

// A sum has `blocks` steps, and the device works on `resident` tiles at once.
constexpr std::int64_t blocks_in_a_slice(std::int64_t tiles, std::int64_t blocks, int resident) {
  // In the time of one block. A slice's partial sums are written, and read by a second kernel.
  const auto cost = [&](std::int64_t length) {
    const std::int64_t slices = ceil_div(blocks, length);
    const std::int64_t rounds = ceil_div(tiles * slices, resident);
    return rounds * (length + 2) + (slices > 1 ? 3 + 3 * rounds : 0);
  };
  std::int64_t best = blocks;
  for (std::int64_t rounds = 1; rounds <= 4; ++rounds) {
    const std::int64_t slices = std::max<std::int64_t>(rounds * resident / tiles, 1);
    if (cost(ceil_div(blocks, slices)) < cost(best)) best = ceil_div(blocks, slices);
  }
  return best;
}

// out = epilogue(the sum of `count` contiguous slices of its shape). `out` is a contiguous matrix
// of any dtype, and may be the residual. The epilogue has no steps. If `is_gated`, the activation's
// value is multiplied by what `out` held.
void add_slices(const Stream& stream, const float* slices, int count, const Epilogue& epilogue,
                const Tensor& out, bool is_gated = false);

}  // namespace xpufuse::gpu
