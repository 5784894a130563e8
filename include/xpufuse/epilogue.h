// What follows a product or a norm: out = activation(z + bias) + residual.
#pragma once

#include <cstdint>
#include <string_view>

#include "xpufuse/stream.h"
#include "xpufuse/tensor.h"

namespace xpufuse {

enum class Activation : std::uint8_t { none };

// Throws std::invalid_argument, listing the known names, for any other.
Activation activation_named(std::string_view name);

// Every tensor is optional. `residual` and `pre_activation` are laid out like the output.
struct Epilogue {
  Tensor bias{};  // One contiguous value for each index of dimension 1.
  Activation activation = Activation::none;
  Tensor residual{};
  Tensor pre_activation{};  // Receives z + bias, which backward needs.
};

// The gradient that arrives at an epilogue. The residual's gradient is `grad_out` itself.
struct EpilogueGrad {
  Tensor grad_out{};
  Activation activation = Activation::none;
  Tensor pre_activation{};  // Needed with an activation.
  Tensor grad_bias{};       // Optional output, in the dtype of grad_out or float32.
};

Plan plan_epilogue(const Stream& stream, DType dtype, std::int64_t elements);

// For a product that another library made. `z` is [N, C, ...], contiguous or channels-last, and
// may also be `out` or `epilogue.pre_activation`.
void epilogue_forward(const Stream& stream, const Tensor& z, const Epilogue& epilogue,
                      const Tensor& out);

// `grad_z` may be absent, to compute the bias gradient alone.
void epilogue_backward(const Stream& stream, const EpilogueGrad& grad, const Tensor& grad_z);

}  // namespace xpufuse
