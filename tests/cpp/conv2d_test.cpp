#include "product_reference.h"

namespace xpufuse::test::conv2d_test {
namespace {

constexpr double kWinogradBound = 5e-6;

struct Shape {
  Index samples, in, out, height, width, taps, padding, stride = 1;
  bool depthwise = false;
};

class Conv2d : public OperatorTest {
 protected:
  void check(DType dtype, const Shape& shape, bool channels_last) {
    const Index n = shape.samples;
    const Index c = shape.in;
    const Index k = shape.out;
    const Index taps = shape.taps;
    const Index depth = shape.depthwise ? 1 : c;
    const Index down = (shape.height + 2 * shape.padding - taps) / shape.stride + 1;
    const Index across = (shape.width + 2 * shape.padding - taps) / shape.stride + 1;
    SCOPED_TRACE(testing::Message()
                 << n << " x " << c << " -> " << k << " at " << down << " x " << across);
    const Sample x = random(dtype, {n, c, shape.height, shape.width}, channels_last);
    const Sample weight = random(dtype, {k, depth, taps, taps}, channels_last, 0.0625);
    const Sample bias = random(dtype, {k});
    const Sample residual = random(dtype, {n, k, down, across}, channels_last);
    const Sample grad = random(dtype, {n, k, down, across}, channels_last);
    const ProductReference expected(x, weight, bias, residual, grad, [&](const auto& visit) {
      for (Index o = 0; o < n * k * down * across; ++o) {
        const Index image = o / (down * across);
        for (Index tap = 0; tap < taps * taps; ++tap) {
          const Index row = o / across % down * shape.stride + tap / taps - shape.padding;
          const Index column = o % across * shape.stride + tap % taps - shape.padding;
          if (row < 0 || row >= shape.height || column < 0 || column >= shape.width) continue;
          for (Index each = 0; each < depth; ++each) {
            const Index channel = shape.depthwise ? image % k : each;
            visit(o, ((image / k * c + channel) * shape.height + row) * shape.width + column,
                  (image % k * depth + each) * taps * taps + tap);
          }
        }
      }
    });

    const Activation gelu = activation_named("gelu");
    const Conv2dGeometry geometry{{shape.stride, shape.stride},
                                  {shape.padding, shape.padding},
                                  {1, 1},
                                  shape.depthwise ? c : 1};
    const Tensor z = output(dtype, {n, k, down, across}, channels_last);
    const Tensor y = output(dtype, {n, k, down, across}, channels_last);
    conv2d_forward(stream(), x.view, weight.view, geometry, {bias.view, gelu, residual.view, z}, y);
    expect_close("pre_activation", z, expected.z, kWinogradBound);
    expect_close("out", y, expected.out, kWinogradBound);

    const Tensor grad_x = output(dtype, {n, c, shape.height, shape.width}, channels_last);
    const Tensor grad_weight = output(dtype, {k, depth, taps, taps}, channels_last);
    const Tensor grad_bias = output(dtype, {k});
    conv2d_backward(stream(), x.view, weight.view, geometry, {grad.view, gelu, z, grad_bias},
                    grad_x, grad_weight);
    expect_close("grad_x", grad_x, expected.grad_x, kWinogradBound);
    expect_close("grad_weight", grad_weight, expected.grad_weight, kWinogradBound);
    expect_close("grad_bias", grad_bias, expected.grad_bias, kWinogradBound);
  }
};

TEST_P(Conv2d, MatchesFp64OnRandomShapes) {
  for (const DType dtype : kDTypes) {
    for (int trial = 0; trial < 8; ++trial) {
      const Index taps = trial < 6 ? 3 : 1;
      check(dtype,
            {between(1, 2), between(1, 35), between(4, 35), between(3, 10), between(3, 10), taps,
             taps == 3 ? between(0, 3) : 0},
            trial % 2 == 0);
    }
  }
}

TEST_P(Conv2d, MatchesFp64WithStrides) {
  for (const DType dtype : kDTypes) {
    for (const Index taps : {1, 3, 7}) {
      check(dtype,
            {2, between(1, 20), between(4, 20), between(7, 12), between(7, 12), taps, taps / 2, 2},
            true);
    }
  }
}

TEST_P(Conv2d, MatchesFp64Depthwise) {
  for (const DType dtype : kDTypes) {
    check(dtype, {2, 117, 117, 5, 6, 3, 1, 1, true}, true);
    check(dtype, {3, 5, 5, 19, 18, 5, 2, 2, true}, false);
  }
}

TEST_P(Conv2d, MatchesFp64WithManyTiles) {
  check(DType::float32, {3, 3, 5, 50, 47, 3, 1}, true);
  check(DType::float16, {3, 3, 5, 50, 47, 3, 1}, true);
}

TEST_P(Conv2d, MatchesFp64WithManyChannels) {
  check(DType::float32, {1, 256, 101, 6, 6, 3, 1}, true);
}

TEST_P(Conv2d, MatchesFp64WithAWeightLargerThanItsPatches) {
  check(DType::float32, {2, 121, 123, 2, 1, 3, 1}, false);
  check(DType::float32, {2, 121, 123, 1, 2, 3, 1}, true);
  check(DType::bfloat16, {1, 121, 123, 3, 2, 3, 1, 2}, false);
}

TEST_P(Conv2d, TakesAnEmptyBatch) { check(DType::float32, {0, 3, 5, 6, 6, 3, 1}, true); }

TEST_P(Conv2d, RefusesShapesThatDoNotFit) {
  const Tensor x = output(DType::float32, {1, 3, 8, 8});
  const Tensor weight = output(DType::float32, {4, 3, 3, 3});
  const Tensor y = output(DType::float32, {1, 4, 6, 6});
  EXPECT_THROW(conv2d_forward(stream(), x, weight, {.padding = {1, 1}}, {}, y),
               std::invalid_argument);
  EXPECT_THROW(conv2d_forward(stream(), x, weight, {.stride = {0, 1}}, {}, y),
               std::invalid_argument);
  EXPECT_THROW(conv2d_forward(stream(), x, output(DType::float32, {4, 2, 3, 3}), {}, {}, y),
               std::invalid_argument);
}

XPUFUSE_ON_EVERY_TARGET(Conv2d);

}  // namespace
}  // namespace xpufuse::test::conv2d_test
