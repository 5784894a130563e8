// Where the sums of a quantized product on tiles go: through the epilogue, or into a slice's part.
#pragma once

#include "gpu/quantized/gemv_epilogue.h"
#include "gpu/tiles.h"

namespace xpufuse::gpu::XPUFUSE_TILES {

// A work-item finishes 16 rows of one output, which needs no alignment.
template <DType kDType, bool kHasEpilogue>
struct TileOutput {
  DecodedOutput to;
  float* parts;  // [slices][rows][outputs], if there are several slices.
  Index rows;
  int outputs;

  // The sums are in local memory, kPitch apart, and are overwritten.
  template <Index kPitch>
  XPUFUSE_DEVICE void write(float* sums, int slice, Index first_row, int output) const {
    const auto count = static_cast<int>(smaller<Index>(rows - first_row, kTileSide));
    const Index first = first_row * outputs + output;
    if (parts != nullptr) {
      float* part = parts + slice * rows * outputs + first;
#pragma unroll 4
      for (int row = 0; row < count; ++row) part[Index{row} * outputs] = sums[row * kPitch];
      return;
    }

    float bias = kHasEpilogue ? typed(to.bias).get_or(output, 0) : 0;
    if (kHasEpilogue && (to.activation != Activation::none || to.pre_activation.data != nullptr)) {
      activate<kPitch>(sums, count, first, bias);
      bias = 0;
    }
    // A product has a gate or a residual, never both. Either may be `out`, so loads come first.
    const bool is_gated = kHasEpilogue && to.gate.data != nullptr;
    const Elements other = typed(is_gated ? to.gate : to.residual);
    std::array<float, kTileSide> others{};
    if (kHasEpilogue && other.data != nullptr) {
#pragma unroll
      for (int row = 0; row < kTileSide; ++row) {
        others[row] = other.get(first + Index{smaller(row, count - 1)} * outputs);
      }
    }
#pragma unroll
    for (int row = 0; row < kTileSide; ++row) {
      const float value = sums[row * kPitch] + bias;
      if (row < count) {
        typed(to.out).set(first + Index{row} * outputs,
                          is_gated ? value * others[row] : value + others[row]);
      }
    }
  }

 private:
  static XPUFUSE_DEVICE Elements typed(Elements tensor) { return {tensor.data, kDType}; }

  // A few rows at a time, since every activation is compiled for each.
  template <Index kPitch>
  XPUFUSE_DEVICE void activate(float* sums, int count, Index first, float bias) const {
#pragma unroll 1
    for (int row = 0; row < count; row += kVectorWidth) {
      std::array<float, kVectorWidth> values;
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) {
        values[i] = sums[(row + i) * kPitch] + bias;
        if (to.pre_activation.data != nullptr && row + i < count) {
          typed(to.pre_activation).set(first + Index{row + i} * outputs, values[i]);
        }
      }
      math::Activations::visit(to.activation, [&](auto activation) {
#pragma unroll
        for (int i = 0; i < kVectorWidth; ++i) {
          sums[(row + i) * kPitch] = decltype(activation)::value(values[i]);
        }
      });
    }
  }
};

}  // namespace xpufuse::gpu::XPUFUSE_TILES
