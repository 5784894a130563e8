#include "xpufuse/conv2d.h"

#include "common/workspace.h"
#include "gpu/device/backend.h"
#include "sycl/gemm/product.h"

namespace xpufuse::gpu {

using xpu::multiply;
using xpu::Pass;

namespace {

std::int64_t elements_of(const Conv2dProblem::Shape& shape) {
  return shape[0] * shape[1] * shape[2] * shape[3];
}

Plan plan_conv2d(const Stream& stream, const Conv2dProblem& problem) {
  return xpu::plan_product(
      stream, {elements_of(problem.x), elements_of(problem.weight), elements_of(problem.out())});
}
XPUFUSE_REGISTER(plan_conv2d);

void conv2d_forward(const Stream& stream, const Tensor& x, const Tensor& weight,
                    const Conv2dGeometry& geometry, const Epilogue& epilogue, const Tensor& out) {
  multiply(stream, {Pass::convolution, {x, weight, out}, geometry}, epilogue);
}
XPUFUSE_REGISTER(conv2d_forward);

void conv2d_backward(const Stream& stream, const Tensor& x, const Tensor& weight,
                     const Conv2dGeometry& geometry, const EpilogueGrad& grad, const Tensor& grad_x,
                     const Tensor& grad_weight) {
  const TemporaryTensor grad_z = gradient_of_product(stream, grad);
  if (grad_x) multiply(stream, {Pass::input_gradient, {grad_x, weight, grad_z.view}, geometry});
  if (grad_weight) {
    multiply(stream, {Pass::weight_gradient, {x, grad_weight, grad_z.view}, geometry});
  }
}
XPUFUSE_REGISTER(conv2d_backward);

}  // namespace
}  // namespace xpufuse::gpu
