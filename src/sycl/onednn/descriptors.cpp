#include "sycl/onednn/descriptors.h"

#include <optional>
#include <string_view>

namespace xpufuse::xpu {
namespace {

using Dims = dnnl::memory::dims;
using enum Product::Role;

dnnl::memory::data_type data_type_of(DType dtype) {
  using enum dnnl::memory::data_type;
  return std::array{f32, bf16, f16}.at(static_cast<int>(dtype));
}

// A convolution's tensors all take the layout of y. Where y fits both, x decides.
bool is_channels_last(const Product& product) {
  const Tensor& y = product.tensors[kY];
  return product.pass != Pass::matmul && y.is_channels_last() &&
         (!y.is_contiguous() || product.tensors[kX].is_channels_last());
}

// A dimension of size 1 may have any stride, but oneDNN recognises layouts by all of them.
Tensor with_usual_strides(const Tensor& tensor, bool prefer_channels_last) {
  const bool channels_last = prefer_channels_last && tensor.is_channels_last();
  if (!channels_last && !tensor.is_contiguous()) {
    return tensor.is_channels_last() ? tensor.dense_like(tensor.data, true) : tensor;
  }
  return tensor.dense_like(tensor.data, channels_last);
}

dnnl::memory::desc descriptor_of(const Product& product, int role, const Tensor& tensor) {
  Dims dims(tensor.shape.begin(), tensor.shape.begin() + tensor.rank);
  Dims strides(tensor.strides.begin(), tensor.strides.begin() + tensor.rank);
  // Grouped filters have the group as a dimension, and a matmul's bias is a row.
  const std::int64_t groups = product.geometry.groups;
  if ((role == kWeight && groups > 1) || (role == kBias && product.pass == Pass::matmul)) {
    dims[0] /= groups;
    strides.insert(strides.begin(), strides[0] * dims[0]);
    dims.insert(dims.begin(), groups);
  }
  return {dims, data_type_of(tensor.dtype), strides};
}

Descriptors wanted_descriptors(const Product& product, const Form& form) {
  Descriptors wanted;
  for (int role = 0; role < Product::kRoles; ++role) {
    Tensor tensor = product.tensors[role];
    if (!tensor) continue;
    tensor = product.pass == Pass::matmul ? with_usual_strides(tensor, false)
                                          : tensor.dense_like(nullptr, is_channels_last(product));
    if (tensor.dtype != DType::float32) tensor.dtype = form.dtype;
    wanted[role] = descriptor_of(product, role, tensor);
  }
  if (form.packed_weight) {
    wanted[kWeight] = {wanted[kWeight].get_dims(), data_type_of(form.dtype),
                       dnnl::memory::format_tag::any};
  }
  return wanted;
}

// ReLU is missing because oneDNN's may turn NaN into zero.
std::optional<dnnl::algorithm> algorithm_of(Activation activation) {
  using enum dnnl::algorithm;
  if (activation == activation_named("gelu")) return eltwise_gelu_erf;
  if (activation == activation_named("gelu_tanh")) return eltwise_gelu_tanh;
  if (activation == activation_named("silu")) return eltwise_swish;
  return std::nullopt;
}

std::optional<dnnl::post_ops> post_ops_of(const Product& product, const Descriptors& tensors) {
  dnnl::post_ops post_ops;
  if (product.activation != Activation::none) {
    const auto algorithm = algorithm_of(product.activation);
    if (!algorithm) return std::nullopt;
    post_ops.append_eltwise(*algorithm, 1, 0);
  }
  if (product.tensors[kResidual]) {
    post_ops.append_binary(dnnl::algorithm::binary_add, tensors[kResidual]);
  }
  return post_ops;
}

constexpr bool kAllowEmpty = true;

// On SYCL's CPU device, this kernel gets a strided weight gradient over a few channels wrong.
bool is_faulty(const dnnl::primitive_desc& weight_gradient, const Product& product) {
  return product.geometry.stride != Conv2dGeometry::Pair{1, 1} &&
         std::string_view(weight_gradient.impl_info_str()) == "jit_1x1:avx2";
}

dnnl::primitive_desc describe_convolution(const dnnl::engine& engine, const Product& product,
                                          const Descriptors& tensors,
                                          const dnnl::primitive_attr& attributes) {
  const auto& [x, weight, y, bias, residual] = tensors;
  const auto dims = [](const Conv2dGeometry::Pair& pair) { return Dims{pair[0], pair[1]}; };
  const Dims stride = dims(product.geometry.stride);
  const Dims padding = dims(product.geometry.padding);
  // oneDNN counts the gap between taps.
  const Dims gaps{product.geometry.dilation[0] - 1, product.geometry.dilation[1] - 1};
  constexpr auto kDirect = dnnl::algorithm::convolution_direct;

  dnnl::convolution_forward::primitive_desc forward(engine, dnnl::prop_kind::forward_training,
                                                    kDirect, x, weight, bias, y, stride, gaps,
                                                    padding, padding, attributes, kAllowEmpty);
  if (!forward || product.pass == Pass::convolution) return forward;
  if (product.pass == Pass::input_gradient) {
    return dnnl::convolution_backward_data::primitive_desc(engine, kDirect, x, weight, y, stride,
                                                           gaps, padding, padding, forward,
                                                           attributes, kAllowEmpty);
  }
  dnnl::convolution_backward_weights::primitive_desc primitive(engine, kDirect, x, weight, y,
                                                               stride, gaps, padding, padding,
                                                               forward, attributes, kAllowEmpty);
  // next_impl() reads `forward` without owning it, so it cannot be left to the caller.
  if (primitive && is_faulty(primitive, product) && !primitive.next_impl()) return {};
  return primitive;
}

}  // namespace

Descriptors actual_descriptors(const Product& product) {
  Descriptors actual;
  for (int role = 0; role < Product::kRoles; ++role) {
    if (const Tensor& tensor = product.tensors[role]) {
      actual[role] =
          descriptor_of(product, role, with_usual_strides(tensor, is_channels_last(product)));
    }
  }
  return actual;
}

dnnl::primitive_desc describe_primitive(const dnnl::engine& engine, const Options& options,
                                        const Product& product, const Form& form) {
  const Descriptors tensors = wanted_descriptors(product, form);
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  attributes.set_deterministic(options.deterministic);
  // Always, since an environment variable sets the default.
  const bool tf32 = options.tf32 && product.tensors[kX].dtype == DType::float32;
  attributes.set_fpmath_mode(tf32 ? dnnl::fpmath_mode::tf32 : dnnl::fpmath_mode::strict);
  if (product.adds_to_y) {
    dnnl::post_ops sum;
    sum.append_sum();
    attributes.set_post_ops(sum);
  } else if (form.post_ops) {
    const auto post_ops = post_ops_of(product, tensors);
    if (!post_ops) return {};
    attributes.set_post_ops(*post_ops);
  }

  if (product.pass != Pass::matmul) {
    return describe_convolution(engine, product, tensors, attributes);
  }
  return dnnl::matmul::primitive_desc(engine, tensors[kX], tensors[kWeight], tensors[kBias],
                                      tensors[kY], attributes, kAllowEmpty);
}

int argument_id(const Product& product, Product::Role role) {
  const bool is_result = role == product.result();
  switch (role) {
    case kX:
      return is_result ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC;
    case kWeight:
      return is_result ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS;
    case kY:
      return is_result ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST;
    case kBias:
      return DNNL_ARG_BIAS;
    default:
      const int position = product.activation == Activation::none ? 0 : 1;
      return DNNL_ARG_ATTR_MULTIPLE_POST_OP(position) | DNNL_ARG_SRC_1;
  }
}

}  // namespace xpufuse::xpu
