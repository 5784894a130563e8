// One pass of a matmul or a convolution, which oneDNN computes.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

#include "xpufuse/conv2d.h"

namespace xpufuse::xpu {

// Arc refuses a larger allocation, however much memory is free.
inline constexpr std::int64_t kMostScratchBytes = 4'000'000'000;

enum class Pass : std::uint8_t { matmul, convolution, input_gradient, weight_gradient };

// y = activation(x ⋆ weight + bias) + residual, or a gradient in the place of x or weight, from
// that of y in the place of y. For a matmul, weight is [in, out].
struct Product {
  enum Role : std::uint8_t { kX, kWeight, kY, kBias, kResidual, kRoles };

  Pass pass;
  std::array<Tensor, kRoles> tensors;
  Conv2dGeometry geometry{};
  Activation activation = Activation::none;
  // For a matmul without an epilogue, whose y may also be fp32 where the operands are not.
  bool adds_to_y = false;

  [[nodiscard]] Role result() const {
    if (pass == Pass::input_gradient) return kX;
    return pass == Pass::weight_gradient ? kWeight : kY;
  }
};

// Queues a product of x, weight and y alone, and then the epilogue on y.
void multiply(const Stream& stream, Product product, const Epilogue& epilogue = {});

// For operands of these sizes. It has no kernel where oneDNN is missing, and multiply() then
// throws.
Plan plan_product(const Stream& stream, std::initializer_list<std::int64_t> elements);

}  // namespace xpufuse::xpu
