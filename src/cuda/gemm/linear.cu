#include "common/projections.h"
#include "cuda/gemm/gemm.h"
#include "cuda/gemm/split_operand.h"
#include "gpu/device/backend.h"
#include "gpu/gemm/linear.h"
#include "gpu/gemm/split_product.h"
#include "xpufuse/linear.h"
#include "xpufuse/multi_linear.h"

namespace xpufuse::gpu {
namespace {

using cuda::Order;
using cuda::View;

// For the GPUs that are not Hopper.
void multiply_on_tiles(const Stream& stream, const Tensor& left, const Tensor& right,
                       const Epilogue& epilogue, const Tensor& out) {
  XPUFUSE_KERNEL(split_product)(stream, left, right, epilogue, out);
}
using OnTiles = LinearKernels<multiply_on_tiles>;

void multiply(const Stream& stream, Order order, Tensor raw, const cuda::SplitMatrix& split,
              const Epilogue& epilogue, const Tensor& out) {
  // Two of the orders are each other's transpose, which spares a copy of a transposed weight.
  if (order != Order::raw_by_split && raw.strides[0] == 1 && raw.strides[1] != 1) {
    raw = raw.transposed();
    order = order == Order::split_by_raw ? Order::split_by_transposed : Order::split_by_raw;
  }
  const auto operand = cuda::prepare(stream, View::of_matrix(raw), {.aligned = true});
  cuda::matmul(stream, order, cuda::TmaOperand::of_matrix(operand.aligned), split, epilogue,
               View::of_matrix(out));
}

// The residual may be `out`, since the thread that reads an element is the one that writes it.
struct Gradient {
  Tensor out;
  Epilogue epilogue{};
};

void backward(const Stream& stream, const Tensor& x, const Tensor& weight, const EpilogueGrad& grad,
              const Gradient& of_x, const Gradient& of_weight) {
  const auto grad_z = cuda::prepare(
      stream, View::of_matrix(grad.grad_out),
      {.split = static_cast<bool>(of_x.out), .transposed = static_cast<bool>(of_weight.out)}, grad);
  if (of_weight.out) {
    multiply(stream, Order::split_by_raw, x, grad_z.transposed, of_weight.epilogue, of_weight.out);
  }
  if (of_x.out) {
    multiply(stream, Order::split_by_raw, weight, grad_z.split, of_x.epilogue, of_x.out);
  }
}

void linear_forward(const Stream& stream, const Tensor& x, const Tensor& weight,
                    const Epilogue& epilogue, const Tensor& out) {
  if (!cuda::runs_hopper_kernels(stream)) {
    OnTiles::linear_forward(stream, x, weight, epilogue, out);
    return;
  }
  // Only the smaller operand takes a pass of its own.
  const bool split_x = x.shape[0] <= weight.shape[0];
  const auto smaller =
      cuda::prepare(stream, View::of_matrix(split_x ? x : weight), {.split = true});
  multiply(stream, split_x ? Order::split_by_transposed : Order::raw_by_split, split_x ? weight : x,
           smaller.split, epilogue, out);
}
XPUFUSE_REGISTER(linear_forward);

void linear_backward(const Stream& stream, const Tensor& x, const Tensor& weight,
                     const EpilogueGrad& grad, const Tensor& grad_x, const Tensor& grad_weight) {
  if (!cuda::runs_hopper_kernels(stream)) {
    OnTiles::linear_backward(stream, x, weight, grad, grad_x, grad_weight);
    return;
  }
  backward(stream, x, weight, grad, {grad_x}, {grad_weight});
}
XPUFUSE_REGISTER(linear_backward);

void multi_linear_forward(const Stream& stream, const Tensor& x,
                          std::span<const Projection> projections) {
  if (!cuda::runs_hopper_kernels(stream)) {
    OnTiles::multi_linear_forward(stream, x, projections);
    return;
  }
  std::int64_t columns = 0;
  for (const Projection& each : projections) columns += each.weight.shape[0];
  // Splitting the weights is then the smaller pass, and x is only split in registers.
  if (x.shape[0] > columns) {
    for (const auto& [weight, bias, out] : projections) {
      XPUFUSE_KERNEL(linear_forward)(stream, x, weight, {.bias = bias}, out);
    }
    return;
  }
  const auto shared = cuda::prepare(stream, View::of_matrix(x), {.split = true});
  for (const auto& [weight, bias, out] : projections) {
    multiply(stream, Order::split_by_transposed, weight, shared.split, {.bias = bias}, out);
  }
}
XPUFUSE_REGISTER(multi_linear_forward);

void projections_backward(const Stream& stream, const Tensor& x,
                          std::span<const ProjectionGrad> projections, const Tensor& grad_x,
                          bool adds_to_weights) {
  if (!cuda::runs_hopper_kernels(stream)) {
    OnTiles::projections_backward(stream, x, projections, grad_x, adds_to_weights);
    return;
  }
  Epilogue earlier;
  for (const auto& [weight, grad_out, grad_weight, grad_bias] : projections) {
    backward(stream, x, weight, {.grad_out = grad_out, .grad_bias = grad_bias}, {grad_x, earlier},
             {grad_weight, {.residual = adds_to_weights ? grad_weight : Tensor{}}});
    earlier.residual = grad_x;
  }
}
XPUFUSE_REGISTER(projections_backward);

}  // namespace
}  // namespace xpufuse::gpu
