// Each pass is a product in which the copy engine unfolds an image into its windows.
#include "cuda/matmul.h"
#include "cuda/prepare.h"
#include "gpu/operators.h"

namespace xpufuse::gpu {
namespace {

using cuda::Axis;
using cuda::Boxes;
using cuda::Order;
using cuda::View;

// With the strides that dimensions of size 1 would have if they were longer.
Tensor regular(const Tensor& dense) {
  return dense.dense_like(dense.data, dense.is_channels_last());
}

// [pixels, channels]
View pixels_of(const Tensor& tensor) {
  const Tensor image = regular(tensor);
  const Index area = image.shape[2] * image.shape[3];
  return {static_cast<float*>(image.data),
          Axis::of(image.shape[0], image.strides[0], area, image.strides[3], area),
          Axis::of(image.shape[1], image.strides[1])};
}

// [filters, taps · channels], with each tap's channels padded to whole chunks. Reversed, it is the
// filter that takes the output's gradient to the input's.
View filters_of(const Tensor& weight, bool reversed) {
  const Tensor filters = reversed ? regular(weight).transposed() : regular(weight);
  const Index taps = filters.shape[2] * filters.shape[3];
  const Index tap_stride = filters.strides[3];
  return {static_cast<float*>(filters.data) + (reversed ? (taps - 1) * tap_stride : 0),
          Axis::of(filters.shape[0], filters.strides[0]),
          Axis::of(taps, reversed ? -tap_stride : tap_stride, filters.shape[1], filters.strides[1],
                   round_up(filters.shape[1], cuda::kChunk))};
}

void convolve(const Stream& stream, const View& pixels, const View& filters,
              const Conv2dProblem& problem, const Epilogue& epilogue, const Tensor& out) {
  const auto split = cuda::prepare(stream, filters, {.split = true});
  cuda::matmul(stream, Order::raw_by_split, Boxes::of_image(pixels, problem), split.split, epilogue,
               pixels_of(out));
}

// The convolution whose input is this one's output, and whose output is this one's input.
Conv2dProblem reverse(const Conv2dProblem& problem) {
  Conv2dProblem reversed = problem;
  reversed.x = problem.out();
  std::swap(reversed.weight[0], reversed.weight[1]);
  for (int axis = 0; axis < 2; ++axis) {
    const Index reach = problem.geometry.dilation[axis] * (problem.weight[axis + 2] - 1);
    reversed.geometry.padding[axis] = reach - problem.geometry.padding[axis];
  }
  return reversed;
}

}  // namespace

void Operators::conv2d_forward(const Stream& stream, const Tensor& x, const Tensor& weight,
                               const Conv2dGeometry& geometry, const Epilogue& epilogue,
                               const Tensor& out) {
  const auto image = cuda::prepare(stream, pixels_of(x), {.aligned = true});
  convolve(stream, image.aligned, filters_of(weight, false), Conv2dProblem::of(x, weight, geometry),
           epilogue, out);
}

void Operators::conv2d_backward(const Stream& stream, const Tensor& x, const Tensor& weight,
                                const Conv2dGeometry& geometry, const EpilogueGrad& grad,
                                const Tensor& grad_x, const Tensor& grad_weight) {
  const auto problem = Conv2dProblem::of(x, weight, geometry);
  const auto grad_z = cuda::prepare(
      stream, pixels_of(grad.grad_out),
      {.aligned = static_cast<bool>(grad_x), .transposed = static_cast<bool>(grad_weight)}, grad);
  if (grad_weight) {
    const auto image = cuda::prepare(stream, pixels_of(x), {.aligned = true});
    cuda::matmul(stream, Order::split_by_raw, Boxes::of_image(image.aligned, problem),
                 grad_z.transposed, {}, filters_of(grad_weight, false));
  }
  if (grad_x) {
    convolve(stream, grad_z.aligned, filters_of(weight, true), reverse(problem), {}, grad_x);
  }
}

}  // namespace xpufuse::gpu
