#include "xpufuse/linear.h"

#include "common/projections.h"
#include "common/workspace.h"
#include "gpu/device/backend.h"
#include "sycl/gemm/product.h"
#include "xpufuse/epilogue.h"
#include "xpufuse/multi_linear.h"

namespace xpufuse::gpu {

using xpu::multiply;
using xpu::Pass;

namespace {

Plan plan_linear(const Stream& stream, const LinearProblem& problem) {
  const auto& [dtype, rows, in, out] = problem;
  return xpu::plan_product(stream, {rows * in, in * out, rows * out});
}
XPUFUSE_REGISTER(plan_linear);

void linear_forward(const Stream& stream, const Tensor& x, const Tensor& weight,
                    const Epilogue& epilogue, const Tensor& out) {
  multiply(stream, {Pass::matmul, {x, weight.transposed(), out}}, epilogue);
}
XPUFUSE_REGISTER(linear_forward);

void linear_backward(const Stream& stream, const Tensor& x, const Tensor& weight,
                     const EpilogueGrad& grad, const Tensor& grad_x, const Tensor& grad_weight) {
  const TemporaryTensor grad_z = gradient_of_product(stream, grad);
  if (grad_x) multiply(stream, {Pass::matmul, {grad_z.view, weight, grad_x}});
  if (grad_weight) multiply(stream, {Pass::matmul, {grad_z.view.transposed(), x, grad_weight}});
}
XPUFUSE_REGISTER(linear_backward);

void multi_linear_forward(const Stream& stream, const Tensor& x,
                          std::span<const Projection> projections) {
  for (const auto& [weight, bias, out] : projections) {
    XPUFUSE_KERNEL(linear_forward)(stream, x, weight, {.bias = bias}, out);
  }
}
XPUFUSE_REGISTER(multi_linear_forward);

void projections_backward(const Stream& stream, const Tensor& x,
                          std::span<const ProjectionGrad> projections, const Tensor& grad_x,
                          bool adds_to_weights) {
  bool started = false;
  for (const auto& [weight, grad_out, grad_weight, grad_bias] : projections) {
    if (grad_bias)
      XPUFUSE_KERNEL(epilogue_backward)(stream, {.grad_out = grad_out, .grad_bias = grad_bias}, {});
    if (grad_x) {
      multiply(stream,
               {.pass = Pass::matmul, .tensors = {grad_out, weight, grad_x}, .adds_to_y = started});
    }
    if (grad_weight) {
      multiply(stream, {.pass = Pass::matmul,
                        .tensors = {grad_out.transposed(), x, grad_weight},
                        .adds_to_y = adds_to_weights});
    }
    started = true;
  }
}
XPUFUSE_REGISTER(projections_backward);

}  // namespace
}  // namespace xpufuse::gpu
