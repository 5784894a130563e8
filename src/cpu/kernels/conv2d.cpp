// 3×3 filters go to Winograd, and 1×1 filters are a matmul over the pixels. Both work on
// channels-last tensors, so others are converted on the way in and out.
#include "cpu/kernels/matmul.h"
#include "cpu/kernels/operators.h"
#include "cpu/kernels/transpose.h"
#include "cpu/kernels/winograd.h"

namespace xpufuse::cpu::XPUFUSE_ISA {
namespace {

bool is_pointwise(const Tensor& weight) { return weight.shape[2] == 1; }

// A channels-last tensor as [pixels, channels].
Tensor as_matrix(const Tensor& image) {
  if (!image) return {};
  return Tensor::contiguous(image.data, image.dtype,
                            {image.shape[0] * image.shape[2] * image.shape[3], image.shape[1]});
}

// Calls compute(tensor) with `out` itself, or with a channels-last stand-in that is copied to it.
template <class Compute>
void write_channels_last(const Stream& stream, const Tensor& out, const Compute& compute) {
  if (!out) return;
  if (out.is_channels_last()) {
    compute(out);
    return;
  }
  const auto stand_in = TemporaryTensor::like(stream, out, true);
  compute(stand_in.view);
  change_layout(stream, stand_in.view, out);
}

}  // namespace

void Operators::conv2d_forward(const Stream& stream, const Tensor& x, const Tensor& weight,
                               const Conv2dGeometry& geometry, const Epilogue& epilogue,
                               const Tensor& out) {
  const auto image = as_channels_last(stream, x);
  const auto filters = as_channels_last(stream, weight);
  const auto convolve = [&](const Epilogue& fused, const Tensor& to) {
    if (is_pointwise(weight)) {
      matmul(stream, as_matrix(image.view), as_matrix(filters.view).transposed(), fused,
             as_matrix(to));
    } else {
      winograd::forward(stream, image.view, filters.view, geometry.padding, fused, to);
    }
  };
  if (out.is_channels_last()) {
    convolve(epilogue, out);
    return;
  }

  // One more pass costs less than converting the residual and the pre-activation as well.
  const Tensor& z = epilogue.pre_activation ? epilogue.pre_activation : out;
  write_channels_last(stream, z, [&](const Tensor& to) { convolve({.bias = epilogue.bias}, to); });
  if (epilogue.activation != Activation::none || epilogue.residual || epilogue.pre_activation) {
    epilogue_forward(stream, z, {.activation = epilogue.activation, .residual = epilogue.residual},
                     out);
  }
}

void Operators::conv2d_backward(const Stream& stream, const Tensor& x, const Tensor& weight,
                                const Conv2dGeometry& geometry, const EpilogueGrad& grad,
                                const Tensor& grad_x, const Tensor& grad_weight) {
  const auto as_given = gradient_of_product(stream, grad);
  const auto grad_z = as_channels_last(stream, as_given.view);

  write_channels_last(stream, grad_weight, [&](const Tensor& to) {
    const auto image = as_channels_last(stream, x);
    if (is_pointwise(weight)) {
      matmul(stream, as_matrix(grad_z.view).transposed(), as_matrix(image.view), {}, as_matrix(to));
    } else {
      winograd::weight_grad(stream, image.view, grad_z.view, geometry.padding, to);
    }
  });
  write_channels_last(stream, grad_x, [&](const Tensor& to) {
    const auto filters = as_channels_last(stream, weight);
    if (is_pointwise(weight)) {
      matmul(stream, as_matrix(grad_z.view), as_matrix(filters.view), {}, as_matrix(to));
    } else {
      winograd::input_grad(stream, grad_z.view, filters.view, geometry.padding, to);
    }
  });
}

}  // namespace xpufuse::cpu::XPUFUSE_ISA
