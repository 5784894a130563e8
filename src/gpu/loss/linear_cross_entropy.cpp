// The back end's own products around the loss's passes, a chunk of rows at a time.
#include <algorithm>

#include "common/projections.h"
#include "common/row_range.h"
#include "common/shapes.h"
#include "common/workspace.h"
#include "gpu/device/backend.h"
#include "gpu/device/column_sums.h"
#include "gpu/loss/cross_entropy.h"
#include "xpufuse/cross_entropy.h"
#include "xpufuse/linear.h"

namespace xpufuse::gpu {
namespace {

void linear_cross_entropy(const Stream& stream, const Head& head, const Labels& labels,
                          const Tensor& loss, const HeadGradients& grads) {
  const auto& [x, weight, bias, chunk_rows] = head;
  const Index rows = x.shape[0];
  const Index classes = weight.shape[0];
  // Without rows there is still a turn, which zeroes the gradients.
  const Index chunks = std::max<Index>(ceil_div(rows, chunk_rows), 1);
  const bool differentiates = grads.x || grads.weight || grads.bias;
  const bool reduces = labels.reduction != Reduction::none;

  const Workspace<std::byte> memory(stream, chunk_rows * classes * size_of(x.dtype));
  const Workspace<float> stats(stream, chunk_rows * kLossStats);
  const Workspace<float> losses(stream, rows);
  const Workspace<float> share(stream, 1);
  const Workspace<float> bias_sums(stream, grads.bias ? chunks * classes : 0);
  const Elements row_losses = loss && !reduces ? Elements::of(loss) : Elements{losses.data()};
  const float gain = x.dtype == DType::float16 && !grads.grad_loss ? kFloat16Gain : 0;
  write_share(stream, labels, gain, share.data(), static_cast<float*>(grads.factor.data));

  for (Index chunk = 0; chunk < chunks; ++chunk) {
    const Index first = chunk * chunk_rows;
    const Index size = std::min(chunk_rows, rows - first);
    const Tensor inputs = rows_of(x, first, size);
    const Tensor logits = Tensor::contiguous(memory.data(), x.dtype, {size, classes});
    XPUFUSE_KERNEL(linear_forward)(stream, inputs, weight, {.bias = bias}, logits);

    const auto its_rows = LossRows::of(logits, labels, first);
    auto* const start =
        static_cast<std::byte*>(row_losses.data) + first * size_of(row_losses.dtype);
    write_row_losses(stream, its_rows, stats.data(), {start, row_losses.dtype});
    if (!differentiates) continue;

    write_logit_gradients(stream, its_rows, stats.data(),
                          Upstream::of(grads.grad_loss, share.data(), first), its_rows.logits);
    ProjectionGrad grad{weight, logits, grads.weight};
    if (grads.bias) {
      grad.grad_bias = Tensor::contiguous(&bias_sums[chunk * classes], DType::float32, {classes});
    }
    XPUFUSE_KERNEL(projections_backward)(stream, inputs, {&grad, 1}, rows_of(grads.x, first, size),
                                         chunk > 0);
  }

  sum_columns(stream, classes,
              {ColumnSum{bias_sums.data(), 1, chunks, classes, Elements::of(grads.bias)}});
  if (loss && reduces) reduce_losses(stream, labels, losses.data(), Elements::of(loss));
}
XPUFUSE_REGISTER(linear_cross_entropy);

}  // namespace
}  // namespace xpufuse::gpu
