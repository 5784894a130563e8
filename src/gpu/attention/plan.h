// Which kernel takes an attention problem. Each back end's plan says whether it pays.
#pragma once

#include "gpu/device/vector_width.h"
#include "xpufuse/attention.h"

namespace xpufuse::gpu {

// Decoding reads the keys again for each query, from the cache that all work-groups share.
inline constexpr int kFewQueries = 4;
inline constexpr int kMostDecodedFeatures = 256;

inline bool takes_decoding_kernel(const AttentionOutline& outline) {
  return outline.may_decode(kFewQueries) && outline.features % kVectorWidth == 0 &&
         outline.features <= kMostDecodedFeatures;
}

inline constexpr const char* kNoMaskGradient = "the mask needs a gradient";

inline const char* attention_kernel(const AttentionOutline& outline) {
  return takes_decoding_kernel(outline) ? "decoding" : "tiled";
}

}  // namespace xpufuse::gpu
