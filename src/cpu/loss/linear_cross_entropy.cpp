// Only the labelled rows are multiplied, and their logits stay in fp32 whatever the operands are.
#include "common/shapes.h"
#include "cpu/device/backend.h"
#include "cpu/device/parallel.h"
#include "cpu/gemm/gemm.h"
#include "cpu/loss/cross_entropy_row.h"
#include "cpu/loss/head_rows.h"
#include "xpufuse/cross_entropy.h"

namespace xpufuse::cpu::XPUFUSE_ISA {
namespace {

void linear_cross_entropy(const Stream& stream, const Head& head, const Labels& labels,
                          const Tensor& loss, const HeadGradients& grads) {
  const Index features = head.x.shape[1];
  const Index classes = head.weight.shape[0];
  const std::vector<Index> labelled = labelled_rows("linear_cross_entropy", labels, classes);
  const Index count = std::ssize(labelled);
  const bool differentiates = grads.x || grads.weight || grads.bias;
  if (grads.factor) *Elements(grads.factor).floats() = 1;
  if (count < head.x.shape[0]) zero(grads.x);
  if (count == 0) zero(grads.weight);
  zero(grads.bias);

  const Index chunk_rows = even_block(count, head.chunk_rows, 1);
  const Scratch x(stream, chunk_rows, features);
  const Scratch logits(stream, chunk_rows, classes);
  std::vector<float> losses(head.x.shape[0]);
  for (Index start = 0; start < count; start += chunk_rows) {
    const Index size = std::min(chunk_rows, count - start);
    const auto rows = std::span(labelled).subspan(start, size);
    gather_rows(head.x, rows, x);
    matmul(stream, x.first(size), head.weight.transposed(), {.bias = head.bias},
           logits.first(size));

    // Each row turns into its gradient while it is in the cache.
    parallel_ranges(
        stream.threads, size, loss_rows_at_once(classes), [&](Index at, Index end, int) {
          for (; at < end; ++at) {
            const LossRow row{Elements(logits.row(at)), classes, labels.values[rows[at]],
                              labels.smoothing};
            std::array<float, kLossStats> stats{};
            losses[rows[at]] = row.loss(stats.data());
            if (!differentiates) continue;
            row.gradient(stats.data(), row_upstream(labels, grads.grad_loss, rows[at], count),
                         row.logits);
          }
        });

    if (grads.bias) add_column_sums(stream, logits, size, grads.bias);
    if (grads.weight) {
      matmul(stream, logits.first(size).transposed(), x.first(size),
             {.residual = start > 0 ? grads.weight : Tensor{}}, grads.weight);
    }
    if (!grads.x) continue;
    // The chunk's gradient takes the place of its input.
    matmul(stream, logits.first(size), head.weight, {}, x.first(size));
    scatter_rows(x, rows, grads.x);
  }
  write_loss(labels, losses, count, loss);
}
XPUFUSE_REGISTER(linear_cross_entropy);

}  // namespace
}  // namespace xpufuse::cpu::XPUFUSE_ISA
