// What the quantized kernel on matrix tiles is given.
#pragma once

#include "common/quantized.h"

namespace xpufuse::gpu {

// A matrix of 16-bit values whose rows start at multiples of 16 bytes, and end in zeros.
struct AlignedRows {
  const std::uint16_t* data = nullptr;
  int pitch = 0;
};

struct TiledProduct {
  QuantizedProduct product;
  AlignedRows x, hidden, up;
  bool backward;  // Whether the sums run over the weight's rows.
  bool is_gated;  // Whether the result multiplies what `out` holds.
};

}  // namespace xpufuse::gpu

namespace xpufuse {

void quantized_product_on_tiles(const Stream& stream, const gpu::TiledProduct& job);

}  // namespace xpufuse
