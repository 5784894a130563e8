// Which kernel takes a quantized product.
#include "common/quantized.h"
#include "common/workspace.h"
#include "cuda/quantized/plan.h"
#include "cuda/quantized/quantized_linear.h"
#include "gpu/device/backend.h"
#include "gpu/quantized/quantized_linear.h"
#include "xpufuse/epilogue.h"
#include "xpufuse/gated.h"

namespace xpufuse::gpu {
namespace {

// Decoding reads the weight again for every eight rows.
constexpr int kMostInt4Rows = 24;

void multiply_then_finish(const Stream& stream, const Tensor& x, const QuantizedProduct& product) {
  const Epilogue& epilogue = product.epilogue;
  TemporaryTensor z{epilogue.pre_activation ? epilogue.pre_activation : product.out};
  if (z.view.data == epilogue.residual.data) z = TemporaryTensor::like(stream, z.view, false);
  cuda::multiply_quantized(stream, x, product, z.view);
  const Epilogue rest{.activation = epilogue.activation, .residual = epilogue.residual};
  if (rest.activation != Activation::none || rest.residual || epilogue.pre_activation) {
    XPUFUSE_KERNEL(epilogue_forward)(stream, z.view, rest, product.out);
  }
}

void multiply_gated(const Stream& stream, const Tensor& x, const QuantizedProduct& gate,
                    const QuantizedProduct& up) {
  const auto spare = TemporaryTensor::like(stream, up.out, false);
  cuda::multiply_quantized(stream, x, gate, gate.out);
  cuda::multiply_quantized(stream, x, up, spare.view);
  XPUFUSE_KERNEL(gate_forward)(stream, {gate.out, spare.view, gate.epilogue.activation}, gate.out);
}

void quantized_products(const Stream& stream, const Tensor& x,
                        std::span<const QuantizedProduct> products, bool gated) {
  const Index rows = x.shape[0];
  const auto suits = [&](const QuantizedProduct& each) {
    const QuantizedMatrix& weight = each.weight;
    return cuda::has_tensor_core_kernel(stream,
                                        {x.dtype, weight.kind, rows, weight.columns, weight.rows});
  };
  const auto is_int4 = [&](const QuantizedProduct& each) { return cuda::can_decode_int4(x, each); };
  const bool on_tensor_cores = std::ranges::all_of(products, suits);

  if (on_tensor_cores && rows <= kMostInt4Rows && std::ranges::all_of(products, is_int4)) {
    for (const QuantizedProduct& each : products) {
      const bool is_gated = gated && &each != products.data();
      cuda::decode_int4(stream, x, each.weight, DecodedOutput::of(each, is_gated));
    }
  } else if (!on_tensor_cores || rows <= cuda::kMostPlainRows) {
    multiply_shared_quantized(stream, x, products, gated);
  } else if (gated) {
    multiply_gated(stream, x, products[0], products[1]);
  } else {
    for (const QuantizedProduct& each : products) multiply_then_finish(stream, x, each);
  }
}
XPUFUSE_REGISTER(quantized_products);

}  // namespace
}  // namespace xpufuse::gpu
