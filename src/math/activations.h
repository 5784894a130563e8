// Each activation and its derivative. To add one, write its struct and list it in `Activations`.
#pragma once

#include <array>
#include <string_view>
#include <type_traits>

#include "math/number.h"
#include "xpufuse/epilogue.h"

namespace xpufuse::math {

// A distribution function and its density, which share their exponential.
template <class F>
struct Distribution {
  F cdf;
  F density;
};

template <class F>
XPUFUSE_INLINE Distribution<F> logistic(F x) {
  const F e = Number<F>::decay(-Number<F>::abs(x));
  const F larger = reciprocal(1.0F + e);
  const F smaller = e * larger;
  return {x < 0.0F ? smaller : larger, smaller * larger};
}

// GELU's tail falls so fast that trained models reach values whose products are subnormal, which
// Intel's processors multiply very slowly. So on a CPU an exponent past the limit has no tail.
template <class F>
XPUFUSE_INLINE F without_far_tail(F exponent) {
  if constexpr (std::is_same_v<F, float>) {
    return exponent;
  } else {
    constexpr float kLimit = 50;
    return Number<F>::abs(exponent) > kLimit ? 2.0F * exponent : exponent;  // exp(-100) is zero.
  }
}

// The tail is exp(-x²/2) · t · P(t). P is a minimax fit, to 6e-8 relative for |x| up to 13.5, so
// unlike 1 + erf(x) this stays accurate far below zero.
template <class F>
XPUFUSE_INLINE Distribution<F> normal(F x) {
  const F e = Number<F>::decay(without_far_tail(-0.5F * x * x));
  const F t = reciprocal(1.0F + 0.28125F * Number<F>::abs(x));
  const F tail =
      e * t *
      polynomial(t, 0.112181061F, 0.11258473F, 0.100583609F, 0.0954665856F, 0.0442590398F,
                 0.0354372228F, 0.0538239505F, -0.0758380557F, 0.0215018832F);
  return {x < 0.0F ? tail : 1.0F - tail, 0.39894228F * e};
}

struct Identity {
  static constexpr std::string_view name = "none";
  template <class F>
  static XPUFUSE_INLINE F value(F x) {
    return x;
  }
  template <class F>
  static XPUFUSE_INLINE F backward(F /*x*/, F grad) {
    return grad;
  }
};

// Written so that NaN passes through, as in PyTorch.
struct Relu {
  static constexpr std::string_view name = "relu";
  template <class F>
  static XPUFUSE_INLINE F value(F x) {
    return x < 0.0F ? F{} : x;
  }
  template <class F>
  static XPUFUSE_INLINE F backward(F x, F grad) {
    return x <= 0.0F ? F{} : grad;
  }
};

struct Silu {
  static constexpr std::string_view name = "silu";
  template <class F>
  static XPUFUSE_INLINE F value(F x) {
    return x * logistic(x).cdf;
  }
  template <class F>
  static XPUFUSE_INLINE F backward(F x, F grad) {
    const auto gate = logistic(x);
    return grad * (gate.cdf + x * gate.density);
  }
};

struct Gelu {
  static constexpr std::string_view name = "gelu";
  template <class F>
  static XPUFUSE_INLINE F value(F x) {
    return x * normal(x).cdf;
  }
  template <class F>
  static XPUFUSE_INLINE F backward(F x, F grad) {
    const auto gate = normal(x);
    return grad * (gate.cdf + x * gate.density);
  }
};

// (1 + tanh(u)) / 2 is the logistic function of 2u.
struct GeluTanh {
  static constexpr std::string_view name = "gelu_tanh";
  static constexpr float kLinear = 1.59576912F;  // 2 · sqrt(2 / pi)
  static constexpr float kCubic = kLinear * 0.044715F;
  template <class F>
  static XPUFUSE_INLINE F value(F x) {
    return x * logistic(without_far_tail(x * (kLinear + kCubic * x * x))).cdf;
  }
  template <class F>
  static XPUFUSE_INLINE F backward(F x, F grad) {
    const auto gate = logistic(without_far_tail(x * (kLinear + kCubic * x * x)));
    return grad * (gate.cdf + x * gate.density * (kLinear + 3 * kCubic * x * x));
  }
};

// An Activation is an index into this list.
template <class... Each>
struct ActivationList {
  static constexpr std::array names{Each::name...};

  // Calls visitor(Each{}) for the one that `activation` stands for.
  template <class Visitor>
  static XPUFUSE_INLINE void visit(Activation activation, const Visitor& visitor) {
    int index = 0;
    (void)((index++ == static_cast<int>(activation) && (visitor(Each{}), true)) || ...);
  }

  template <class F>
  static XPUFUSE_INLINE F value(Activation activation, F x) {
    int index = 0;
    (void)((index++ == static_cast<int>(activation) && (x = Each::value(x), true)) || ...);
    return x;
  }

  template <class F>
  static XPUFUSE_INLINE F backward(Activation activation, F x, F grad) {
    int index = 0;
    (void)((index++ == static_cast<int>(activation) && (grad = Each::backward(x, grad), true)) ||
           ...);
    return grad;
  }
};

using Activations = ActivationList<Identity, Relu, Silu, Gelu, GeluTanh>;

}  // namespace xpufuse::math
