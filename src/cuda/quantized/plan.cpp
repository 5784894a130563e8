#include "cuda/quantized/plan.h"

#include <algorithm>

#include "cuda/device/properties.h"
#include "gpu/device/backend.h"
#include "gpu/quantized/quantized_linear.h"
#include "xpufuse/quantized_linear.h"

namespace xpufuse::cuda {

bool has_tensor_core_kernel(const Stream& stream, const QuantizedProblem& problem) {
  const auto& [dtype, kind, rows, in, out, backward] = problem;
  // TMA counts a panel's words in 31 bits.
  return !backward && dtype != DType::float32 && runs_hopper_kernels(stream) &&
         std::max({rows, in, out}) <= 1 << 28;
}

}  // namespace xpufuse::cuda

namespace xpufuse::gpu {
namespace {

Plan plan_quantized_linear(const Stream& stream, const QuantizedProblem& problem) {
  if (problem.rows > cuda::kMostPlainRows && cuda::has_tensor_core_kernel(stream, problem)) {
    return {"tensor_cores"};
  }
  return plan_shared_quantized(stream, problem);
}
XPUFUSE_REGISTER(plan_quantized_linear);

}  // namespace
}  // namespace xpufuse::gpu
