#include "fixture.h"

namespace xpufuse::test::steps_test {
namespace {

Step step(std::string_view name, const Tensor& operand = {}, const Tensor& grad_operand = {}) {
  return {.operation = operation_named(name), .operand = operand, .grad_operand = grad_operand};
}

class Steps : public OperatorTest {
 protected:
  // out = tanh((z + bias) · gate + skip) · scale, with a gate for each sample and channel.
  void check(DType dtype, Index samples, Index channels, Index positions, bool channels_last) {
    SCOPED_TRACE(testing::Message() << samples << " x " << channels << " x " << positions);
    const auto whole = {samples, channels, positions};
    const Sample z = random(dtype, whole, channels_last, 0.5);
    const Sample skip = random(dtype, whole, channels_last, 0.5);
    const Sample grad = random(dtype, whole, channels_last);
    const Sample bias = random(dtype, {channels}, false, 0.5);
    const Sample gate = random(dtype, {samples, channels}, false, 0.5);
    const Sample scale = random(dtype, {1, channels});

    Values out(z.values.size());
    Values grad_z = out;
    Values grad_skip = out;
    Values grad_gate(samples * channels);
    Values grad_scale(channels);
    Values grad_bias(channels);
    for (Index i = 0; i < std::ssize(out); ++i) {
      const Index plane = i / positions;
      const Index c = plane % channels;
      const double biased = z.values[i] + bias.values[c];
      const double squashed = std::tanh(biased * gate.values[plane] + skip.values[i]);
      out[i] = squashed * scale.values[c];
      grad_skip[i] = grad.values[i] * scale.values[c] * (1 - squashed * squashed);
      grad_z[i] = grad_skip[i] * gate.values[plane];
      grad_scale[c] += grad.values[i] * squashed;
      grad_gate[plane] += grad_skip[i] * biased;
      grad_bias[c] += grad_z[i];
    }

    const std::array steps{step("mul", gate.view, output(dtype, {samples, channels})),
                           step("add", skip.view, output(dtype, whole, channels_last)),
                           step("tanh"), step("mul", scale.view, output(dtype, {1, channels}))};
    const Tensor saved = output(dtype, whole, channels_last);
    const Tensor result = output(dtype, whole, channels_last);
    epilogue_forward(stream(), z.view, {.bias = bias.view, .pre_activation = saved, .steps = steps},
                     result);
    expect_close("out", result, out);

    const Tensor bias_sums = output(dtype, {channels});
    epilogue_backward(
        stream(),
        {.grad_out = grad.view, .pre_activation = saved, .grad_bias = bias_sums, .steps = steps},
        result);
    expect_close("grad_z", result, grad_z);
    expect_close("grad_bias", bias_sums, grad_bias);
    expect_close("grad_gate", steps[0].grad_operand, grad_gate);
    expect_close("grad_skip", steps[1].grad_operand, grad_skip);
    expect_close("grad_scale", steps[3].grad_operand, grad_scale);
  }

  // As bytes of a tensor that the fixture frees.
  Booleans booleans(Index count) {
    return {static_cast<std::uint8_t*>(output(DType::float16, {count / 2}).data),
            static_cast<std::size_t>(count)};
  }
};

TEST_P(Steps, MatchFp64InBothLayouts) {
  for (const bool channels_last : {false, true}) {
    for (const DType dtype : kDTypes) {
      check(dtype, between(1, 3), between(5, 30), between(2, 40), channels_last);
      check(dtype, 2, 4 * between(2, 6), 4 * between(1, 9), channels_last);
    }
    check(DType::float32, 2, 12, 1500, channels_last);
    check(DType::float32, 0, 5, 3, channels_last);
    check(DType::float32, 2, 5, 0, channels_last);
  }
}

TEST_P(Steps, AComparisonCanServeAsAMask) {
  const Sample x = random(DType::float32, {6, 20});
  const Tensor out = output(DType::float32, {6, 20});
  const Booleans mask = booleans(120);
  const std::array compare{Step{.operation = operation_named("gt"), .first = 0.5F}};
  epilogue_forward(stream(), x.view, {.steps = compare, .truths = mask}, x.view);
  const std::array keep{Step{.operation = operation_named("mul"), .first = 2, .mask = mask}};
  epilogue_forward(stream(), x.view, {.steps = keep}, out);

  Values expected = x.values;
  for (double& value : expected) value = value > 0.5 ? 2 * value : 0;
  expect_close("out", out, expected, 0);
}

TEST_P(Steps, FollowAProductWhoseWeightIsTransposed) {
  constexpr Index kRows = 9;
  constexpr Index kIn = 11;
  constexpr Index kOut = 21;
  const Sample x = random(DType::float32, {kRows, kIn});
  const Sample stored = random(DType::float32, {kIn, kOut});
  const Sample scale = random(DType::float32, {1, kOut});
  const Sample grad = random(DType::float32, {kRows, kOut});
  Values out(grad.values.size());
  Values grad_stored(stored.values.size());
  for (Index o = 0; o < std::ssize(out); ++o) {
    const Index row = o / kOut * kIn;
    const Index column = o % kOut;
    double z = 0;
    for (Index k = 0; k < kIn; ++k) z += x.values[row + k] * stored.values[k * kOut + column];
    out[o] = z * z * scale.values[column];
    for (Index k = 0; k < kIn; ++k) {
      grad_stored[k * kOut + column] +=
          grad.values[o] * scale.values[column] * 2 * z * x.values[row + k];
    }
  }

  const std::array steps{step("square"), step("mul", scale.view)};
  const Tensor z = output(DType::float32, {kRows, kOut});
  const Tensor y = output(DType::float32, {kRows, kOut});
  const Tensor weight = stored.view.transposed();
  linear_forward(stream(), x.view, weight, {.pre_activation = z, .steps = steps}, y);
  expect_close("out", y, out);
  const Tensor result = output(DType::float32, {kIn, kOut});
  linear_backward(stream(), x.view, weight,
                  {.grad_out = grad.view, .pre_activation = z, .steps = steps}, {},
                  result.transposed());
  expect_close("grad_weight", result, grad_stored);
}

TEST_P(Steps, RefuseWhatTheyWouldMisread) {
  const Tensor x = output(DType::float32, {2, 4, 3});
  const auto refuses = [&](const std::vector<Step>& steps, Booleans truths = {}) {
    EXPECT_THROW(epilogue_forward(stream(), x, {.steps = steps, .truths = truths}, x),
                 std::invalid_argument);
  };
  refuses(std::vector(kMostSteps + 1, step("abs")));
  refuses({step("add", output(DType::float32, {2, 4, 2}))});
  refuses({step("add", output(DType::float32, {3, 4}))});
  refuses({step("add", output(DType::float16, {1, 4}))});
  refuses({step("abs", x)});
  refuses({step("lt")});
  refuses({step("lt")}, booleans(22));
  refuses({step("lt"), step("abs")}, booleans(24));
  refuses({{.operation = operation_named("mul"), .mask = booleans(22)}});
  refuses({{.operation = Operation{200}}});

  const std::array needs_its_input{step("tanh")};
  EXPECT_THROW(epilogue_backward(stream(), {.grad_out = x, .steps = needs_its_input}, x),
               std::invalid_argument);
  EXPECT_THROW(operation_named("swoosh"), std::invalid_argument);
}

XPUFUSE_ON_EVERY_TARGET(Steps);

}  // namespace
}  // namespace xpufuse::test::steps_test
