// A softmax whose logits come a few at a time. Its top class stays out of every sum, where it would
// round away all that the others have when its probability is near 1.
#pragma once

#include "math/unary.h"

namespace xpufuse::math {

// The softmax is of factor · cap(logit).
struct LogitShaping {
  float inner;  // What multiplies a logit inside the tanh, or 0 for no cap.
  float factor;

  [[nodiscard]] XPUFUSE_INLINE bool caps() const { return inner > 0; }

  template <class F>
  [[nodiscard]] XPUFUSE_INLINE F cap(F logit) const {
    return caps() ? Tanh::value(logit * inner, With<F>{}) : logit;
  }

  // The derivative of factor · cap(logit). As 1 - tanh² it would cancel deep in the cap.
  template <class F>
  [[nodiscard]] XPUFUSE_INLINE F slope(F logit) const {
    if (!caps()) return splat<F>(factor);
    return logistic(logit * (2 * inner)).density * (4 * inner * factor);
  }

  // log(its probability / the top's). It stops where exp() is 0, so that 0 · log 0 is 0.
  template <class F>
  [[nodiscard]] XPUFUSE_INLINE F gap(F capped, float largest) const {
    return larger((capped - largest) * factor, splat<F>(-200.0F));
  }
};

// With e = exp(gap), the sums of e, e · gap and e².
template <class F>
struct GapSums {
  F mass{}, weighted{}, squares{};

  XPUFUSE_INLINE void add(F gap) {
    const F term = Number<F>::decay(gap);
    mass += term;
    weighted += term * gap;
    squares += term * term;
  }
};

// Of some of a row's capped logits.
struct LogitSummary {
  float largest = -kInfinity;
  float top = -1;  // The first class that has it.
  float total = 0;
  GapSums<float> others;

  // What gaps are measured from, which spares -inf - -inf.
  [[nodiscard]] XPUFUSE_INLINE float base() const { return largest == -kInfinity ? 0 : largest; }

  // Makes another class the top, which the caller must then leave out of `others`.
  XPUFUSE_INLINE void yield_to(float logit, float its_class, const LogitShaping& shaping) {
    const float gap = shaping.gap(largest, logit);
    const float shrink = Number<float>::decay(gap);
    others.weighted = shrink * (others.weighted + gap * (1 + others.mass));
    others.mass = shrink * (1 + others.mass);
    others.squares = shrink * shrink * (1 + others.squares);
    largest = logit;
    top = its_class;
  }

  XPUFUSE_INLINE void add(const GapSums<float>& more) {
    others = {others.mass + more.mass, others.weighted + more.weighted,
              others.squares + more.squares};
  }

  // Of a whole row. As in PyTorch, an infinite top makes everything NaN.
  [[nodiscard]] XPUFUSE_INLINE float rest() const { return others.mass + 0 * largest; }
  [[nodiscard]] XPUFUSE_INLINE float mean_gap() const { return others.weighted / (1 + rest()); }
};

// For x >= 0 or NaN.
XPUFUSE_INLINE float log_one_plus(float x) { return x < 1 ? small_log1p(x) : log(1 + x); }

// The gradient of a logit that is no target: -p · (of_log_probs + of_entropy · (log p + entropy)),
// where `of_log_probs` is the sum of what arrives at the row's targets.
struct LogitGradient {
  LogitShaping shaping;
  float largest, offset, tilt;

  static XPUFUSE_INLINE LogitGradient of(const LogitShaping& shaping, const LogitSummary& row,
                                         float of_log_probs, float of_entropy) {
    const float top_probability = 1 / (1 + row.rest());
    return {shaping, row.largest, (of_entropy * row.mean_gap() - of_log_probs) * top_probability,
            of_entropy * top_probability};
  }

  // Of factor · cap(logit).
  template <class F>
  [[nodiscard]] XPUFUSE_INLINE F at_gap(F gap) const {
    return Number<F>::decay(gap) * (offset - tilt * gap);
  }

  template <class F>
  [[nodiscard]] XPUFUSE_INLINE F at(F logit) const {
    return at_gap(shaping.gap(shaping.cap(logit), largest)) * shaping.slope(logit);
  }
};

}  // namespace xpufuse::math
