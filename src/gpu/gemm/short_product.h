// An fp32 product whose sums are too short to split.
#pragma once

#include "xpufuse/epilogue.h"

namespace xpufuse::gpu {

// Splitting costs each term a bit or two, which a long sum's own rounding hides. A sum this short
// would have a larger error than in fp32, and its product waits for memory anyway.
inline constexpr int kMostTermsUnsplit = 32;

// As split_product(), for sums of up to that many terms.
void short_product(const Stream& stream, const Tensor& left, const Tensor& right,
                   const Epilogue& epilogue, const Tensor& out);

}  // namespace xpufuse::gpu
