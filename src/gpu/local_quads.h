// Four floats, which local memory moves in one access.
#pragma once

#include "gpu/elements.h"

namespace xpufuse::gpu {

using Quad = std::array<float, kVectorWidth>;

// The address is a multiple of four floats.
XPUFUSE_DEVICE Quad load_quad(const float* from) {
  return __builtin_bit_cast(Quad, *reinterpret_cast<const VectorAccess<AnyDType>::Wide*>(from));
}

XPUFUSE_DEVICE void store_quad(float* to, const Quad& quad) {
  using Wide = VectorAccess<AnyDType>::Wide;
  *reinterpret_cast<Wide*>(to) = __builtin_bit_cast(Wide, quad);
}

XPUFUSE_DEVICE float add_products(float sum, const Quad& a, const Quad& b) {
#pragma unroll
  for (int i = 0; i < kVectorWidth; ++i) sum = std::fma(a[i], b[i], sum);
  return sum;
}

XPUFUSE_DEVICE void add_scaled(Quad& sums, float factor, const Quad& quad) {
#pragma unroll
  for (int i = 0; i < kVectorWidth; ++i) sums[i] = std::fma(factor, quad[i], sums[i]);
}

}  // namespace xpufuse::gpu
