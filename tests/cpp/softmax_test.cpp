#include "xpufuse/softmax.h"

#include "fixture.h"

namespace xpufuse::test::softmax_test {
namespace {

constexpr float kScale = 0.75F;

class SoftmaxTest : public OperatorTest {
 protected:
  // The mask has a row for each sample, which its heads share.
  void check(DType dtype, Index samples, Index heads, Index width) {
    SCOPED_TRACE(testing::Message() << samples << " x " << heads << " x " << width);
    const Sample x = random(dtype, {samples, heads, width});
    const Sample mask = random(DType::float32, {samples, 1, width});
    const Sample grad = random(dtype, {samples, heads, width});

    Values shares(x.values.size());
    Values of_scores(shares.size());
    Values of_x(shares.size());
    for (Index row = 0; row < samples * heads; ++row) {
      double total = 0;
      double weighted = 0;
      for (Index i = row * width; i < (row + 1) * width; ++i) {
        shares[i] = std::exp(x.values[i] * kScale + mask.values[row / heads * width + i % width]);
        total += shares[i];
        weighted += shares[i] * grad.values[i];
      }
      for (Index i = row * width; i < (row + 1) * width; ++i) {
        shares[i] /= total;
        of_scores[i] = shares[i] * (grad.values[i] - weighted / total);
        of_x[i] = of_scores[i] * kScale;
      }
    }

    const Tensor out = output(dtype, {samples, heads, width});
    softmax_forward(stream(), x.view, kScale, mask.view, out);
    expect_close("out", out, shares);
    const Tensor grad_x = output(dtype, {samples, heads, width});
    const Tensor grad_scores = output(dtype, {samples, heads, width});
    softmax_backward(stream(), out, kScale, grad.view, grad_x, grad_scores);
    expect_close("grad_x", grad_x, of_x);
    expect_close("grad_scores", grad_scores, of_scores);
  }
};

TEST_P(SoftmaxTest, MatchesFp64OnRandomShapes) {
  for (const DType dtype : kDTypes) {
    for (const Index unit : {1, 1, 4, 4}) {
      check(dtype, between(1, 5), between(1, 9), unit * between(3, 70));
    }
  }
}

TEST_P(SoftmaxTest, TakesWideRowsAndNone) {
  for (const Index width : {1031, 8200}) check(DType::float32, 2, 2, width);
  check(DType::float32, 0, 2, 12);
}

TEST_P(SoftmaxTest, RefusesAMaskThatDoesNotBroadcast) {
  const Tensor x = output(DType::float32, {3, 6});
  for (const Tensor& mask : {output(DType::float32, {2, 6}), output(DType::float32, {3, 1})}) {
    EXPECT_THROW(softmax_forward(stream(), x, 1, mask, x), std::invalid_argument);
  }
}

XPUFUSE_ON_EVERY_TARGET(SoftmaxTest);

}  // namespace
}  // namespace xpufuse::test::softmax_test
