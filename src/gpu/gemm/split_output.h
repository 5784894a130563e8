// The epilogue of the split product on tiles, whose sums are still in registers.
#pragma once

#include <algorithm>

#include "gpu/gemm/split_guard.h"
#include "math/activations.h"

namespace xpufuse::gpu::XPUFUSE_TILES {

// Contiguous [columns, lines], so that a work-item's lines are neighbours. Only `out` is required.
struct Output {
  struct Place {
    int slice, first_line, first_column;
  };

  float *out, *bias, *residual, *pre_activation;
  int columns, lines;
  Activation activation;
  bool is_regular;  // Whether each work-item's lines are all there, and aligned.
  bool is_plain;    // Whether there is no epilogue, besides.

  static Output of(const Tensor& out, const Epilogue& epilogue) {
    const auto floats = [](const Tensor& tensor) { return static_cast<float*>(tensor.data); };
    const std::array all{floats(out), floats(epilogue.bias), floats(epilogue.residual),
                         floats(epilogue.pre_activation)};
    const bool is_regular =
        out.width() % kOwnLines == 0 && std::ranges::all_of(all, [](const float* at) {
          return reinterpret_cast<std::uintptr_t>(at) % sizeof(ForLines<float>) == 0;
        });
    const bool is_bare = !epilogue.bias && !epilogue.residual && !epilogue.pre_activation &&
                         epilogue.activation == Activation::none;
    return {all[0],
            all[1],
            all[2],
            all[3],
            static_cast<int>(out.shape[0]),
            static_cast<int>(out.shape[1]),
            epilogue.activation,
            is_regular,
            is_regular && is_bare};
  }

  XPUFUSE_DEVICE void write_plain(const WorkGroup& group, Place place, const LineSums& sums) const {
    for_each_column(group, place, [&](int c, Index at) { store_across(out + at, sums, c); });
  }

  XPUFUSE_DEVICE void write(const WorkGroup& group, Place place, LineSums& sums) const {
    const int count = lines - place.first_line;
    const auto add = [&](int c, float* first) {
      const ForLines<float> terms = is_regular ? load_across(first) : ForLines<float>{};
#pragma unroll
      for (int j = 0; j < kOwnLines; ++j)
        sums[j][c] += is_regular || j >= count ? terms[j] : first[j];
    };
    const auto store = [&](float* to) {
      for_each_column(group, place, [&](int c, Index at) {
        if (is_regular) store_across(to + at, sums, c);
#pragma unroll
        for (int j = 0; j < kOwnLines; ++j) {
          if (!is_regular && j < count) to[at + j] = sums[j][c];
        }
      });
    };

    if (bias != nullptr) {
      for_each_column(group, place, [&](int c, Index /*at*/) { add(c, bias + place.first_line); });
    }
    if (pre_activation != nullptr) store(pre_activation);
    math::Activations::visit(activation, [&](auto each) {
      for_each_sum([&](int j, int c, SumSet /*bit*/) { sums[j][c] = each.value(sums[j][c]); });
    });
    if (residual != nullptr) {
      for_each_column(group, place, [&](int c, Index at) { add(c, residual + at); });
    }
    store(out);
  }

 private:
  template <class Visit>
  XPUFUSE_DEVICE void for_each_column(const WorkGroup& group, Place place,
                                      const Visit& visit) const {
#pragma unroll
    for (int c = 0; c < kColumnsOfItem; ++c) {
      const int column = place.first_column + tile_column(group, c);
      if (column >= columns || place.first_line >= lines) continue;
      visit(c, (Index{place.slice} * columns + column) * lines + place.first_line);
    }
  }

  static XPUFUSE_DEVICE void store_across(float* to, const LineSums& sums, int c) {
    Vectors::Values vector{};
#pragma unroll
    for (int j = 0; j < kOwnLines; ++j) vector[j] = sums[j][c];
    if constexpr (kOwnLines == 1) {
      *to = vector[0];
    } else {
      Vectors::store({to}, 0, vector);
    }
  }
};

}  // namespace xpufuse::gpu::XPUFUSE_TILES
