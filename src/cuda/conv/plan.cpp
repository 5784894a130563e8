#include <algorithm>

#include "common/shapes.h"
#include "cuda/device/properties.h"
#include "gpu/device/backend.h"
#include "gpu/gemm/split_product.h"
#include "xpufuse/conv2d.h"

namespace xpufuse::gpu {
namespace {

Plan plan_conv2d(const Stream& stream, const Conv2dProblem& problem) {
  const auto& [stride, padding, dilation, groups] = problem.geometry;
  if (groups != 1) return {nullptr, "there is no kernel for groups"};
  if (std::max(stride[0], stride[1]) > 8) {
    return {nullptr, "TMA's strides are 8 at most"};
  }
  for (int axis = 0; axis < 2; ++axis) {
    if (std::max(padding[axis], dilation[axis] * (problem.weight[axis + 2] - 1)) > 127) {
      return {nullptr, "TMA's windows reach 127 pixels at most"};
    }
  }
  const auto [samples, filters, height, width] = problem.out();
  const std::int64_t channels = problem.x[1];
  const std::int64_t taps = problem.weight[2] * problem.weight[3];
  const std::int64_t pixels = samples * height * width;
  if (const char* reason = why_not_split(
          problem.dtype, {pixels, samples * problem.x[2] * problem.x[3],
                          taps * round_up(channels, 32), taps * round_up(filters, 32)})) {
    return {nullptr, reason};
  }
  if (!cuda::runs_hopper_kernels(stream)) return {nullptr, "the kernel needs a Hopper GPU"};
  const double multiplications =
      static_cast<double>(pixels) * static_cast<double>(taps * channels * filters);
  // Any other image is copied first.
  const double fewest = problem.channels_last && channels > 16 ? 1e7 : 1e8;
  return {"split", multiplications < fewest ? kTooSmall : nullptr};
}
XPUFUSE_REGISTER(plan_conv2d);

}  // namespace
}  // namespace xpufuse::gpu
