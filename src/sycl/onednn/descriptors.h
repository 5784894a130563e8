// A product in oneDNN's terms.
#pragma once

#include <oneapi/dnnl/dnnl.hpp>

#include "sycl/gemm/product.h"
#include "xpufuse/sycl.h"

namespace xpufuse::xpu {

// By role. That of an absent tensor is empty.
using Descriptors = std::array<dnnl::memory::desc, Product::kRoles>;

// One way to put a product to oneDNN.
struct Form {
  DType dtype;
  bool post_ops;       // For the activation and the residual.
  bool packed_weight;  // In a layout of oneDNN's choice.
};

// The tensors as they lie in memory.
Descriptors actual_descriptors(const Product& product);

// Empty if oneDNN has no implementation of that form.
dnnl::primitive_desc describe_primitive(const dnnl::engine& engine, const Options& options,
                                        const Product& product, const Form& form);

// The number under which the primitive takes a tensor.
int argument_id(const Product& product, Product::Role role);

}  // namespace xpufuse::xpu
