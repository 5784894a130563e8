// out = activation(normalize(x) · weight + bias + shift) + residual.
// x is [N, C, ...], contiguous or channels-last, and tensors of its shape share its layout.
// out, its gradient and residual each have x's dtype or float32.
#pragma once

#include "xpufuse/epilogue.h"

namespace xpufuse {

// Per sample and group: the mean as a sum of two floats, 1 / sqrt(variance + eps), the variance.
inline constexpr std::int64_t kGroupNormStats = 4;

// Each is optional and contiguous, of any dtype. The same struct receives their gradients.
struct GroupNormAffine {
  Tensor weight{};  // [C]
  Tensor bias{};    // [C]
  Tensor shift{};   // [N, C]
};

struct GroupNorm {
  Tensor x{};
  GroupNormAffine affine{};
  Activation activation = Activation::none;
  // float32 [N, groups, kGroupNormStats]: forward writes it and backward reads it.
  Tensor stats{};  // With C / groups more columns it keeps the bias, and backward reads no other.
};

// Only x's dtype, shape and strides are read.
Plan plan_group_norm(const Stream& stream, const Tensor& x, Activation activation);

void group_norm_forward(const Stream& stream, const GroupNorm& norm, float eps,
                        const Tensor& residual, const Tensor& out);

// Any gradient may be absent. The value before the activation is recomputed, not stored.
void group_norm_backward(const Stream& stream, const GroupNorm& norm, const Tensor& grad_out,
                         const Tensor& grad_x, const GroupNormAffine& grad_affine);

}  // namespace xpufuse
