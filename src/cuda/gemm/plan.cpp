#include "cuda/device/properties.h"
#include "gpu/device/backend.h"
#include "gpu/gemm/split_product.h"
#include "xpufuse/linear.h"

namespace xpufuse::gpu {
namespace {

Plan plan_linear(const Stream& stream, const LinearProblem& problem) {
  const auto& [dtype, rows, in, out] = problem;
  if (const char* reason = why_not_split(dtype, {rows, in, out})) return {nullptr, reason};
  if (!has_tiles(stream)) return {nullptr, "the split product needs sm_80"};
  const double multiplications = static_cast<double>(rows * in) * static_cast<double>(out);
  const bool is_hopper = cuda::runs_hopper_kernels(stream);
  // By kernel time, which is all that counts in a replayed graph. A large weight gains sooner.
  const double fewest = is_hopper && in * out < 1 << 18 ? 4e8 : kFewestSplitMultiplications;
  return {is_hopper ? "split" : kSplitTiles, multiplications < fewest ? kTooSmall : nullptr};
}
XPUFUSE_REGISTER(plan_linear);

}  // namespace
}  // namespace xpufuse::gpu
