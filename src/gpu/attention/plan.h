// Which kernel takes an attention problem. Each back end's plan says whether it pays.
#pragma once

#include <algorithm>

#include "gpu/device/matrix_units.h"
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

// The sums of a wider head would not fit the registers of an Intel GPU.
inline constexpr int kMostFeaturesOnTiles = 128;

inline bool takes_tiles(const Stream& stream, DType dtype, std::int64_t features) {
  return dtype != DType::float32 && features <= kMostFeaturesOnTiles && has_tiles(stream);
}

inline bool takes_tiles(const Stream& stream, const Attention& attention) {
  const auto features = [](const Tensor& tensor) { return tensor.shape[tensor.rank - 1]; };
  return takes_tiles(stream, attention.query.dtype,
                     std::max(features(attention.query), features(attention.value)));
}

inline const char* attention_kernel(const Stream& stream, const AttentionOutline& outline) {
  if (takes_tiles(stream, outline.dtype, outline.features)) return "matrix_tiles";
  return takes_decoding_kernel(outline) ? "decoding" : "tiled";
}

}  // namespace xpufuse::gpu
