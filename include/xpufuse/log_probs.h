// Log-probabilities and entropies of rows of logits, which exist a chunk of classes at a time.
#pragma once

#include <cstdint>
#include <span>

#include "xpufuse/linear.h"

namespace xpufuse {

// With z the logits after the cap and e = exp(z - the largest), for each row: the largest, its
// class, and the sum of all; then over the other classes, the sums of e, of e · log e and of e².
// The first and third lack the last factor, which is softcap or else scale, over the temperature.
inline constexpr int kLogProbsStats = 6;

// For each row: softmax(softcap · tanh(scale · logits / softcap) / temperature).
struct Distributions {
  // [rows, K], in the device's memory. One that is `ignore_index` gives 0, and a row without any
  // other gives 0 in every output. For any other that is no class the CPU throws
  // std::invalid_argument. A GPU, which never waits, gives it NaN and no gradient.
  std::span<const std::int64_t> targets{};
  std::int64_t ignore_index = -100;
  std::int64_t classes = 0;
  float scale = 1;
  float softcap = 0;  // 0 for none.
  float temperature = 1;
  // The forward pass writes these for backward. They are float32 and contiguous.
  Tensor stats{};          // [rows, kLogProbsStats]
  Tensor target_logits{};  // [rows, K]
};

// Contiguous, and float32 but for is_top1.
struct LogProbs {
  Tensor log_probs{};         // [rows, K]
  Tensor entropy{};           // [rows]
  Tensor mean_logits{};       // [rows]
  std::span<bool> is_top1{};  // [rows, K]: whether the target is the first of the likeliest.
  Tensor log_sum_sq_probs{};  // [rows]
};

// What arrives at the first two outputs, and is like them. Either may be absent.
struct LogProbsGrads {
  Tensor log_probs{};
  Tensor entropy{};
};

// These four are for a caller that makes the logits. A chunk is [rows, some classes], with dense
// rows. The forward pass folds the chunks in order, from class 0, and then finishes.

Plan plan_log_probs(const Stream& stream, DType dtype, std::int64_t rows, std::int64_t classes);

void fold_logits(const Stream& stream, const Distributions& distributions, const Tensor& chunk,
                 std::int64_t first_class);

void finish_log_probs(const Stream& stream, const Distributions& distributions,
                      const LogProbs& out);

// Overwrites the chunk with its gradient.
void log_probs_backward(const Stream& stream, const Distributions& distributions,
                        const LogProbsGrads& arriving, const Tensor& chunk,
                        std::int64_t first_class);

// logits = x · weightᵀ + bias, as in linear.h, of which `chunk_classes` columns exist at a time.
struct OutputLayer {
  Tensor x{};
  Tensor weight{};
  Tensor bias{};
  std::int64_t chunk_classes = 0;  // 0 for the back end's choice.
};

// Each is optional and contiguous. The bias's is float32, and the others have any dtype.
struct OutputLayerGrads {
  Tensor x{};
  Tensor weight{};
  Tensor bias{};
};

// These three use the back end's own products. Only the CPU has them.

Plan plan_linear_log_probs(const Stream& stream, const LinearProblem& problem);

void linear_log_probs_forward(const Stream& stream, const OutputLayer& layer,
                              const Distributions& distributions, const LogProbs& out);

void linear_log_probs_backward(const Stream& stream, const OutputLayer& layer,
                               const Distributions& distributions, const LogProbsGrads& arriving,
                               const OutputLayerGrads& grads);

}  // namespace xpufuse
