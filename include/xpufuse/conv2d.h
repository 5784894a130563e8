// out = epilogue(x ⋆ weight), with x [N, C, H, W] and weight [K, C / groups, R, S].
// Each tensor is contiguous or channels-last.
#pragma once

#include <array>

#include "xpufuse/epilogue.h"

namespace xpufuse {

struct Conv2dGeometry {
  using Pair = std::array<std::int64_t, 2>;  // Height, width.
  Pair stride{1, 1};
  Pair padding{0, 0};
  Pair dilation{1, 1};
  std::int64_t groups = 1;
};

struct Conv2dProblem {
  using Shape = std::array<std::int64_t, 4>;
  DType dtype = DType::float32;
  Shape x{};
  Shape weight{};
  Conv2dGeometry geometry{};
  bool channels_last = true;

  static Conv2dProblem of(const Tensor& x, const Tensor& weight, const Conv2dGeometry& geometry);
  [[nodiscard]] Shape out() const;
};

Plan plan_conv2d(const Stream& stream, const Conv2dProblem& problem);

// Both throw std::invalid_argument for a problem whose plan has no kernel.
void conv2d_forward(const Stream& stream, const Tensor& x, const Tensor& weight,
                    const Conv2dGeometry& geometry, const Epilogue& epilogue, const Tensor& out);

// Either gradient may be absent.
void conv2d_backward(const Stream& stream, const Tensor& x, const Tensor& weight,
                     const Conv2dGeometry& geometry, const EpilogueGrad& grad, const Tensor& grad_x,
                     const Tensor& grad_weight);

}  // namespace xpufuse
