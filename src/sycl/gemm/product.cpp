#include "sycl/gemm/product.h"

#include <algorithm>
#include <stdexcept>

#include "common/backend.h"
#include "common/checks.h"
#include "common/workspace.h"
#include "sycl/device/context.h"
#include "sycl/gemm/gather.h"
#include "sycl/gemm/onednn.h"
#include "xpufuse/epilogue.h"

namespace xpufuse::xpu {
namespace {

// What oneDNN's GPU kernels need of every address.
bool is_aligned(const Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.data) % 64 == 0;
}

bool is_dense(const Tensor& tensor) { return tensor.is_contiguous() || tensor.is_channels_last(); }

// Whole rows or whole columns, which may have gaps between them but do not overlap.
bool is_pitched(const Tensor& matrix) {
  const auto has_rows = [](const Tensor& each) {
    return each.strides[1] == 1 && each.strides[0] >= each.shape[1];
  };
  return matrix.shape[0] > 1 && matrix.shape[1] > 1 &&
         (has_rows(matrix) || has_rows(matrix.transposed()));
}

Tensor as_one_row(const Tensor& dense) {
  return Tensor::contiguous(dense.data, dense.dtype, {1, dense.numel()});
}

// The tensor itself where oneDNN can address it, and otherwise a dense one in workspace.
TemporaryTensor addressable(const Stream& stream, const Tensor& tensor, bool is_read) {
  const bool dense = is_dense(tensor);
  if (is_aligned(tensor) && (dense || is_pitched(tensor))) return {tensor};
  if (tensor.numel() * size_of(tensor.dtype) > kMostScratchBytes) {
    throw std::runtime_error("oneDNN needs a copy of " + describe(tensor) + ", which is over 4 GB");
  }
  auto copy = TemporaryTensor::like(stream, tensor, dense && !tensor.is_contiguous());
  if (is_read) gather(stream, dense ? as_one_row(tensor) : tensor, copy.view.data);
  return copy;
}

bool sums_no_terms(const Product& product) {
  return product.tensors[Product::kX].numel() == 0 ||
         product.tensors[Product::kWeight].numel() == 0 ||
         product.tensors[Product::kY].numel() == 0;
}

// Returns whether the activation and the residual were applied too.
bool run_primitive(const Stream& stream, Product product) {
  const Tensor result = product.tensors[product.result()];
  std::array<TemporaryTensor, Product::kRoles> operands;
  for (int role = 0; role < Product::kRoles; ++role) {
    if (!product.tensors[role]) continue;
    const bool is_read = role != product.result() || product.adds_to_y;
    operands[role] = addressable(stream, product.tensors[role], is_read);
    product.tensors[role] = operands[role].view;
  }
  const bool finished = Context::of(stream).onednn->primitives().run(stream, product);
  const Tensor& written = product.tensors[product.result()];
  if (written.data != result.data) gather(stream, as_one_row(written), result.data);
  return finished;
}

}  // namespace

Plan plan_product(const Stream& stream, std::initializer_list<std::int64_t> elements) {
  if (const char* objection = Context::of(stream).onednn->objection()) return {nullptr, objection};
  // Any operand may have to be copied, and perhaps widened to fp32.
  if (std::max(elements) > kMostScratchBytes / size_of(DType::float32)) {
    return {nullptr, "a copy of an operand could need over 4 GB"};
  }
  return {"onednn", nullptr};
}

void multiply(const Stream& stream, Product product, const Epilogue& epilogue) {
  const Tensor out = product.tensors[product.result()];
  if (out.numel() == 0 || (product.adds_to_y && sums_no_terms(product))) return;
  if (sums_no_terms(product)) {
    fill_with_zeros(stream, out);
    if (product.result() == Product::kY)
      XPUFUSE_KERNEL(epilogue_forward)(stream, out, epilogue, out);
    return;
  }

  // No post-op keeps the value before the activation, so in training the primitive stops there.
  product.tensors[Product::kBias] = epilogue.bias;
  const Epilogue rest{.activation = epilogue.activation, .residual = epilogue.residual};
  if (epilogue.pre_activation) {
    product.tensors[Product::kY] = epilogue.pre_activation;
    run_primitive(stream, product);
    XPUFUSE_KERNEL(epilogue_forward)(stream, epilogue.pre_activation, rest, out);
    return;
  }

  product.activation = epilogue.activation;
  product.tensors[Product::kResidual] = epilogue.residual;
  if (!run_primitive(stream, product)) XPUFUSE_KERNEL(epilogue_forward)(stream, out, rest, out);
}

}  // namespace xpufuse::xpu
