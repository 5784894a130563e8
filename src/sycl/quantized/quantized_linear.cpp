#include "gpu/quantized/quantized_linear.h"

#include "common/quantized.h"
#include "gpu/device/backend.h"
#include "xpufuse/quantized_linear.h"

namespace xpufuse::gpu {
namespace {

Plan plan_quantized_linear(const Stream& stream, const QuantizedProblem& problem) {
  return plan_shared_quantized(stream, problem);
}
XPUFUSE_REGISTER(plan_quantized_linear);

void quantized_products(const Stream& stream, const Tensor& x,
                        std::span<const QuantizedProduct> products, bool gated) {
  multiply_shared_quantized(stream, x, products, gated);
}
XPUFUSE_REGISTER(quantized_products);

}  // namespace
}  // namespace xpufuse::gpu
