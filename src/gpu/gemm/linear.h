// The linear layers' kernels, for a back end that has only a matrix product.
#pragma once

#include "common/backend.h"
#include "common/projections.h"
#include "common/workspace.h"

namespace xpufuse::gpu {

// kMultiply(stream, left, right, epilogue, out) is as split_product(). If its residual is `out`,
// that may be float32 where the operands are not.
template <auto kMultiply>
struct LinearKernels {
  static void linear_forward(const Stream& stream, const Tensor& x, const Tensor& weight,
                             const Epilogue& epilogue, const Tensor& out) {
    kMultiply(stream, x, weight.transposed(), epilogue, out);
  }

  static void linear_backward(const Stream& stream, const Tensor& x, const Tensor& weight,
                              const EpilogueGrad& grad, const Tensor& grad_x,
                              const Tensor& grad_weight) {
    const TemporaryTensor grad_z = gradient_of_product(stream, grad);
    if (grad_x) kMultiply(stream, grad_z.view, weight, {}, grad_x);
    if (grad_weight) kMultiply(stream, grad_z.view.transposed(), x, {}, grad_weight);
  }

  static void multi_linear_forward(const Stream& stream, const Tensor& x,
                                   std::span<const Projection> projections) {
    for (const auto& [weight, bias, out] : projections) {
      linear_forward(stream, x, weight, {.bias = bias}, out);
    }
  }

  static void projections_backward(const Stream& stream, const Tensor& x,
                                   std::span<const ProjectionGrad> projections,
                                   const Tensor& grad_x, bool adds_to_weights) {
    Epilogue earlier;
    for (const auto& [weight, grad_out, grad_weight, grad_bias] : projections) {
      if (grad_bias) {
        XPUFUSE_KERNEL(epilogue_backward)(stream, {.grad_out = grad_out, .grad_bias = grad_bias},
                                          {});
      }
      if (grad_x) kMultiply(stream, grad_out, weight, earlier, grad_x);
      if (grad_weight) {
        kMultiply(stream, grad_out.transposed(), x,
                  {.residual = adds_to_weights ? grad_weight : Tensor{}}, grad_weight);
      }
      earlier.residual = grad_x;
    }
  }
};

}  // namespace xpufuse::gpu
