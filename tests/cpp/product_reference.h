// The fp64 reference for GELU(product + bias) + residual, which linear and conv2d share.
#pragma once

#include "fixture.h"

namespace xpufuse::test {

struct ProductReference {
  Values z, out, grad_x, grad_weight, grad_bias;

  // for_each_term(visit) calls visit(out index, x index, weight index) for each multiplication.
  template <class Terms>
  ProductReference(const Sample& x, const Sample& weight, const Sample& bias,
                   const Sample& residual, const Sample& grad, const Terms& for_each_term)
      : z(grad.values.size()),
        out(z.size()),
        grad_x(x.values.size()),
        grad_weight(weight.values.size()),
        grad_bias(bias.values.size()) {
    for_each_term([&](Index o, Index i, Index w) { z[o] += x.values[i] * weight.values[w]; });

    const Tensor& shape = grad.view;
    const Index positions = shape.rank == 2 ? 1 : shape.shape[2] * shape.shape[3];
    Values grad_z(z.size());
    for (Index o = 0; o < shape.numel(); ++o) {
      const Index channel = o / positions % shape.shape[1];
      z[o] += bias.values[channel];
      out[o] = gelu(z[o]) + residual.values[o];
      grad_z[o] = grad.values[o] * gelu_slope(z[o]);
      grad_bias[channel] += grad_z[o];
    }
    for_each_term([&](Index o, Index i, Index w) {
      grad_x[i] += grad_z[o] * weight.values[w];
      grad_weight[w] += grad_z[o] * x.values[i];
    });
  }
};

}  // namespace xpufuse::test
