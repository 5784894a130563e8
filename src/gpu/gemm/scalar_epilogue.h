// The epilogue of a kernel that finishes one element of a product at a time.
#pragma once

#include "gpu/elements.h"
#include "math/activations.h"
#include "xpufuse/epilogue.h"

namespace xpufuse::gpu {

// The tensors are contiguous, and `out` may be the residual. The epilogue has no steps.
struct ScalarEpilogue {
  Elements bias, residual, pre_activation, out;
  Activation activation;

  static ScalarEpilogue of(const Epilogue& epilogue, const Tensor& out) {
    return {Elements::of(epilogue.bias), Elements::of(epilogue.residual),
            Elements::of(epilogue.pre_activation), Elements::of(out), epilogue.activation};
  }

  // `z` already has the bias.
  XPUFUSE_DEVICE void write(Index at, float z, float gate = 1) const {
    if (pre_activation.data != nullptr) pre_activation.set(at, z);
    out.set(at, math::Activations::value(activation, z) * gate + residual.get_or(at, 0));
  }
};

}  // namespace xpufuse::gpu
