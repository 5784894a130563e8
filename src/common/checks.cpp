#include "common/checks.h"

#include <algorithm>
#include <stdexcept>

#include "common/program.h"
#include "math/steps.h"

namespace xpufuse {
namespace {

std::span<const std::int64_t> used(const Tensor::Extents& extents, int rank) {
  return std::span(extents).first(rank);
}

std::string list(std::span<const std::int64_t> values) {
  std::string text = "[";
  for (const auto value : values) {
    if (text.size() > 1) text += ", ";
    text += std::to_string(value);
  }
  return text + "]";
}

std::string name_of(DType dtype) {
  constexpr std::array kNames{"float32", "bfloat16", "float16"};
  return kNames.at(static_cast<int>(dtype));
}

std::string with_strides(std::string_view name, const Tensor& tensor) {
  return std::string(name) + " is " + describe(tensor) + " with strides " +
         list(used(tensor.strides, tensor.rank));
}

}  // namespace

std::string describe(const Tensor& tensor) {
  return name_of(tensor.dtype) + " " + list(used(tensor.shape, tensor.rank));
}

Checks::Checks(std::string_view operator_name, const Stream& stream)
    : operator_name_(operator_name) {
  if (stream.backend == nullptr || stream.workspace == nullptr || stream.threads < 1) {
    fail("the stream needs a back end, a workspace allocator and at least one thread");
  }
}

void Checks::fail(const std::string& problem) const {
  throw std::invalid_argument(std::string(operator_name_) + ": " + problem);
}

void Checks::given(std::string_view name, const Tensor& tensor) const {
  if (!tensor || (tensor.data == nullptr && tensor.numel() > 0)) {
    fail(std::string(name) + " is missing");
  }
}

void Checks::rank(std::string_view name, const Tensor& tensor, int least, int most) const {
  given(name, tensor);
  if (tensor.rank < least || tensor.rank > most) {
    fail(std::string(name) + " is " + describe(tensor) + " but must have " + std::to_string(least) +
         (least == most ? "" : " to " + std::to_string(most)) + " dimensions");
  }
}

void Checks::dtype(std::string_view name, const Tensor& tensor, DType expected) const {
  if (tensor && tensor.dtype != expected) {
    fail(std::string(name) + " is " + describe(tensor) + " but must be " + name_of(expected));
  }
}

void Checks::shape(std::string_view name, const Tensor& tensor,
                   std::span<const std::int64_t> expected) const {
  if (!tensor) return;
  given(name, tensor);
  const auto actual = used(tensor.shape, tensor.rank);
  if (!std::ranges::equal(actual, expected)) {
    fail(std::string(name) + " is " + describe(tensor) + " but must be " + list(expected));
  }
}

void Checks::contiguous(std::string_view name, const Tensor& tensor,
                        std::initializer_list<std::int64_t> expected_shape) const {
  shape(name, tensor, expected_shape);
  if (tensor && !tensor.is_contiguous())
    fail(with_strides(name, tensor) + " but must be contiguous");
}

void Checks::floats(std::string_view name, const Tensor& tensor,
                    std::initializer_list<std::int64_t> expected_shape) const {
  dtype(name, tensor, DType::float32);
  contiguous(name, tensor, expected_shape);
}

void Checks::contiguous_like(std::string_view name, const Tensor& tensor,
                             const Tensor& model) const {
  if (!tensor) return;
  shape(name, tensor, used(model.shape, model.rank));
  if (!tensor.is_contiguous()) fail(with_strides(name, tensor) + " but must be contiguous");
}

void Checks::dense_rows(std::string_view name, const Tensor& tensor) const {
  if (tensor.rank < 1 || tensor.numel() == 0 || tensor.width() == 1) return;
  if (tensor.strides[tensor.rank - 1] != 1) {
    fail(with_strides(name, tensor) + " but its last dimension must be dense");
  }
}

Tensor Checks::broadcast_rows(std::string_view name, const Tensor& tensor, const Tensor& model,
                              std::int64_t width) const {
  rank(name, tensor, 1, model.rank);
  dense_rows(name, tensor);
  Tensor expanded{tensor.data, tensor.dtype, model.rank, model.shape, {}};
  expanded.shape[model.rank - 1] = width;
  for (int own = 0; own < tensor.rank; ++own) {
    const int dim = own + model.rank - tensor.rank;
    if (tensor.shape[own] == expanded.shape[dim]) {
      expanded.strides[dim] = tensor.strides[own];
    } else if (tensor.shape[own] != 1 || own == tensor.rank - 1) {
      fail(std::string(name) + " is " + describe(tensor) + " but its rows must broadcast to " +
           list(used(expanded.shape, expanded.rank)));
    }
  }
  return expanded;
}

void Checks::dense(std::string_view name, const Tensor& tensor) const {
  if (tensor && !tensor.is_contiguous() && !tensor.is_channels_last()) {
    fail(with_strides(name, tensor) + " but must be contiguous or channels-last");
  }
}

void Checks::similar(std::string_view name, const Tensor& tensor, const Tensor& model) const {
  dtype(name, tensor, model.dtype);
  shape(name, tensor, used(model.shape, model.rank));
}

void Checks::alike(std::string_view name, const Tensor& tensor, const Tensor& model) const {
  similar(name, tensor, model);
  if (!tensor || tensor.numel() == 0) return;
  for (int dim = 0; dim < model.rank; ++dim) {
    if (model.shape[dim] > 1 && tensor.strides[dim] != model.strides[dim]) {
      fail(with_strides(name, tensor) + " but must have " + list(used(model.strides, model.rank)));
    }
  }
}

void Checks::activation(Activation activation) const {
  if (static_cast<std::size_t>(activation) >= math::Activations::names.size()) {
    fail("there is no activation number " + std::to_string(static_cast<int>(activation)));
  }
}

void Checks::epilogue(const Epilogue& epilogue, const Tensor& out) const {
  dense("out", out);
  activation(epilogue.activation);
  contiguous("bias", epilogue.bias, {out.shape[1]});
  dtype("bias", epilogue.bias, out.dtype);
  alike("residual", epilogue.residual, out);
  alike("pre_activation", epilogue.pre_activation, out);
  if (epilogue.steps.empty() && epilogue.truths.empty()) return;

  if (epilogue.activation != Activation::none || epilogue.residual) {
    fail("with steps, the activation and the residual must be steps too");
  }
  steps(epilogue.steps, out);
  if (!epilogue.steps.empty() && traits_of(epilogue.steps.back()).compares) {
    booleans("truths", epilogue.truths, out);
  } else if (!epilogue.truths.empty()) {
    fail("there are truths, but the last step is not a comparison");
  }
}

void Checks::epilogue(const EpilogueGrad& grad) const {
  dense("grad_out", grad.grad_out);
  activation(grad.activation);
  if (grad.activation != Activation::none) given("pre_activation", grad.pre_activation);
  alike("pre_activation", grad.pre_activation, grad.grad_out);
  contiguous("grad_bias", grad.grad_bias, {grad.grad_out.shape[1]});
  if (grad.grad_bias.dtype != DType::float32)
    dtype("grad_bias", grad.grad_bias, grad.grad_out.dtype);
  if (grad.steps.empty()) return;

  if (grad.activation != Activation::none) fail("with steps, the activation must be a step too");
  steps(grad.steps, grad.grad_out);
  if (traits_of(grad.steps.back()).compares) fail("a comparison has no gradient");
  if (std::ranges::any_of(grad.steps, derivative_reads_value)) {
    given("pre_activation", grad.pre_activation);
  }
  const auto is_summed = [&](const Step& step) {
    return is_broadcast(step.grad_operand, grad.grad_out);
  };
  if (std::ranges::count_if(grad.steps, is_summed) > kMostSummedOperands) {
    fail("at most " + std::to_string(kMostSummedOperands) + " broadcast operands get a gradient");
  }
}

void Checks::booleans(std::string_view name, Booleans booleans, const Tensor& out) const {
  if (std::ssize(booleans) != out.numel()) {
    fail(std::string(name) + " has " + std::to_string(booleans.size()) +
         " elements but the output is " + describe(out));
  }
}

void Checks::operand(std::string_view name, const Tensor& operand, const Tensor& out) const {
  if (!is_broadcast(operand, out)) {
    alike(name, operand, out);
    return;
  }
  dtype(name, operand, out.dtype);
  contiguous(name, operand, {operand.shape[0] == 1 ? 1 : out.shape[0], out.shape[1]});
}

void Checks::steps(std::span<const Step> steps, const Tensor& out) const {
  if (steps.size() > kMostSteps) {
    fail("there are " + std::to_string(steps.size()) + " steps but a kernel takes " +
         std::to_string(kMostSteps));
  }
  for (const Step& step : steps) {
    if (static_cast<std::size_t>(step.operation) >= math::Operations::traits.size()) {
      fail("there is no operation number " + std::to_string(static_cast<int>(step.operation)));
    }
    const auto& traits = traits_of(step);
    const bool masked = !step.mask.empty();
    if (traits.compares && &step != &steps.back()) fail("a comparison must be the last step");
    if ((step.operand || step.grad_operand) && (masked || !traits.is_binary)) {
      fail(std::string(traits.name) + (masked ? " with a mask" : "") + " takes no operand");
    }
    if (masked) booleans("mask", step.mask, out);
    operand("operand", step.operand, out);
    operand("grad_operand", step.grad_operand, out);
    if (step.operand) similar("grad_operand", step.grad_operand, step.operand);
  }
}

}  // namespace xpufuse
