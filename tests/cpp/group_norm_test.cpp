#include "fixture.h"

namespace xpufuse::test::group_norm_test {
namespace {

constexpr float kEps = 1e-5F;

struct Inputs {
  Sample x, weight, bias, shift, residual, grad;
};

// GELU(group_norm(x) · weight + bias + shift) + residual, and its gradients.
struct Reference {
  Values out, grad_x, grad_weight, grad_bias, grad_shift;

  Reference(const Inputs& in, Index group_size)
      : out(in.x.values.size()),
        grad_x(out.size()),
        grad_weight(in.weight.values.size()),
        grad_bias(grad_weight.size()),
        grad_shift(in.shift.values.size()) {
    for (Index first = 0; first < std::ssize(out); first += group_size)
      add_group(in, first, first + group_size);
  }

  void add_group(const Inputs& in, Index first, Index last) {
    const auto mean_of = [&](const auto& term) {
      double sum = 0;
      for (Index i = first; i < last; ++i) sum += term(i);
      return sum / static_cast<double>(last - first);
    };
    const double mean = mean_of([&](Index i) { return in.x.values[i]; });
    const double rstd =
        1 / std::sqrt(mean_of([&](Index i) { return std::pow(in.x.values[i] - mean, 2); }) + kEps);
    const auto normalized = [&](Index i) { return (in.x.values[i] - mean) * rstd; };

    for (Index i = first; i < last; ++i) {
      const Index entry = i / in.x.view.shape[2];
      const Index channel = entry % in.x.view.shape[1];
      const double z = normalized(i) * in.weight.values[channel] + in.bias.values[channel] +
                       in.shift.values[entry];
      const double grad_z = in.grad.values[i] * gelu_slope(z);
      out[i] = gelu(z) + in.residual.values[i];
      grad_weight[channel] += grad_z * normalized(i);
      grad_bias[channel] += grad_z;
      grad_shift[entry] += grad_z;
      grad_x[i] = grad_z * in.weight.values[channel];
    }
    const double plain = mean_of([&](Index i) { return grad_x[i]; });
    const double along = mean_of([&](Index i) { return grad_x[i] * normalized(i); });
    for (Index i = first; i < last; ++i)
      grad_x[i] = (grad_x[i] - plain - normalized(i) * along) * rstd;
  }
};

class GroupNormTest : public OperatorTest {
 protected:
  void check(DType dtype, Index n, Index groups, Index per_group, Index positions,
             bool channels_last, double mean = 0) {
    SCOPED_TRACE(testing::Message()
                 << n << " x " << groups << " x " << per_group << " x " << positions);
    const Index c = groups * per_group;
    Values values = random(dtype, {n, c, positions}, false, mean == 0 ? 1 : 0x1p-7).values;
    for (double& value : values) value += mean;
    const Inputs in{make(dtype, {n, c, positions}, channels_last, values),
                    random(DType::float32, {c}),
                    random(DType::float32, {c}),
                    random(dtype, {n, c}),
                    random(dtype, {n, c, positions}, channels_last),
                    random(dtype, {n, c, positions}, channels_last)};
    const Reference expected(in, per_group * positions);

    const Index kept = per_group * between(0, 1);
    GroupNorm norm{in.x.view,
                   {in.weight.view, in.bias.view, in.shift.view},
                   activation_named("gelu"),
                   output(DType::float32, {n, groups, kGroupNormStats + kept})};
    const Tensor y = output(dtype, {n, c, positions}, channels_last);
    group_norm_forward(stream(), norm, kEps, in.residual.view, y);
    expect_close("out", y, expected.out);

    const Tensor grad_x = output(dtype, {n, c, positions}, channels_last);
    const GroupNormAffine grads{output(DType::float32, {c}), output(DType::float32, {c}),
                                output(dtype, {n, c})};
    if (kept > 0) norm.affine.bias = in.weight.view;
    group_norm_backward(stream(), norm, in.grad.view, grad_x, grads);
    expect_close("grad_x", grad_x, expected.grad_x);
    expect_close("grad_weight", grads.weight, expected.grad_weight);
    expect_close("grad_bias", grads.bias, expected.grad_bias);
    expect_close("grad_shift", grads.shift, expected.grad_shift);
  }
};

TEST_P(GroupNormTest, MatchesFp64OnRandomShapes) {
  for (const DType dtype : kDTypes) {
    for (int trial = 0; trial < 8; ++trial) {
      check(dtype, between(1, 3), between(1, 5), between(3, 11), between(1, 70), trial % 2 == 0);
    }
  }
}

TEST_P(GroupNormTest, KeepsItsAccuracyFarFromZero) {
  for (const bool channels_last : {false, true})
    check(DType::float32, 2, 3, 8, 1500, channels_last, 100);
}

TEST_P(GroupNormTest, TakesAnEmptyBatch) { check(DType::float32, 0, 2, 3, 5, true); }

TEST_P(GroupNormTest, RefusesGroupsThatDoNotDivide) {
  const Tensor x = output(DType::float32, {2, 7, 3});
  const GroupNorm norm{.x = x, .stats = output(DType::float32, {2, 2, kGroupNormStats})};
  EXPECT_THROW(group_norm_forward(stream(), norm, kEps, {}, x), std::invalid_argument);
}

XPUFUSE_ON_EVERY_TARGET(GroupNormTest);

}  // namespace
}  // namespace xpufuse::test::group_norm_test
