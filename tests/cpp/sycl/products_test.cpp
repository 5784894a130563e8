// The ways into oneDNN that the operator tests do not take.
#include "product_reference.h"

namespace xpufuse::test {
namespace {

constexpr Index kRows = 9;
constexpr Index kIn = 21;
constexpr Index kOut = 19;

class SyclProducts : public OperatorTest {
 protected:
  // The same values, one element past an aligned address.
  Sample unaligned(const Sample& sample) {
    Values shifted = sample.values;
    shifted.insert(shifted.begin(), NAN);
    const DType dtype = sample.view.dtype;
    auto* memory =
        static_cast<std::byte*>(make(dtype, {std::ssize(shifted)}, false, shifted).view.data);
    return {sample.view.dense_like(memory + size_of(dtype), false), sample.values};
  }

  static ProductReference reference(const Sample& x, const Sample& weight, const Sample& bias,
                                    const Sample& residual) {
    return {x, weight, bias, residual, residual, [](const auto& visit) {
              for (Index o = 0; o < kRows * kOut; ++o) {
                for (Index k = 0; k < kIn; ++k) visit(o, o / kOut * kIn + k, o % kOut * kIn + k);
              }
            }};
  }
};

TEST_P(SyclProducts, FusesTheEpilogueOverUnalignedTensors) {
  for (const DType dtype : kDTypes) {
    const Sample x = unaligned(random(dtype, {kRows, kIn}));
    const Sample weight = unaligned(random(dtype, {kOut, kIn}, false, 0.125));
    const Sample bias = unaligned(random(dtype, {kOut}));
    const Sample residual = unaligned(random(dtype, {kRows, kOut}));
    const Tensor y = unaligned(random(dtype, {kRows, kOut})).view;
    linear_forward(stream(), x.view, weight.view,
                   {bias.view, activation_named("gelu"), residual.view}, y);
    expect_close("out", y, reference(x, weight, bias, residual).out);
  }
}

TEST_P(SyclProducts, ReadsRowsWithGapsAndRowsThatOverlap) {
  const Sample storage = random(DType::float32, {kRows, 32});
  const Sample weight = random(DType::float32, {kOut, kIn});
  const Sample bias = random(DType::float32, {kOut});
  for (const Index pitch : {32, 2, 0}) {
    Sample x{Tensor::contiguous(storage.view.data, DType::float32, {kRows, kIn}), {}};
    x.view.strides[0] = pitch;
    for (Index i = 0; i < kRows * kIn; ++i) {
      x.values.push_back(storage.values[i / kIn * pitch + i % kIn]);
    }
    const Sample y = random(DType::float32, {kRows, kOut});
    linear_forward(stream(), x.view, weight.view, {.bias = bias.view}, y.view);
    expect_close("out", y.view, reference(x, weight, bias, y).z);
  }
}

TEST_P(SyclProducts, DeclinesWhatCouldNeedOver4GB) {
  EXPECT_NE(plan_linear(stream(), {DType::bfloat16, 1'000'000, 1000, 10}).kernel, nullptr);
  EXPECT_EQ(plan_linear(stream(), {DType::bfloat16, 1'000'001, 1000, 10}).kernel, nullptr);
  EXPECT_EQ(plan_linear(stream(), {DType::float32, 1'000'001, 10, 1000}).kernel, nullptr);
  const Conv2dProblem large{DType::float32, {4096, 3, 128, 128}, {64, 3, 3, 3}};
  EXPECT_EQ(plan_conv2d(stream(), large).kernel, nullptr);
}

XPUFUSE_ON_EVERY_TARGET(SyclProducts);

}  // namespace
}  // namespace xpufuse::test
