#include "product_reference.h"

namespace xpufuse::test::linear_test {
namespace {

class Linear : public OperatorTest {
 protected:
  void check(DType dtype, Index rows, Index in, Index out) {
    SCOPED_TRACE(testing::Message() << rows << " x " << in << " -> " << out);
    const Sample x = random(dtype, {rows, in});
    const Sample weight = random(dtype, {out, in}, false, 0.125);
    const Sample bias = random(dtype, {out});
    const Sample residual = random(dtype, {rows, out});
    const Sample grad = random(dtype, {rows, out});
    const ProductReference expected(x, weight, bias, residual, grad, [&](const auto& visit) {
      for (Index o = 0; o < rows * out; ++o) {
        for (Index k = 0; k < in; ++k) visit(o, o / out * in + k, o % out * in + k);
      }
    });

    const Activation gelu = activation_named("gelu");
    const Tensor z = output(dtype, {rows, out});
    const Tensor y = output(dtype, {rows, out});
    linear_forward(stream(), x.view, weight.view, {bias.view, gelu, residual.view, z}, y);
    expect_close("pre_activation", z, expected.z);
    expect_close("out", y, expected.out);

    const Tensor grad_x = output(dtype, {rows, in});
    const Tensor grad_weight = output(dtype, {out, in});
    const Tensor grad_bias = output(dtype, {out});
    linear_backward(stream(), x.view, weight.view, {grad.view, gelu, z, grad_bias}, grad_x,
                    grad_weight);
    expect_close("grad_x", grad_x, expected.grad_x);
    expect_close("grad_weight", grad_weight, expected.grad_weight);
    expect_close("grad_bias", grad_bias, expected.grad_bias);
  }
};

TEST_P(Linear, MatchesFp64OnRandomShapes) {
  for (const DType dtype : kDTypes) {
    for (int trial = 0; trial < 8; ++trial)
      check(dtype, between(1, 40), between(1, 70), between(4, 70));
  }
}

TEST_P(Linear, MatchesFp64AcrossCacheBlocks) {
  check(DType::float32, 13, 600, 300);
  check(DType::bfloat16, 1100, 19, 35);
  check(DType::float32, 7, 5, 2100);
}

TEST_P(Linear, WritesALargeWeightGradient) { check(DType::float32, 1, 1040, 2051); }

TEST_P(Linear, TakesEmptyDimensions) {
  check(DType::float32, 0, 5, 7);
  check(DType::float32, 5, 0, 7);
  check(DType::float32, 5, 7, 0);
}

TEST_P(Linear, ReadsStridedOperands) {
  // Every second column of x, against a weight that is stored transposed.
  const Sample wide = random(DType::float32, {9, 42});
  const Sample stored = random(DType::float32, {21, 19});
  Tensor x = wide.view;
  x.shape[1] = 21;
  x.strides[1] = 2;
  Values expected(Index{9} * 19);
  for (Index o = 0; o < std::ssize(expected); ++o) {
    for (Index k = 0; k < 21; ++k)
      expected[o] += wide.values[o / 19 * 42 + 2 * k] * stored.values[k * 19 + o % 19];
  }
  const Tensor y = output(DType::float32, {9, 19});
  linear_forward(stream(), x, stored.view.transposed(), {}, y);
  expect_close("out", y, expected);
}

TEST_P(Linear, NamesAMismatch) {
  try {
    linear_forward(stream(), output(DType::float32, {2, 3}), output(DType::float32, {5, 4}), {},
                   output(DType::float32, {2, 5}));
    FAIL() << "nothing was thrown";
  } catch (const std::invalid_argument& error) {
    EXPECT_STREQ(error.what(),
                 "linear: x has 3 features but weight expects 4 (x is float32 [2, 3], weight is "
                 "float32 [5, 4])");
  }
}

TEST_P(Linear, RefusesOutputsThatItWouldOverrun) {
  const Tensor x = output(DType::float32, {2, 3});
  const Tensor weight = output(DType::float32, {5, 3});
  const Tensor y = output(DType::float32, {2, 5});
  EXPECT_THROW(linear_forward(stream(), x, weight, {}, output(DType::float32, {2, 4})),
               std::invalid_argument);
  EXPECT_THROW(linear_forward(stream(), x, weight, {}, output(DType::float16, {2, 5})),
               std::invalid_argument);
  EXPECT_THROW(linear_forward(stream(), x, weight, {.bias = output(DType::float32, {4})}, y),
               std::invalid_argument);
  EXPECT_THROW(linear_backward(stream(), x, weight, {y, activation_named("silu")}, x, {}),
               std::invalid_argument);
  EXPECT_THROW(activation_named("swoosh"), std::invalid_argument);
}

XPUFUSE_ON_EVERY_TARGET(Linear);

}  // namespace
}  // namespace xpufuse::test::linear_test
