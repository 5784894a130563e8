// Only the rows that count are multiplied, and their logits stay in fp32 whatever the operands are.
// A chunk has all of those rows and few classes, so each pass goes through the weight once.
#include <algorithm>

#include "common/row_range.h"
#include "cpu/device/backend.h"
#include "cpu/device/parallel.h"
#include "cpu/gemm/gemm.h"
#include "cpu/gemm/linear.h"
#include "cpu/loss/cross_entropy_row.h"
#include "cpu/loss/head_rows.h"
#include "cpu/loss/log_probs.h"

namespace xpufuse::cpu::XPUFUSE_ISA {
namespace {

Index chunk_width(const OutputLayer& layer, Index rows) {
  constexpr Index kLogits = 1 << 21;
  // Each chunk passes over x and its gradient, which this many classes hide behind the products.
  constexpr Index kLeast = 1024;
  const Index classes = layer.weight.shape[0];
  if (layer.chunk_classes > 0) return std::min(layer.chunk_classes, classes);
  return even_block(classes, std::max(kLogits / rows, kLeast), kWideColumns);
}

// Makes each chunk of logits in turn. There must be a row.
class Chunks {
 public:
  Chunks(const Stream& stream, const OutputLayer& layer, std::span<const Index> rows)
      : stream_(stream),
        layer_(layer),
        rows_(rows),
        width_(chunk_width(layer, std::ssize(rows))),
        x_(stream, std::ssize(rows), layer.x.shape[1]),
        logits_(stream, std::ssize(rows), width_) {
    gather_rows(layer.x, rows, x_);
  }

  [[nodiscard]] Tensor x() const { return x_.first(std::ssize(rows_)); }
  [[nodiscard]] const Scratch& logits() const { return logits_; }

  // For each chunk, calls on_row(ChunkRow) for each row, and then on_chunk(first class, classes).
  template <class OnRow, class OnChunk>
  void visit(const OnRow& on_row, const OnChunk& on_chunk) const {
    const Index count = std::ssize(rows_);
    const Index classes = layer_.weight.shape[0];
    for (Index first = 0; first < classes; first += width_) {
      const Index size = std::min(width_, classes - first);
      matmul(stream_, x(), rows_of(layer_.weight, first, size).transposed(),
             {.bias = rows_of(layer_.bias, first, size)}, logits_.first(count, size));
      parallel_ranges(stream_.threads, count, loss_rows_at_once(size),
                      [&](Index at, Index end, int) {
                        for (; at < end; ++at) {
                          on_row(ChunkRow{rows_[at], Elements(logits_.row(at)), first, size});
                        }
                      });
      on_chunk(first, size);
    }
  }

 private:
  const Stream& stream_;
  const OutputLayer& layer_;
  std::span<const Index> rows_;
  Index width_;
  Scratch x_, logits_;
};

// No problem is too small, since the vendor's products would come with a loop in Python.
Plan plan_linear_log_probs(const Stream& /*stream*/, const LinearProblem& problem) {
  return {"packed", has_native_products(problem.dtype) ? object_to_matmul(problem) : nullptr};
}
XPUFUSE_REGISTER(plan_linear_log_probs);

void linear_log_probs_forward(const Stream& stream, const OutputLayer& layer,
                              const Distributions& distributions, const LogProbs& out) {
  const std::vector<Index> used = used_rows("linear_log_probs", distributions);
  const auto rows = TargetRows::of(distributions);
  if (!used.empty()) {
    Chunks(stream, layer, used)
        .visit([&](const ChunkRow& its) { its.fold(rows); }, [](Index, Index) {});
  }
  XPUFUSE_KERNEL(finish_log_probs)(stream, distributions, out);
}
XPUFUSE_REGISTER(linear_log_probs_forward);

void linear_log_probs_backward(const Stream& stream, const OutputLayer& layer,
                               const Distributions& distributions, const LogProbsGrads& arriving,
                               const OutputLayerGrads& grads) {
  const std::vector<Index> used = used_rows("linear_log_probs_backward", distributions);
  const Index count = std::ssize(used);
  if (count < layer.x.shape[0]) zero(grads.x);
  zero(grads.bias);
  if (count == 0) {
    zero(grads.weight);
    return;
  }

  const auto rows = TargetRows::of(distributions, arriving);
  const Chunks chunks(stream, layer, used);
  const Scratch grad_x(stream, grads.x ? count : 0, layer.x.shape[1]);
  const auto multiply = [&](Index first, Index size) {
    const Tensor grad_logits = chunks.logits().first(count, size);
    if (grads.bias) {
      add_column_sums(stream, chunks.logits(), count, rows_of(grads.bias, first, size));
    }
    if (grads.weight) {
      matmul(stream, grad_logits.transposed(), chunks.x(), {}, rows_of(grads.weight, first, size));
    }
    if (grads.x) {
      matmul(stream, grad_logits, rows_of(layer.weight, first, size),
             {.residual = first > 0 ? grad_x.first(count) : Tensor{}}, grad_x.first(count));
    }
  };
  chunks.visit([&](const ChunkRow& its) { its.turn_into_gradient(rows); }, multiply);
  if (grads.x) scatter_rows(grad_x, used, grads.x);
}
XPUFUSE_REGISTER(linear_log_probs_backward);

}  // namespace
}  // namespace xpufuse::cpu::XPUFUSE_ISA
