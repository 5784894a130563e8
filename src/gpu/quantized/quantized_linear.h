// The quantized products that any GPU can run, for where a back end has none of its own.
#pragma once

#include "common/backend.h"
#include "common/quantized.h"
#include "gpu/device/matrix_units.h"
#include "xpufuse/linear.h"

namespace xpufuse::gpu {

// Up to here plain arithmetic takes less time than writing and reading a 16-bit weight.
inline constexpr std::int64_t kMostDecodedRows = 12;

// quantized_products() in plain arithmetic, for a few rows.
void decode_quantized(const Stream& stream, const Tensor& x,
                      std::span<const QuantizedProduct> products, bool gated);

// The same on matrix tiles, and quantized_linear_backward() with grad_x as the product's `out`.
void multiply_on_tiles(const Stream& stream, const Tensor& x,
                       std::span<const QuantizedProduct> products, bool gated);
void multiply_backward_on_tiles(const Stream& stream, const Tensor& grad_z,
                                const QuantizedProduct& product);

inline bool takes_tiles(const Stream& stream, DType dtype, std::int64_t rows, bool backward) {
  return dtype != DType::float32 && (backward || rows > kMostDecodedRows) && has_tiles(stream);
}

inline void multiply_shared_quantized(const Stream& stream, const Tensor& x,
                                      std::span<const QuantizedProduct> products, bool gated) {
  if (takes_tiles(stream, x.dtype, x.shape[0], false)) {
    multiply_on_tiles(stream, x, products, gated);
  } else {
    decode_quantized(stream, x, products, gated);
  }
}

inline Plan plan_shared_quantized(const Stream& stream, const QuantizedProblem& problem) {
  const auto& [dtype, kind, rows, in, out, backward] = problem;
  if (takes_tiles(stream, dtype, rows, backward)) return {"tiles"};
  if (!backward) {
    const bool are_many = rows > kMostDecodedRows;
    return {"decode", are_many ? "a plain product is faster for this many rows" : nullptr};
  }
  constexpr std::int64_t kMostElements = std::int64_t{1} << 26;
  const Plan plain = XPUFUSE_KERNEL(plan_linear)(stream, {dtype, rows, in, out});
  if (plain.kernel == nullptr) return plain;
  return {plain.kernel, in * out > kMostElements ? "the weight is better dequantized in slices"
                                                 : plain.objection};
}

}  // namespace xpufuse::gpu
