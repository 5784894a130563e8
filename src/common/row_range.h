#pragma once

#include "xpufuse/tensor.h"

namespace xpufuse {

// A range of the first dimension. An absent tensor stays absent.
inline Tensor rows_of(Tensor tensor, std::int64_t first, std::int64_t rows) {
  if (!tensor) return tensor;
  tensor.data =
      static_cast<std::byte*>(tensor.data) + first * tensor.strides[0] * size_of(tensor.dtype);
  tensor.shape[0] = rows;
  return tensor;
}

}  // namespace xpufuse
