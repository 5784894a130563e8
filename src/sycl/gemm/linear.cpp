#include "gpu/gemm/linear.h"

#include "gpu/device/backend.h"
#include "gpu/gemm/split_product.h"
#include "sycl/device/context.h"
#include "sycl/gemm/onednn.h"
#include "sycl/gemm/product.h"
#include "xpufuse/linear.h"

namespace xpufuse::gpu {
namespace {

// The order of the sides does not matter, so a layer's three products get the same answer.
bool takes_split_tiles(const Stream& stream, DType dtype, std::array<std::int64_t, 3> sides,
                       bool if_possible = false) {
  const auto& [a, b, c] = sides;
  if (!has_tiles(stream) || why_not_split(dtype, {a, b, c}) != nullptr) return false;
  std::ranges::sort(sides);
  // An operand's split copy is one allocation, with its padding.
  if ((b + 128) * (c + 128) > xpu::kMostScratchBytes / size_of(dtype)) return false;
  const bool is_large = a * b * c >= kFewestSplitMultiplications;
  return if_possible || stream.portable || (is_large && !xpu::Context::of(stream).options.tf32);
}

Plan plan_linear(const Stream& stream, const LinearProblem& problem) {
  const auto& [dtype, rows, in, out] = problem;
  if (takes_split_tiles(stream, dtype, {rows, in, out})) return {kSplitTiles};
  return xpu::plan_product(stream, {rows * in, in * out, rows * out});
}
XPUFUSE_REGISTER(plan_linear);

void multiply(const Stream& stream, const Tensor& left, const Tensor& right,
              const Epilogue& epilogue, const Tensor& out) {
  // A plan for a large product also covers small ones, such as a last chunk or an adapter's.
  const bool lacks_onednn = xpu::Context::of(stream).onednn->objection() != nullptr;
  if (takes_split_tiles(stream, left.dtype, {left.shape[0], left.shape[1], right.shape[1]},
                        lacks_onednn)) {
    XPUFUSE_KERNEL(split_product)(stream, left, right, epilogue, out);
    return;
  }
  const bool adds = epilogue.residual && epilogue.residual.data == out.data && !epilogue.bias &&
                    !epilogue.pre_activation && epilogue.activation == Activation::none;
  xpu::multiply(stream,
                {.pass = xpu::Pass::matmul, .tensors = {left, right, out}, .adds_to_y = adds},
                adds ? Epilogue{} : epilogue);
}

constexpr auto linear_forward = LinearKernels<multiply>::linear_forward;
XPUFUSE_REGISTER(linear_forward);
constexpr auto linear_backward = LinearKernels<multiply>::linear_backward;
XPUFUSE_REGISTER(linear_backward);
constexpr auto multi_linear_forward = LinearKernels<multiply>::multi_linear_forward;
XPUFUSE_REGISTER(multi_linear_forward);
constexpr auto projections_backward = LinearKernels<multiply>::projections_backward;
XPUFUSE_REGISTER(projections_backward);

}  // namespace
}  // namespace xpufuse::gpu
