#include "xpufuse/log_probs.h"

#include <cmath>

#include "common/backend.h"
#include "runtime/linear_checks.h"

namespace xpufuse {
namespace {

// The statistics hold the top class as a float.
constexpr std::int64_t kMostClasses = 1 << 24;

const char* why_no_kernel(std::int64_t classes) {
  if (classes <= 0) return "there are no classes";
  return classes > kMostClasses ? "there are more than 2^24 classes" : nullptr;
}

void check_positive(const Checks& check, const std::string& name, float value) {
  if (value > 0 && std::isfinite(value)) return;
  check.fail(name + " is " + std::to_string(value) + " but must be positive and finite");
}

struct TargetShape {
  std::int64_t rows, per_row;
};

TargetShape check_distributions(const Checks& check, const Distributions& given) {
  if (const char* reason = why_no_kernel(given.classes)) check.fail(reason);
  check_positive(check, "scale", given.scale);
  check_positive(check, "temperature", given.temperature);
  if (given.softcap != 0) check_positive(check, "softcap", given.softcap);
  check.rank("target_logits", given.target_logits, 2, 2);
  const TargetShape shape{given.target_logits.shape[0], given.target_logits.shape[1]};
  check.floats("target_logits", given.target_logits, {shape.rows, shape.per_row});
  if (std::ssize(given.targets) != given.target_logits.numel()) {
    check.fail("there are " + std::to_string(given.targets.size()) +
               " targets but target_logits is " + describe(given.target_logits));
  }
  check.given("stats", given.stats);
  check.floats("stats", given.stats, {shape.rows, kLogProbsStats});
  return shape;
}

void check_outputs(const Checks& check, const LogProbs& out, TargetShape shape) {
  check.given("log_probs", out.log_probs);
  check.floats("log_probs", out.log_probs, {shape.rows, shape.per_row});
  for (const auto& [name, tensor] : {std::pair{"entropy", out.entropy},
                                     {"mean_logits", out.mean_logits},
                                     {"log_sum_sq_probs", out.log_sum_sq_probs}}) {
    check.given(name, tensor);
    check.floats(name, tensor, {shape.rows});
  }
  if (std::ssize(out.is_top1) != out.log_probs.numel()) {
    check.fail("is_top1 has " + std::to_string(out.is_top1.size()) + " elements but log_probs is " +
               describe(out.log_probs));
  }
}

void check_arriving(const Checks& check, const LogProbsGrads& arriving, TargetShape shape) {
  check.floats("grad_log_probs", arriving.log_probs, {shape.rows, shape.per_row});
  check.floats("grad_entropy", arriving.entropy, {shape.rows});
}

void check_chunk(const Checks& check, const Distributions& given, const Tensor& chunk,
                 std::int64_t first_class) {
  check.rank("chunk", chunk, 2, 2);
  check.dense_rows("chunk", chunk);
  if (chunk.shape[0] != given.stats.shape[0] || chunk.shape[1] == 0 || first_class < 0 ||
      first_class > given.classes - chunk.shape[1]) {
    check.fail("chunk is " + describe(chunk) + " from class " + std::to_string(first_class) +
               " but there are " + std::to_string(given.stats.shape[0]) + " rows of " +
               std::to_string(given.classes) + " classes");
  }
}

void check_layer(const Checks& check, const OutputLayer& layer, const Distributions& given) {
  check_factors(check, layer.x, layer.weight);
  check_bias(check, "bias", layer.bias, layer.weight);
  check.shape("x", layer.x, std::array{given.stats.shape[0], layer.x.shape[1]});
  check.shape("weight", layer.weight, std::array{given.classes, layer.x.shape[1]});
  if (layer.chunk_classes < 0)
    check.fail("chunk_classes is " + std::to_string(layer.chunk_classes));
}

}  // namespace

Plan plan_log_probs(const Stream& stream, DType dtype, std::int64_t rows, std::int64_t classes) {
  if (const char* reason = why_no_kernel(classes)) return {nullptr, reason};
  return XPUFUSE_KERNEL(plan_log_probs)(stream, dtype, rows, classes);
}

void fold_logits(const Stream& stream, const Distributions& distributions, const Tensor& chunk,
                 std::int64_t first_class) {
  const Checks check("fold_logits", stream);
  check_distributions(check, distributions);
  check_chunk(check, distributions, chunk, first_class);
  XPUFUSE_KERNEL(fold_logits)(stream, distributions, chunk, first_class);
}

void finish_log_probs(const Stream& stream, const Distributions& distributions,
                      const LogProbs& out) {
  const Checks check("finish_log_probs", stream);
  check_outputs(check, out, check_distributions(check, distributions));
  XPUFUSE_KERNEL(finish_log_probs)(stream, distributions, out);
}

void log_probs_backward(const Stream& stream, const Distributions& distributions,
                        const LogProbsGrads& arriving, const Tensor& chunk,
                        std::int64_t first_class) {
  const Checks check("log_probs_backward", stream);
  check_arriving(check, arriving, check_distributions(check, distributions));
  check_chunk(check, distributions, chunk, first_class);
  XPUFUSE_KERNEL(log_probs_backward)(stream, distributions, arriving, chunk, first_class);
}

Plan plan_linear_log_probs(const Stream& stream, const LinearProblem& problem) {
  if (const char* reason = why_no_kernel(problem.out_features)) return {nullptr, reason};
  return XPUFUSE_KERNEL(plan_linear_log_probs)(stream, problem);
}

void linear_log_probs_forward(const Stream& stream, const OutputLayer& layer,
                              const Distributions& distributions, const LogProbs& out) {
  const Checks check("linear_log_probs", stream);
  check_outputs(check, out, check_distributions(check, distributions));
  check_layer(check, layer, distributions);
  XPUFUSE_KERNEL(linear_log_probs_forward)(stream, layer, distributions, out);
}

void linear_log_probs_backward(const Stream& stream, const OutputLayer& layer,
                               const Distributions& distributions, const LogProbsGrads& arriving,
                               const OutputLayerGrads& grads) {
  const Checks check("linear_log_probs_backward", stream);
  check_arriving(check, arriving, check_distributions(check, distributions));
  check_layer(check, layer, distributions);
  check.contiguous_like("grad_x", grads.x, layer.x);
  check.contiguous_like("grad_weight", grads.weight, layer.weight);
  check.floats("grad_bias", grads.bias, {distributions.classes});
  XPUFUSE_KERNEL(linear_log_probs_backward)(stream, layer, distributions, arriving, grads);
}

}  // namespace xpufuse
