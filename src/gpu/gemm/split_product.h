// An fp32 product from three fp16 ones on matrix tiles.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "gpu/device/matrix_units.h"
#include "xpufuse/epilogue.h"

namespace xpufuse {

// out = epilogue(left · right). The operands may have any strides, and the left one is copied as it
// is split. `out` is contiguous, and may be the residual.
void split_product(const Stream& stream, const Tensor& left, const Tensor& right,
                   const Epilogue& epilogue, const Tensor& out);

namespace gpu {

inline constexpr const char* kSplitTiles = "split_tiles";
// Below this, its launches take longer than a plain product.
inline constexpr std::int64_t kFewestSplitMultiplications = 50'000'000;

// Why no split product can run a problem with sides of these lengths, or null.
inline const char* why_not_split(DType dtype, std::initializer_list<std::int64_t> sides) {
  // A product's indices, padded to whole tiles, must fit in 31 bits.
  constexpr std::int64_t kLongestSide = (std::int64_t{1} << 31) - 256;
  if (dtype != DType::float32) return "the vendor's 16-bit product already runs on matrix units";
  if (std::min(sides) == 0) return "the product is empty";
  if (std::max(sides) > kLongestSide) return "a side of the product is longer than 2^31 - 256";
  return nullptr;
}

}  // namespace gpu
}  // namespace xpufuse
