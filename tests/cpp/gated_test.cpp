#include "xpufuse/gated.h"

#include "fixture.h"

namespace xpufuse::test::gated_test {
namespace {

// The gate is followed by the backward pass of both its projections.
class Gated : public OperatorTest {
 protected:
  void check(DType dtype, Index rows, Index in, Index hidden) {
    SCOPED_TRACE(testing::Message() << rows << " x " << in << " -> " << hidden);
    const Sample x = random(dtype, {rows, in});
    const Sample bias = random(dtype, {hidden});
    const Sample grad = random(dtype, {rows, hidden});
    const std::array weights{random(dtype, {hidden, in}, false, 0.125),
                             random(dtype, {hidden, in}, false, 0.125)};
    const auto for_each_term = [&](const auto& visit) {
      for (Index o = 0; o < rows * hidden; ++o) {
        for (Index k = 0; k < in; ++k) {
          for (const int each : {0, 1}) visit(each, o, o / hidden * in + k, o % hidden * in + k);
        }
      }
    };
    std::array z{Values(rows * hidden), Values(rows * hidden)};
    for_each_term([&](int each, Index o, Index i, Index w) {
      z[each][o] += x.values[i] * weights[each].values[w];
    });
    Values gated(rows * hidden);
    Values grad_bias(hidden);
    auto grad_z = z;
    for (Index o = 0; o < rows * hidden; ++o) {
      z[1][o] += bias.values[o % hidden];
      gated[o] = gelu(z[0][o]) * z[1][o];
      grad_z[0][o] = grad.values[o] * z[1][o] * gelu_slope(z[0][o]);
      grad_z[1][o] = grad.values[o] * gelu(z[0][o]);
      grad_bias[o % hidden] += grad_z[1][o];
    }
    Values grad_x(rows * in);
    std::array grad_weights{Values(hidden * in), Values(hidden * in)};
    for_each_term([&](int each, Index o, Index i, Index w) {
      grad_x[i] += grad_z[each][o] * weights[each].values[w];
      grad_weights[each][w] += grad_z[each][o] * x.values[i];
    });

    const auto activations = [&] { return output(dtype, {rows, hidden}); };
    const Gate gate{activations(), activations(), activation_named("gelu")};
    for (const Gate& saved : {Gate{}, gate}) {
      const Tensor out = activations();
      gated_linear_forward(stream(), x.view, {weights[0].view, {}, saved.gate},
                           {weights[1].view, bias.view, saved.up}, gate.activation, out);
      expect_close("out", out, gated);
    }

    const std::array grads{
        ProjectionGrad{weights[0].view, activations(), output(dtype, {hidden, in})},
        ProjectionGrad{weights[1].view, activations(), output(dtype, {hidden, in}),
                       output(dtype, {hidden})}};
    gate_backward(stream(), gate, grad.view, grads[0].grad_out, grads[1].grad_out, grad.view);
    expect_close("out, made again", grad.view, gated);
    const Tensor actual_grad_x = output(dtype, {rows, in});
    multi_linear_backward(stream(), x.view, grads, actual_grad_x);
    expect_close("grad_x", actual_grad_x, grad_x);
    expect_close("the gate's grad_weight", grads[0].grad_weight, grad_weights[0]);
    expect_close("up's grad_weight", grads[1].grad_weight, grad_weights[1]);
    expect_close("grad_bias", grads[1].grad_bias, grad_bias);
  }
};

TEST_P(Gated, MatchesFp64OnRandomShapes) {
  for (const DType dtype : kDTypes) check(dtype, between(5, 20), between(1, 40), between(4, 40));
}

TEST_P(Gated, TakesAFewRows) {
  check(DType::float32, 1, 37, 290);
  check(DType::bfloat16, 3, 290, 21);
}

TEST_P(Gated, RefusesWhatItWouldOverrun) {
  const Tensor x = output(DType::float32, {2, 3});
  const Tensor weight = output(DType::float32, {5, 3});
  const Tensor y = output(DType::float32, {2, 5});
  EXPECT_THROW(gated_linear_forward(stream(), x, {weight}, {x}, {}, y), std::invalid_argument);
  EXPECT_THROW(gated_linear_forward(stream(), x, {weight, {}, y}, {weight}, {}, y),
               std::invalid_argument);
  EXPECT_THROW(gate_forward(stream(), {y, x}, y), std::invalid_argument);
  EXPECT_THROW(multi_linear_forward(stream(), x, std::array{Projection{weight, {}, x}}),
               std::invalid_argument);
  EXPECT_THROW(multi_linear_backward(stream(), x, std::array{ProjectionGrad{weight, y, x}}, {}),
               std::invalid_argument);
}

XPUFUSE_ON_EVERY_TARGET(Gated);

}  // namespace
}  // namespace xpufuse::test::gated_test
