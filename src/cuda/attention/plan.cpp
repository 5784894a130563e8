#include "gpu/attention/plan.h"

#include "gpu/device/backend.h"
#include "xpufuse/attention.h"

namespace xpufuse::gpu {
namespace {

Plan plan_attention(const Stream& /*stream*/, const AttentionOutline& outline) {
  if (outline.learns_mask) return {nullptr, kNoMaskGradient};
  const char* kernel = attention_kernel(outline);
  if (!outline.has_rival(16)) return {kernel};
  // Sequences would go to PyTorch one call at a time, which only long ones repay.
  const double products = static_cast<double>(outline.queries * outline.keys) *
                          static_cast<double>(outline.heads * outline.features);
  const bool repays =
      !takes_decoding_kernel(outline) && outline.dtype != DType::float32 && products >= 5e8;
  return {kernel, outline.is_dense || repays ? "PyTorch's kernels use the tensor cores" : nullptr};
}
XPUFUSE_REGISTER(plan_attention);

}  // namespace
}  // namespace xpufuse::gpu
