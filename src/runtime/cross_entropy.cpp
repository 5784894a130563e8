#include "xpufuse/cross_entropy.h"

#include <algorithm>

#include "common/backend.h"
#include "common/shapes.h"
#include "runtime/linear_checks.h"

namespace xpufuse {
namespace {

void check_labels(const Checks& check, const Labels& labels, std::int64_t rows,
                  std::int64_t classes) {
  if (classes == 0) check.fail("there are no classes");
  if (std::ssize(labels.values) != rows) {
    check.fail("there are " + std::to_string(labels.values.size()) + " labels for " +
               std::to_string(rows) + " rows");
  }
  if (labels.reduction > Reduction::sum) check.fail("there is no such reduction");
  if (std::clamp(labels.smoothing, 0.0F, 1.0F) != labels.smoothing) {
    check.fail("smoothing is " + std::to_string(labels.smoothing) + " but must be from 0 to 1");
  }
}

void check_loss(const Checks& check, std::string_view name, const Tensor& loss,
                const Labels& labels) {
  if (labels.reduction == Reduction::none) {
    check.contiguous(name, loss, {std::ssize(labels.values)});
  } else {
    check.contiguous(name, loss, {});
  }
}

void check_logits(const Checks& check, const Tensor& logits, const Labels& labels,
                  const Tensor& stats) {
  check.rank("logits", logits, 2, 2);
  if (logits.numel() > 0 && logits.shape[1] > 1 && logits.strides[1] != 1) {
    check.fail("the rows of logits must be dense");
  }
  check_labels(check, labels, logits.shape[0], logits.shape[1]);
  check.given("stats", stats);
  check.floats("stats", stats, {logits.shape[0], kLossStats});
}

}  // namespace

Plan plan_cross_entropy(const Stream& stream, DType dtype, std::int64_t rows,
                        std::int64_t classes) {
  if (classes == 0) return {nullptr, "there are no classes"};
  return XPUFUSE_KERNEL(plan_cross_entropy)(stream, dtype, rows, classes);
}

void cross_entropy_forward(const Stream& stream, const Tensor& logits, const Labels& labels,
                           const Tensor& stats, const Tensor& loss) {
  const Checks check("cross_entropy", stream);
  check_logits(check, logits, labels, stats);
  check.given("loss", loss);
  check_loss(check, "loss", loss, labels);
  XPUFUSE_KERNEL(cross_entropy_forward)(stream, logits, labels, stats, loss);
}

void cross_entropy_backward(const Stream& stream, const Tensor& logits, const Labels& labels,
                            const Tensor& stats, const Tensor& grad_loss,
                            const Tensor& grad_logits) {
  const Checks check("cross_entropy_backward", stream);
  check_logits(check, logits, labels, stats);
  check.given("grad_loss", grad_loss);
  check_loss(check, "grad_loss", grad_loss, labels);
  check.given("grad_logits", grad_logits);
  check.alike("grad_logits", grad_logits, logits.dense_like(nullptr, false));
  XPUFUSE_KERNEL(cross_entropy_backward)(stream, logits, labels, stats, grad_loss, grad_logits);
}

// Each chunk reads the weight twice and updates its gradient. With as many rows as features that
// hides behind the products, and the logits take no more memory than the weight.
std::int64_t logit_chunk_rows(const LinearProblem& problem) {
  constexpr std::int64_t kLogitsWorthAChunk = 1 << 25;
  constexpr std::int64_t kWholeTiles = 128;
  // Each chunk passes over the weight's fp32 gradient, so it may take as much memory as that.
  const std::int64_t most =
      std::max({problem.in_features * size_of(DType::float32) / size_of(problem.dtype),
                kLogitsWorthAChunk / std::max<std::int64_t>(problem.out_features, 1), kWholeTiles});
  return even_block(problem.rows, most, kWholeTiles);
}

Plan plan_linear_cross_entropy(const Stream& stream, const LinearProblem& problem) {
  const auto& [dtype, rows, features, classes] = problem;
  const std::int64_t chunk = std::min(rows, logit_chunk_rows(problem));
  const Plan product = plan_linear(stream, {dtype, chunk, features, classes});
  const Plan loss = plan_cross_entropy(stream, dtype, rows, classes);
  if (loss.kernel == nullptr) return loss;
  return {product.kernel, product.objection != nullptr ? product.objection : loss.objection};
}

void linear_cross_entropy(const Stream& stream, const Head& head, const Labels& labels,
                          const Tensor& loss, const HeadGradients& grads) {
  const Checks check("linear_cross_entropy", stream);
  check_factors(check, head.x, head.weight);
  check_bias(check, "bias", head.bias, head.weight);
  const LinearProblem problem{head.x.dtype, head.x.shape[0], head.x.shape[1], head.weight.shape[0]};
  const auto& [dtype, rows, features, classes] = problem;
  check_labels(check, labels, rows, classes);
  check_loss(check, "loss", loss, labels);
  check_loss(check, "grad_loss", grads.grad_loss, labels);
  check.floats("grad_x", grads.x, {rows, features});
  check.floats("grad_weight", grads.weight, {classes, features});
  check.floats("grad_bias", grads.bias, {classes});
  check.floats("factor", grads.factor, {});
  if ((grads.x || grads.weight || grads.bias) && !grads.grad_loss) {
    check.given("factor", grads.factor);
  }
  if (head.chunk_rows < 0) check.fail("chunk_rows is " + std::to_string(head.chunk_rows));

  Head chunked = head;
  if (head.chunk_rows == 0) chunked.chunk_rows = logit_chunk_rows(problem);
  chunked.chunk_rows = std::min(chunked.chunk_rows, std::max<std::int64_t>(rows, 1));
  Tensor chunk = head.x;
  chunk.shape[0] = std::min(chunked.chunk_rows, rows);
  require_kernel(check, stream, chunk, head.weight);
  XPUFUSE_KERNEL(linear_cross_entropy)(stream, chunked, labels, loss, grads);
}

void scale_gradient(const Stream& stream, const Tensor& from, const Tensor& factor,
                    const Tensor& to) {
  const Checks check("scale_gradient", stream);
  check.given("from", from);
  check.given("factor", factor);
  check.given("to", to);
  check.floats("factor", factor, {});
  Tensor model = from.dense_like(nullptr, false);
  model.dtype = DType::float32;
  check.alike("from", from, model);
  model.dtype = to.dtype;
  check.alike("to", to, model);
  XPUFUSE_KERNEL(scale_gradient)(stream, from, factor, to);
}

}  // namespace xpufuse
