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

// On Hopper cuBLAS has wgmma, so the tiles win only where dequantizing takes most of the time.
bool repays_tiles(const QuantizedProblem& problem) {
  const std::int64_t weights = problem.in_features * problem.out_features;
  return (problem.rows <= 32 && weights >= 1 << 22) || (problem.rows <= 128 && weights >= 1 << 24);
}

Plan plan_quantized_linear(const Stream& stream, const QuantizedProblem& problem) {
  if (problem.rows > cuda::kMostPlainRows && cuda::has_tensor_core_kernel(stream, problem)) {
    return {"tensor_cores"};
  }
  Plan plan = plan_shared_quantized(stream, problem);
  if (problem.backward && problem.dtype != DType::float32 && cuda::runs_hopper_kernels(stream) &&
      !repays_tiles(problem)) {
    plan.objection = "a plain product of the dequantized weight is faster";
  }
  return plan;
}
XPUFUSE_REGISTER(plan_quantized_linear);

}  // namespace
}  // namespace xpufuse::gpu
