#include "cuda/gemm/plan.h"

#include <algorithm>

#include "cuda/device/properties.h"
#include "gpu/device/backend.h"
#include "xpufuse/linear.h"

namespace xpufuse::cuda {

const char* why_not_split(const Stream& stream, DType dtype,
                          std::initializer_list<std::int64_t> sides) {
  // A product's indices, padded to whole tiles, must fit in 31 bits.
  constexpr std::int64_t kLongestSide = (std::int64_t{1} << 31) - 256;
  if (dtype != DType::float32) return "the vendor's 16-bit product already runs on tensor cores";
  if (!runs_hopper_kernels(stream)) return "the split product needs a Hopper GPU";
  if (std::min(sides) == 0) return "the product is empty";
  if (std::max(sides) > kLongestSide) return "a side of the product is longer than 2^31 - 256";
  return nullptr;
}

}  // namespace xpufuse::cuda

namespace xpufuse::gpu {
namespace {

Plan plan_linear(const Stream& stream, const LinearProblem& problem) {
  const auto& [dtype, rows, in, out] = problem;
  if (const char* reason = cuda::why_not_split(stream, dtype, {rows, in, out}))
    return {nullptr, reason};
  const double multiplications = static_cast<double>(rows * in) * static_cast<double>(out);
  // By kernel time, which is all that counts in a replayed graph. A large weight gains sooner.
  const double fewest = in * out >= 1 << 18 ? 5e7 : 4e8;
  return {"split", multiplications < fewest ? kTooSmall : nullptr};
}
XPUFUSE_REGISTER(plan_linear);

}  // namespace
}  // namespace xpufuse::gpu
