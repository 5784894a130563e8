// Where no kernel reads the codes, the weight is dequantized for a plain product.
#include "common/workspace.h"
#include "gpu/device/backend.h"
#include "gpu/quantized/quad.h"
#include "gpu/quantized/quantized_linear.h"
#include "xpufuse/linear.h"
#include "xpufuse/quantized_linear.h"

namespace xpufuse::gpu {
namespace {

// A work-item writes four columns of four rows, and its neighbours the columns beside them.
constexpr int kItemsAcross = kGroupSize / kQuadsInPanel;
constexpr int kGroupColumns = kItemsAcross * kVectorWidth;

template <Quantization Kind>
struct Dequantize {
  using Reader = QuadReader<Kind>;
  static constexpr int kLocalFloats = Reader::kLocalFloats;

  Reader matrix;
  Elements out;
  int first_panel, first_column, rows, columns;
  unsigned groups_across;
  bool whole_vectors;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    matrix.prepare(group);
    const auto id = static_cast<unsigned>(group.id());
    const auto panel = static_cast<int>(id / groups_across);
    const int quad = group.item() / kItemsAcross;
    const int column = static_cast<int>(id % groups_across) * kGroupColumns +
                       group.item() % kItemsAcross * kVectorWidth;
    if (column >= columns) return;

    const int source = first_column + column;
    const auto words = matrix.words(first_panel + panel, quad, source / Reader::kColumnsInWord);
    const auto scaling = matrix.group_of(matrix.tables(first_panel + panel, quad, source));
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) {
      const std::uint32_t word = words[i] >> source % Reader::kColumnsInWord;
      Quad values;
#pragma unroll
      for (int byte = 0; byte < 4; ++byte) {
        values[byte] = matrix.level(group.local(), scaling, i, word, byte) * scaling.scales[i];
      }
      const int row = panel * kPanelRows + quad * kVectorWidth + i;
      if (row < rows) store(Index{row} * columns + column, columns - column, values);
    }
  }

  XPUFUSE_DEVICE void store(Index at, int count, const Quad& values) const {
    if (whole_vectors) {
      QuadAccess::store(out, at, values);
      return;
    }
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) {
      if (i < count) out.set(at + i, values[i]);
    }
  }
};

void dequantize(const Stream& stream, const QuantizedMatrix& matrix, Index first_row,
                Index first_column, const Tensor& out) {
  const Elements to = Elements::of(out);
  const Index across = ceil_div(out.shape[1], kGroupColumns);
  visit_kind(matrix.kind, [&](auto kind) {
    constexpr Quantization kKind = decltype(kind)::value;
    launch(
        stream, ceil_div(out.shape[0], kPanelRows) * across,
        Dequantize<kKind>{QuadReader<kKind>(matrix), to, static_cast<int>(first_row / kPanelRows),
                          static_cast<int>(first_column), static_cast<int>(out.shape[0]),
                          static_cast<int>(out.shape[1]), static_cast<unsigned>(across),
                          to.is_vector_aligned() && out.shape[1] % kVectorWidth == 0});
  });
}
XPUFUSE_REGISTER(dequantize);

void quantized_linear_backward(const Stream& stream, const Tensor& grad_z,
                               const QuantizedMatrix& weight, const Adapter& adapter,
                               const Tensor& grad_x) {
  if (takes_tiles(stream, grad_z.dtype, grad_z.shape[0], true)) {
    multiply_backward_on_tiles(stream, grad_z, {weight, adapter, {}, grad_x});
    return;
  }
  const auto values = TemporaryTensor::like(
      stream, Tensor::contiguous(nullptr, grad_z.dtype, {weight.rows, weight.columns}), false);
  XPUFUSE_KERNEL(dequantize)(stream, weight, 0, 0, values.view);
  TemporaryTensor term;
  if (adapter.up && adapter.up.shape[1] > 0) {
    term = TemporaryTensor::like(stream, grad_x, false);
    XPUFUSE_KERNEL(linear_forward)(stream, adapter.hidden, adapter.up, {}, term.view);
  }
  XPUFUSE_KERNEL(linear_forward)(stream, grad_z, values.view.transposed(), {.residual = term.view},
                                 grad_x);
}
XPUFUSE_REGISTER(quantized_linear_backward);

}  // namespace
}  // namespace xpufuse::gpu
