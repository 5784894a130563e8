#include "gpu/gemm/slices.h"

#include "gpu/elements.h"
#include "math/activations.h"

namespace xpufuse::gpu {
namespace {

struct AddSlices {
  static constexpr int kLocalFloats = 0;
  const float* slices;
  Index elements, columns;
  int count;
  Activation activation;
  bool is_gated;
  Elements bias, residual, pre_activation, out;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const Index at = group.id() * kGroupSize + group.item();
    if (at >= elements) return;
    LongSum sum;
#pragma unroll 8
    for (int slice = 0; slice < count; ++slice) sum.add(slices[slice * elements + at]);
    const float z = sum.total() + (bias.data == nullptr ? 0 : bias.get(at % columns));
    if (pre_activation.data != nullptr) pre_activation.set(at, z);
    const float gate = is_gated ? out.get(at) : 1;
    out.set(at, math::Activations::value(activation, z) * gate + residual.get_or(at, 0));
  }
};

}  // namespace

void add_slices(const Stream& stream, const float* slices, int count, const Epilogue& epilogue,
                const Tensor& out, bool is_gated) {
  launch(stream, ceil_div(out.numel(), kGroupSize),
         AddSlices{slices, out.numel(), out.width(), count, epilogue.activation, is_gated,
                   Elements::of(epilogue.bias), Elements::of(epilogue.residual),
                   Elements::of(epilogue.pre_activation), Elements::of(out)});
}

}  // namespace xpufuse::gpu
