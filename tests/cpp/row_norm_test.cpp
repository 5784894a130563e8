#include "xpufuse/row_norm.h"

#include "fixture.h"

namespace xpufuse::test::row_norm_test {
namespace {

constexpr float kEps = 1e-5F;

struct Inputs {
  Sample x, residual, weight, bias, grad, grad_sum;
};

struct Reference {
  Values sum, out, grad_x, grad_weight, grad_bias;

  Reference(const Inputs& in, bool centered)
      : sum(in.x.values),
        out(sum.size()),
        grad_x(sum.size()),
        grad_weight(in.weight.values.size()),
        grad_bias(grad_weight.size()) {
    for (std::size_t i = 0; i < sum.size(); ++i) sum[i] += in.residual.values[i];
    for (Index first = 0; first < std::ssize(sum); first += std::ssize(grad_weight)) {
      add_row(in, first, centered);
    }
  }

  void add_row(const Inputs& in, Index first, bool centered) {
    const Index width = std::ssize(grad_weight);
    const auto mean_of = [&](const auto& term) {
      double total = 0;
      for (Index i = first; i < first + width; ++i) total += term(i);
      return total / static_cast<double>(width);
    };
    const double mean = centered ? mean_of([&](Index i) { return sum[i]; }) : 0;
    const double deviation =
        std::sqrt(mean_of([&](Index i) { return std::pow(sum[i] - mean, 2); }) + kEps);
    const auto normalized = [&](Index i) { return (sum[i] - mean) / deviation; };
    const auto weighted = [&](Index i) { return in.grad.values[i] * in.weight.values[i - first]; };
    const double plain = centered ? mean_of(weighted) : 0;
    const double along = mean_of([&](Index i) { return weighted(i) * normalized(i); });
    for (Index i = first; i < first + width; ++i) {
      out[i] = normalized(i) * in.weight.values[i - first] + in.bias.values[i - first];
      grad_x[i] = (weighted(i) - plain - normalized(i) * along) / deviation + in.grad_sum.values[i];
      grad_weight[i - first] += in.grad.values[i] * normalized(i);
      grad_bias[i - first] += in.grad.values[i];
    }
  }
};

class RowNormTest : public OperatorTest {
 protected:
  void check(DType dtype, Index rows, Index width, bool centered, double mean = 0) {
    SCOPED_TRACE(testing::Message() << rows << " x " << width << (centered ? " centered" : ""));
    const double deviation = mean == 0 ? 1 : 0x1p-7;
    Values values = random(dtype, {rows, width}, false, deviation).values;
    for (double& value : values) value += mean;
    const Inputs in{make(dtype, {rows, width}, false, values),
                    random(dtype, {rows, width}, false, deviation),
                    random(dtype, {width}),
                    random(DType::float32, {width}, false, centered ? 1 : 0),
                    random(dtype, {rows, width}),
                    random(dtype, {rows, width})};
    const Reference expected(in, centered);

    const Tensor stats = output(DType::float32, {rows, kRowNormStats});
    RowNorm norm{in.x.view, in.weight.view, centered ? in.bias.view : Tensor{},
                 width,     centered,       stats};
    const Tensor sum = output(dtype, {rows, width});
    const Tensor out = output(dtype, {rows, width});
    row_norm_forward(stream(), norm, kEps, in.residual.view, sum, out);
    expect_close("sum", sum, expected.sum);
    expect_close("out", out, expected.out);

    norm.x = sum;
    const Tensor again = output(dtype, {rows, width});
    row_norm_forward(stream(), norm, kEps, {}, {}, again);
    expect_close("out without a residual", again, expected.out);

    const RowNormGrads grads{output(dtype, {rows, width}), output(DType::float32, {rows, width}),
                             output(DType::float32, {width}),
                             centered ? output(dtype, {width}) : Tensor{}};
    row_norm_backward(stream(), norm, in.grad.view, in.grad_sum.view, grads);
    expect_close("grad_x", grads.x, expected.grad_x);
    expect_close("grad_residual", grads.residual, expected.grad_x);
    expect_close("grad_weight", grads.weight, expected.grad_weight);
    if (centered) expect_close("grad_bias", grads.bias, expected.grad_bias);
  }
};

TEST_P(RowNormTest, MatchesFp64OnRandomShapes) {
  for (const DType dtype : kDTypes) {
    for (const Index unit : {1, 4}) {
      for (const bool centered : {false, true}) {
        check(dtype, between(1, 70), unit * between(5, 70), centered);
      }
    }
  }
}

TEST_P(RowNormTest, KeepsItsAccuracyFarFromZeroAtAnyWidth) {
  for (const Index width : {768, 1031, 8200}) check(DType::float32, 3, width, true, 100);
}

TEST_P(RowNormTest, TakesAnEmptyBatch) { check(DType::float32, 0, 12, true); }

TEST_P(RowNormTest, RefusesWhatDoesNotFit) {
  const Tensor x = output(DType::float32, {2, 6});
  const Tensor out = output(DType::float32, {2, 6});
  const auto refuses = [&](const RowNorm& norm, const Tensor& sum) {
    EXPECT_THROW(row_norm_forward(stream(), norm, kEps, {}, sum, out), std::invalid_argument);
  };
  refuses({.x = x, .width = 5}, {});
  refuses({.x = x, .weight = output(DType::float32, {5}), .width = 6}, {});
  refuses({.x = x, .width = 6, .stats = output(DType::float32, {1, kRowNormStats})}, {});
  refuses({.x = x, .width = 6}, x);
}

XPUFUSE_ON_EVERY_TARGET(RowNormTest);

}  // namespace
}  // namespace xpufuse::test::row_norm_test
