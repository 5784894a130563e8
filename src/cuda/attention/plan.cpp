#include "gpu/attention/plan.h"

#include "cuda/device/properties.h"
#include "gpu/device/backend.h"
#include "xpufuse/attention.h"

namespace xpufuse::gpu {
namespace {

// Sequences would go to PyTorch one call at a time, which only those with so many products repay.
double products_that_repay(const AttentionOutline& outline, bool on_tiles) {
  if (!on_tiles) return 5e8;
  return outline.trains ? 1e10 : 4e10;
}

Plan plan_attention(const Stream& stream, const AttentionOutline& outline) {
  if (outline.learns_mask) return {nullptr, kNoMaskGradient};
  const char* kernel = attention_kernel(stream, outline);
  const bool on_tiles = takes_tiles(stream, outline.dtype, outline.features);
  // What follows was measured on Hopper. Elsewhere a trial decides about the tiles.
  if (on_tiles && !cuda::runs_hopper_kernels(stream)) return {kernel};
  if (!outline.has_rival(on_tiles ? 4 : 16)) return {kernel};
  const double products = static_cast<double>(outline.queries * outline.keys) *
                          static_cast<double>(outline.heads * outline.features);
  const bool repays = !takes_decoding_kernel(outline) && outline.dtype != DType::float32 &&
                      products >= products_that_repay(outline, on_tiles);
  return {kernel, outline.is_dense || repays ? "PyTorch's kernels are faster" : nullptr};
}
XPUFUSE_REGISTER(plan_attention);

}  // namespace
}  // namespace xpufuse::gpu
