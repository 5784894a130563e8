// Brings a quantized product's operands into the form that the kernel on tiles reads.
#include "gpu/quantized/tiled_product.h"

#include "common/workspace.h"
#include "gpu/elements.h"
#include "gpu/quantized/quantized_linear.h"

namespace xpufuse::gpu {
namespace {

struct PadRows {
  static constexpr int kLocalFloats = 0;

  const std::uint16_t* from;
  std::uint16_t* to;
  Index columns, pitch, groups_in_row;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const Index row = group.id() / groups_in_row;
    const Index first = group.id() % groups_in_row * kGroupSize * kVectorWidth + group.item();
    std::array<std::uint16_t, kVectorWidth> values;
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) {
      const Index column = first + Index{i} * kGroupSize;
      values[i] = column < columns ? from[row * columns + column] : 0;
    }
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) {
      const Index column = first + Index{i} * kGroupSize;
      if (column < pitch) to[row * pitch + column] = values[i];
    }
  }
};

// The matrix itself if it is aligned, or else a copy.
class Aligned {
 public:
  Aligned(const Stream& stream, const Tensor& matrix) {
    if (!matrix || matrix.numel() == 0) return;
    const Index columns = matrix.shape[1];
    const Index pitch = round_up(columns, 8);
    rows_ = {static_cast<const std::uint16_t*>(matrix.data), static_cast<int>(pitch)};
    if (pitch == columns && reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0) return;
    copy_ = {stream, matrix.shape[0] * pitch};
    const Index across = ceil_div(pitch, Index{kGroupSize} * kVectorWidth);
    launch(stream, matrix.shape[0] * across,
           PadRows{rows_.data, copy_.data(), columns, pitch, across});
    rows_.data = copy_.data();
  }

  [[nodiscard]] AlignedRows rows() const { return rows_; }

 private:
  AlignedRows rows_;
  Workspace<std::uint16_t> copy_;
};

void multiply(const Stream& stream, AlignedRows x, const QuantizedProduct& product, bool backward,
              bool is_gated) {
  const Aligned hidden(stream, product.adapter.hidden);
  const Aligned up(stream, product.adapter.up);
  XPUFUSE_KERNEL(quantized_product_on_tiles)(
      stream, {product, x, hidden.rows(), up.rows(), backward, is_gated});
}

}  // namespace

void multiply_on_tiles(const Stream& stream, const Tensor& x,
                       std::span<const QuantizedProduct> products, bool gated) {
  const Aligned aligned(stream, x);
  for (const QuantizedProduct& product : products) {
    multiply(stream, aligned.rows(), product, false, gated && &product != products.data());
  }
}

void multiply_backward_on_tiles(const Stream& stream, const Tensor& grad_z,
                                const QuantizedProduct& product) {
  const Aligned aligned(stream, grad_z);
  multiply(stream, aligned.rows(), product, true, false);
}

}  // namespace xpufuse::gpu
