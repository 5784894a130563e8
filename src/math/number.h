// The formulas in this folder are written over a type F: float on a GPU, a SIMD vector on a CPU.
// Both have arithmetic, comparisons and ?:. What else the formulas need is here.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define XPUFUSE_INLINE __device__ __forceinline__
#define XPUFUSE_UNROLL _Pragma("unroll")
#else
#define XPUFUSE_INLINE inline __attribute__((always_inline))
#define XPUFUSE_UNROLL _Pragma("GCC unroll 16")
#endif
#define XPUFUSE_INLINE_LAMBDA __attribute__((always_inline))

namespace xpufuse::math {

// A SIMD type specialises this.
template <class F>
struct Number {
  using Bits = std::uint32_t;

  static XPUFUSE_INLINE F abs(F x) { return std::fabs(x); }
  static XPUFUSE_INLINE F sqrt(F x) { return std::sqrt(x); }
  // Only for x <= 0 or NaN, which spares the overflow handling.
  static XPUFUSE_INLINE F decay(F x) {
#ifdef __CUDA_ARCH__
    // Its error grows with |x|, where the result vanishes. exp() would bound 16-bit passes.
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504F));
    return x;
#else
    return std::exp(x);
#endif
  }
};

// Only for x >= 1 or NaN.
template <class F>
XPUFUSE_INLINE F reciprocal(F x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#elif defined(__SYCL_DEVICE_ONLY__)
  // A correctly rounded quotient takes dozens of instructions, and registers that kernels lack. The
  // estimate has only 12 bits on the CPU device, hence two of Newton's steps.
  const float estimate = __spirv_ocl_native_recip(x);
  const float better = __builtin_fmaf(__builtin_fmaf(-x, estimate, 1), estimate, estimate);
  return estimate == 0 ? 0 : __builtin_fmaf(__builtin_fmaf(-x, better, 1), better, better);
#else
  return 1.0F / x;
#endif
}

template <class F>
XPUFUSE_INLINE F splat(float value) {
  return value - F{};
}

// A NaN in `b` is passed over.
template <class F>
XPUFUSE_INLINE F larger(F a, F b) {
  return b > a ? b : a;
}

// Coefficients from the constant term up. Taking them in pairs halves the chain of dependent
// operations, which is what limits a SIMD loop over an activation.
template <class F, class... Higher>
XPUFUSE_INLINE F polynomial(F x, float constant, float linear, Higher... higher) {
  const F pair = linear * x + constant;
  if constexpr (sizeof...(higher) == 0) {
    return pair;
  } else if constexpr (sizeof...(higher) == 1) {
    return (higher * ...) * (x * x) + pair;
  } else {
    return polynomial(x, higher...) * (x * x) + pair;
  }
}

}  // namespace xpufuse::math
