#include "gpu/gemm/slices.h"

#include "gpu/gemm/scalar_epilogue.h"

namespace xpufuse::gpu {
namespace {

struct AddSlices {
  static constexpr int kLocalFloats = 0;
  const float* slices;
  Index elements, columns;
  int count;
  bool is_gated;
  ScalarEpilogue epilogue;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const Index at = group.id() * kGroupSize + group.item();
    if (at >= elements) return;
    LongSum sum;
#pragma unroll 8
    for (int slice = 0; slice < count; ++slice) sum.add(slices[slice * elements + at]);
    const float bias = epilogue.bias.data == nullptr ? 0 : epilogue.bias.get(at % columns);
    epilogue.write(at, sum.total() + bias, is_gated ? epilogue.out.get(at) : 1);
  }
};

}  // namespace

void add_slices(const Stream& stream, const float* slices, int count, const Epilogue& epilogue,
                const Tensor& out, bool is_gated) {
  launch(stream, ceil_div(out.numel(), kGroupSize),
         AddSlices{slices, out.numel(), out.width(), count, is_gated,
                   ScalarEpilogue::of(epilogue, out)});
}

}  // namespace xpufuse::gpu
