#include "fixture.h"

namespace xpufuse::test::batch_norm_test {
namespace {

constexpr float kEps = 1e-5F;
constexpr float kMomentum = 0.25F;

struct Inputs {
  Sample x, weight, bias, skip, mean, variance, grad;
  bool training;
};

// ReLU(batch_norm(x) · weight + bias + skip), its gradients, and the running statistics after it.
struct Reference {
  Values out, grad_x, grad_skip, grad_weight, grad_bias, mean, variance;

  explicit Reference(const Inputs& in)
      : out(in.x.values.size()),
        grad_x(out.size()),
        grad_skip(out.size()),
        mean(in.mean.values),
        variance(in.variance.values) {
    for (Index channel = 0; channel < std::ssize(mean); ++channel) add_channel(in, channel);
  }

  void add_channel(const Inputs& in, Index channel) {
    const auto [samples, channels, positions, unused, also_unused] = in.x.view.shape;
    std::vector<Index> members(samples * positions);
    for (Index each = 0; each < samples * positions; ++each) {
      members[each] = (each / positions * channels + channel) * positions + each % positions;
    }
    const auto count = static_cast<double>(members.size());
    const auto sum_of = [&](const auto& term) {
      double sum = 0;
      for (const Index i : members) sum += term(i);
      return sum;
    };
    double centre = mean[channel];
    double used_variance = variance[channel];
    if (in.training) {
      centre = sum_of([&](Index i) { return in.x.values[i]; }) / count;
      used_variance = sum_of([&](Index i) { return std::pow(in.x.values[i] - centre, 2); }) / count;
      mean[channel] += kMomentum * (centre - mean[channel]);
      variance[channel] += kMomentum * (used_variance * count / (count - 1) - variance[channel]);
    }
    const double rstd = 1 / std::sqrt(used_variance + kEps);
    const double weight = in.weight.values[channel];
    const auto normalized = [&](Index i) { return (in.x.values[i] - centre) * rstd; };

    for (const Index i : members) {
      out[i] = std::max(0.0, normalized(i) * weight + in.bias.values[channel] + in.skip.values[i]);
      grad_skip[i] = out[i] > 0 ? in.grad.values[i] : 0;
    }
    grad_bias.push_back(sum_of([&](Index i) { return grad_skip[i]; }));
    grad_weight.push_back(sum_of([&](Index i) { return grad_skip[i] * normalized(i); }));
    for (const Index i : members) {
      const double through_stats = (grad_bias.back() + normalized(i) * grad_weight.back()) / count;
      grad_x[i] = (grad_skip[i] - (in.training ? through_stats : 0)) * weight * rstd;
    }
  }
};

class BatchNormTest : public OperatorTest {
 protected:
  void check(DType dtype, Index n, Index c, Index positions, bool channels_last, bool training) {
    SCOPED_TRACE(testing::Message() << n << " x " << c << " x " << positions);
    const auto image = [&] { return random(dtype, {n, c, positions}, channels_last); };
    const auto blank = [&] { return output(dtype, {n, c, positions}, channels_last); };
    const auto vector = [&] { return random(DType::float32, {c}); };
    const Sample variance = make(DType::float32, {c}, false, Values(c, 0.75));
    const Inputs in{image(), vector(), vector(), image(), vector(), variance, image(), training};
    const Reference expected(in);

    const Index kept = between(0, 1);
    BatchNorm norm{in.x.view,
                   in.weight.view,
                   in.bias.view,
                   in.skip.view,
                   activation_named("relu"),
                   training,
                   output(DType::float32, {c, kGroupNormStats + kept})};
    const Tensor y = blank();
    batch_norm_forward(stream(), norm, {in.mean.view, variance.view, kMomentum}, kEps, {}, y);
    expect_close("out", y, expected.out);
    expect_close("running_mean", in.mean.view, expected.mean);
    expect_close("running_var", variance.view, expected.variance);

    if (kept > 0) norm.bias = in.weight.view;
    check_backward(norm, in, expected, blank);
    norm.skip = y;
    norm.activation = Activation::none;
    check_backward(norm, in, expected, blank);
  }

  void check_backward(const BatchNorm& norm, const Inputs& in, const Reference& expected,
                      const auto& blank) {
    const Index c = norm.x.shape[1];
    const BatchNormGrads grads{blank(), output(DType::float32, {c}), output(DType::float32, {c}),
                               blank()};
    batch_norm_backward(stream(), norm, in.grad.view, grads);
    expect_close("grad_x", grads.x, expected.grad_x);
    expect_close("grad_weight", grads.weight, expected.grad_weight);
    expect_close("grad_bias", grads.bias, expected.grad_bias);
    expect_close("grad_skip", grads.skip, expected.grad_skip);
    if (norm.activation == Activation::none) return;
    EXPECT_THROW(batch_norm_backward(stream(), norm, in.grad.view, grads, in.grad.view),
                 std::invalid_argument);
  }
};

TEST_P(BatchNormTest, MatchesFp64OnRandomShapes) {
  for (const DType dtype : kDTypes) {
    for (int trial = 0; trial < 6; ++trial) {
      check(dtype, between(2, 5), between(3, 40), between(3, 200), trial % 2 == 0, trial < 4);
    }
  }
}

TEST_P(BatchNormTest, MatchesFp64OverManyRuns) {
  for (const bool channels_last : {false, true})
    check(DType::float32, 3, 8, 5000, channels_last, true);
}

TEST_P(BatchNormTest, RefusesWhatItCannotNormalise) {
  const Tensor x = output(DType::float32, {1, 7});
  BatchNorm norm{.x = x, .stats = output(DType::float32, {7, kGroupNormStats})};
  EXPECT_THROW(batch_norm_forward(stream(), norm, {}, kEps, {}, x), std::invalid_argument);
  norm.training = false;
  EXPECT_THROW(batch_norm_forward(stream(), norm, {}, kEps, {}, x), std::invalid_argument);
}

XPUFUSE_ON_EVERY_TARGET(BatchNormTest);

}  // namespace
}  // namespace xpufuse::test::batch_norm_test
