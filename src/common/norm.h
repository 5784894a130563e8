// GroupNorm and BatchNorm as a back end sees them. A batch norm has a group for each channel, which
// reaches across all samples.
#pragma once

#include "xpufuse/batch_norm.h"

namespace xpufuse {

// One entry of a norm's `stats`.
struct GroupStats {
  float mean;       // Rounded.
  float remainder;  // What the rounding lost.
  float rstd;
  float variance;
};
static_assert(sizeof(GroupStats) == kGroupNormStats * sizeof(float));

struct Norm : GroupNorm {
  std::int64_t groups = 0;  // In one sample.
  bool across_samples = false;
  bool measures = true;  // Or else takes the running statistics.
  Tensor skip{};
  RunningStats running{};
};

struct NormGrads {
  Tensor x{};
  GroupNormAffine affine{};
  Tensor skip{};
};

void norm_forward(const Stream& stream, const Norm& norm, float eps, const Tensor& residual,
                  const Tensor& out);

void norm_backward(const Stream& stream, const Norm& norm, const Tensor& grad_out,
                   const NormGrads& grads, const Tensor& second_grad_out = {});

}  // namespace xpufuse
