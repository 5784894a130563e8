// out = activation(normalize(x) · weight + bias + skip) + residual, over each channel of a batch.
// x is [N, C, ...], contiguous or channels-last, and tensors of its shape share its dtype and
// layout.
#pragma once

#include "xpufuse/group_norm.h"

namespace xpufuse {

// Both are contiguous [C], of any dtype, or both are absent.
struct RunningStats {
  Tensor mean{};
  Tensor variance{};
  float momentum = 0.1F;
};

struct BatchNorm {
  Tensor x{};
  Tensor weight{};  // Optional, contiguous [C], of any dtype.
  Tensor bias{};    // Likewise.
  Tensor skip{};    // Optional. It needs ReLU as the activation, and no residual.
  Activation activation = Activation::none;
  // Training measures the batch, and moves any running statistics towards it. Otherwise they are
  // what normalises x.
  bool training = true;
  // float32 [C, kGroupNormStats]: forward writes it and backward reads it.
  Tensor stats{};  // With one more column it keeps the bias, and backward does not read `bias`.
};

// Any may be absent, except that of a skip.
struct BatchNormGrads {
  Tensor x{};
  Tensor weight{};
  Tensor bias{};
  Tensor skip{};
};

// Only x's dtype, shape and strides are read.
Plan plan_batch_norm(const Stream& stream, const Tensor& x, Activation activation);

void batch_norm_forward(const Stream& stream, const BatchNorm& norm, const RunningStats& running,
                        float eps, const Tensor& residual, const Tensor& out);

// Recomputes the value before the activation. With none, a `skip` is forward's out, as ReLU's mask.
// Only then may out's gradient come from two readers, and `second_grad_out` is added to the first.
void batch_norm_backward(const Stream& stream, const BatchNorm& norm, const Tensor& grad_out,
                         const BatchNormGrads& grads, const Tensor& second_grad_out = {});

}  // namespace xpufuse
