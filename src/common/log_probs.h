// Distributions as a kernel reads them, with all that is done once for a row or a target.
#pragma once

#include "math/log_probs.h"
#include "xpufuse/log_probs.h"

namespace xpufuse {

static_assert(sizeof(math::LogitSummary) == kLogProbsStats * sizeof(float));

struct LogProbsWriter {
  float* log_probs;
  float* entropy;
  float* mean_logits;
  bool* is_top1;
  float* log_sum_sq_probs;

  static LogProbsWriter of(const LogProbs& out) {
    const auto floats = [](const Tensor& tensor) { return static_cast<float*>(tensor.data); };
    return {floats(out.log_probs), floats(out.entropy), floats(out.mean_logits), out.is_top1.data(),
            floats(out.log_sum_sq_probs)};
  }
};

// An entry is a place in `targets`.
struct TargetRows {
  const std::int64_t* targets;
  std::int64_t rows, per_row, classes, ignore_index;
  math::LogitShaping shaping;
  math::LogitSummary* summaries;
  float* target_logits;
  // Either may be null.
  const float* grad_log_probs;
  const float* grad_entropy;

  static TargetRows of(const Distributions& given, const LogProbsGrads& arriving = {}) {
    const bool caps = given.softcap > 0;
    return {given.targets.data(),
            given.target_logits.shape[0],
            given.target_logits.shape[1],
            given.classes,
            given.ignore_index,
            {caps ? given.scale / given.softcap : 0,
             (caps ? given.softcap : given.scale) / given.temperature},
            static_cast<math::LogitSummary*>(given.stats.data),
            static_cast<float*>(given.target_logits.data),
            static_cast<const float*>(arriving.log_probs.data),
            static_cast<const float*>(arriving.entropy.data)};
  }

  // Whether the target counts, and is one of `size` classes from `first` on.
  [[nodiscard]] XPUFUSE_INLINE bool lies_in(std::int64_t entry, std::int64_t first,
                                            std::int64_t size) const {
    const std::int64_t target = targets[entry];
    return target != ignore_index && target >= first && target < first + size;
  }

  [[nodiscard]] XPUFUSE_INLINE bool counts(std::int64_t entry) const {
    return lies_in(entry, 0, classes);
  }

  [[nodiscard]] XPUFUSE_INLINE bool is_used(std::int64_t row) const {
    for (std::int64_t entry = row * per_row; entry < (row + 1) * per_row; ++entry) {
      if (counts(entry)) return true;
    }
    return false;
  }

  // Also fills what no fold has written.
  XPUFUSE_INLINE void finish(std::int64_t row, const LogProbsWriter& out) const {
    if (!is_used(row)) summaries[row] = {.largest = 0};
    const math::LogitSummary summary = summaries[row];
    const float log_sum = math::log_one_plus(summary.rest());
    out.entropy[row] = log_sum - summary.mean_gap();
    out.mean_logits[row] = summary.total / static_cast<float>(classes) * shaping.factor;
    out.log_sum_sq_probs[row] = math::log_one_plus(summary.others.squares) - 2 * log_sum;

    for (std::int64_t entry = row * per_row; entry < (row + 1) * per_row; ++entry) {
      out.is_top1[entry] = counts(entry) && is_top(entry, summary);
      if (counts(entry)) {
        out.log_probs[entry] =
            (capped(entry, summary) - summary.largest) * shaping.factor - log_sum;
      } else {
        out.log_probs[entry] = targets[entry] == ignore_index ? 0 : math::kNan;
        target_logits[entry] = 0;
      }
    }
  }

  [[nodiscard]] XPUFUSE_INLINE float arriving_at(std::int64_t entry) const {
    return grad_log_probs != nullptr && counts(entry) ? grad_log_probs[entry] : 0;
  }

  [[nodiscard]] XPUFUSE_INLINE math::LogitGradient gradient(std::int64_t row,
                                                            float of_log_probs) const {
    return math::LogitGradient::of(shaping, summaries[row], of_log_probs,
                                   grad_entropy != nullptr ? grad_entropy[row] : 0);
  }

  // The whole gradient of a target's logit, though several of the row's targets may be that class.
  [[nodiscard]] XPUFUSE_INLINE float target_gradient(std::int64_t row, std::int64_t entry) const {
    float own = 0;
    float of_others = 0;
    for (std::int64_t each = row * per_row; each < (row + 1) * per_row; ++each) {
      const bool is_same = targets[each] == targets[entry];
      own += is_same ? arriving_at(each) : 0;
      of_others += is_same ? 0 : arriving_at(each);
    }
    const math::LogitSummary summary = summaries[row];
    const float gap = shaping.gap(capped(entry, summary), summary.largest);
    const float top_beyond_it = is_top(entry, summary) ? 0 : 1 - math::Number<float>::decay(gap);
    const float not_it = (top_beyond_it + summary.rest()) / (1 + summary.rest());
    return (gradient(row, of_others).at_gap(gap) + own * not_it) *
           shaping.slope(target_logits[entry]);
  }

 private:
  [[nodiscard]] XPUFUSE_INLINE bool is_top(std::int64_t entry,
                                           const math::LogitSummary& summary) const {
    return static_cast<float>(targets[entry]) == summary.top;
  }

  // The top's is not made again, since a tanh may round in another way here than in a vector.
  [[nodiscard]] XPUFUSE_INLINE float capped(std::int64_t entry,
                                            const math::LogitSummary& summary) const {
    if (is_top(entry, summary)) return summary.largest;
    const float logit = shaping.cap(target_logits[entry]);
    return logit > summary.largest ? summary.largest : logit;
  }
};

}  // namespace xpufuse
