#include "fixture.h"

namespace xpufuse::test::optimizers_test {
namespace {

struct Element {
  double value, grad;
  std::array<double, 3> state;
};

class Optimizers : public OperatorTest {
 protected:
  // The steps are about as large as the values, so a parameter that did not move would fail.
  template <class Step, class Rule>
  void check(DType dtype, Index step_count, const Step& step, const Rule& rule) {
    std::vector<Parameter> parameters;
    std::vector<std::array<Values, 5>> expected;
    for (const Index size : {0, 7, 16, 1000, 40'003, 33}) {
      std::array<Values, 5> values;
      std::array<Tensor, 5> views;
      for (int i = 0; i < 5; ++i) {
        values[i] = random(dtype, {size}).values;
        for (double& value : values[i]) value = i > 2 ? std::abs(value) : value;
        views[i] = make(dtype, {size}, false, values[i]).view;
      }
      for (Index i = 0; i < size; ++i) {
        Element element{values[0][i], values[1][i], {values[2][i], values[3][i], values[4][i]}};
        rule(element);
        values[0][i] = element.value;
        for (int which = 0; which < 3; ++which) values[2 + which][i] = element.state[which];
      }
      parameters.push_back({views[0], views[1], {views[2], views[3], views[4]}, step_count});
      expected.push_back(values);
    }

    step(parameters);
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      expect_close("value", parameters[i].value, expected[i][0]);
      expect_close("grad", parameters[i].grad, expected[i][1]);
      for (int which = 0; which < 3; ++which)
        expect_close("state", parameters[i].state[which], expected[i][2 + which]);
    }
  }
};

TEST_P(Optimizers, SgdMatchesFp64) {
  const SgdOptions options{.lr = 0.5, .momentum = 0.9, .weight_decay = 0.1, .nesterov = true};
  for (const DType dtype : kDTypes) {
    for (const Index count : {1, 2}) {
      check(
          dtype, count, [&](const auto& parameters) { sgd_step(stream(), parameters, options); },
          [&](Element& e) {
            const double grad = e.grad + 0.1 * e.value;
            e.state[0] = count == 1 ? grad : 0.9 * e.state[0] + grad;
            e.value -= 0.5 * (grad + 0.9 * e.state[0]);
          });
    }
  }
}

TEST_P(Optimizers, AdamWMatchesFp64) {
  const AdamOptions options{.lr = 0.5,
                            .beta2 = 0.5,
                            .weight_decay = 0.1,
                            .decoupled_weight_decay = true,
                            .amsgrad = true};
  for (const DType dtype : kDTypes) {
    check(
        dtype, 3, [&](const auto& parameters) { adam_step(stream(), parameters, options); },
        [](Element& e) {
          auto& [mean, square, largest] = e.state;
          mean = 0.9 * mean + 0.1 * e.grad;
          square = 0.5 * square + 0.5 * e.grad * e.grad;
          largest = std::max(largest, square);
          e.value =
              0.95 * e.value - 0.5 * mean / (1 - 0.729) / (std::sqrt(largest / (1 - 0.125)) + 1e-8);
        });
  }
}

TEST_P(Optimizers, StepsByTheFactorsOfAGradient) {
  constexpr DType kFloat = DType::float32;
  for (const auto& [rows, out, in] : {std::array<Index, 3>{5, 31, 45}, {600, 13, 64}, {1, 1, 1}}) {
    const Sample left = random(kFloat, {rows, out});
    const Sample right = random(kFloat, {rows, in});
    Sample value = random(kFloat, {out, in});
    Sample velocity = random(kFloat, {out, in});
    for (Index at = 0; at < out * in; ++at) {
      velocity.values[at] *= 0.9;
      for (Index row = 0; row < rows; ++row) {
        velocity.values[at] += left.values[row * out + at / in] * right.values[row * in + at % in];
      }
      value.values[at] -= 0.125 * velocity.values[at];
    }

    Parameter parameter{.value = value.view,
                        .state = {velocity.view},
                        .step = 2,
                        .grad_factors = {left.view, right.view}};
    const SgdOptions options{.lr = 0.125, .momentum = 0.9};
    sgd_step(stream(), {&parameter, 1}, options);
    expect_close("value", value.view, value.values);
    expect_close("velocity", velocity.view, velocity.values);

    parameter.grad_factors.right = random(kFloat, {rows + 1, in}).view;
    EXPECT_THROW(sgd_step(stream(), {&parameter, 1}, options), std::invalid_argument);
  }
}

TEST_P(Optimizers, ChecksEveryParameterBeforeChangingAny) {
  const Sample first = random(DType::float32, {9});
  const std::array<Parameter, 2> parameters{
      {{first.view, random(DType::float32, {9}).view},
       {output(DType::float32, {9}), output(DType::float32, {8})}}};
  EXPECT_THROW(sgd_step(stream(), parameters, {}), std::invalid_argument);
  EXPECT_EQ(read(first.view), first.values);
}

XPUFUSE_ON_EVERY_TARGET(Optimizers);

}  // namespace
}  // namespace xpufuse::test::optimizers_test
