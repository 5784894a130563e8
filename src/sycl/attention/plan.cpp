#include "gpu/attention/plan.h"

#include "gpu/device/backend.h"
#include "xpufuse/attention.h"

namespace xpufuse::gpu {
namespace {

Plan plan_attention(const Stream& stream, const AttentionOutline& outline) {
  if (outline.learns_mask) return {nullptr, kNoMaskGradient};
  return {attention_kernel(stream, outline)};
}
XPUFUSE_REGISTER(plan_attention);

}  // namespace
}  // namespace xpufuse::gpu
