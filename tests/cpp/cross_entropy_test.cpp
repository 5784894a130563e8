#include "xpufuse/cross_entropy.h"

#include <algorithm>
#include <numeric>

#include "fixture.h"

namespace xpufuse::test::cross_entropy_test {
namespace {

constexpr Index kIgnored = -100;
constexpr std::array kReductions{Reduction::none, Reduction::mean, Reduction::sum};

// The loss, and the gradient of the logits when `upstream` arrives at each of its values.
struct LossReference {
  Values loss, grad;

  LossReference(const Values& logits, const std::vector<Index>& labels, const Labels& options,
                double upstream)
      : loss(labels.size()), grad(logits.size()) {
    const Index classes = std::ssize(logits) / std::ssize(labels);
    const auto counted = std::ssize(labels) - std::ranges::count(labels, kIgnored);
    const double share =
        options.reduction == Reduction::mean ? 1 / static_cast<double>(counted) : 1;
    for (Index row = 0; row < std::ssize(labels); ++row) {
      if (labels[row] == kIgnored) continue;
      double sum = 0;
      for (Index c = 0; c < classes; ++c) sum += std::exp(logits[row * classes + c]);
      for (Index c = 0; c < classes; ++c) {
        const double probability = std::exp(logits[row * classes + c]) / sum;
        const double wanted = options.smoothing / static_cast<double>(classes) +
                              (c == labels[row] ? 1 - options.smoothing : 0);
        loss[row] -= share * wanted * std::log(probability);
        grad[row * classes + c] = upstream * share * (probability - wanted);
      }
    }
    if (options.reduction != Reduction::none) loss = {std::reduce(loss.begin(), loss.end())};
  }
};

class CrossEntropy : public OperatorTest {
 protected:
  // Every third is ignored, and the first is the last class.
  std::vector<Index> random_labels(Index rows, Index classes) {
    std::vector<Index> labels{classes - 1};
    for (Index row = 1; row < rows; ++row) {
      labels.push_back(row % 3 == 2 ? kIgnored : between(0, classes - 1));
    }
    return labels;
  }

  Labels on_device(const std::vector<Index>& labels, Reduction reduction, float smoothing = 0) {
    void* const memory = output(DType::float32, {2 * std::ssize(labels)}).data;
    GetParam().copy(memory, labels.data(), labels.size() * sizeof(Index));
    return {{static_cast<const Index*>(memory), labels.size()}, kIgnored, reduction, smoothing};
  }

  Tensor like_loss(const Labels& labels, double value) {
    const Index rows = std::ssize(labels.values);
    if (labels.reduction != Reduction::none) return make(DType::float32, {}, false, {value}).view;
    return make(DType::float32, {rows}, false, Values(rows, value)).view;
  }

  void check_logits(DType dtype, Index rows, Index classes, Reduction reduction) {
    SCOPED_TRACE(testing::Message() << rows << " x " << classes);
    const Sample logits = random(dtype, {rows, classes}, false, 2);
    const std::vector<Index> values = random_labels(rows, classes);
    const Labels labels = on_device(values, reduction, 0.125F);
    const LossReference expected(logits.values, values, labels, 64);

    const Tensor stats = output(DType::float32, {rows, kLossStats});
    const Tensor loss = like_loss(labels, NAN);
    cross_entropy_forward(stream(), logits.view, labels, stats, loss);
    expect_close("loss", loss, expected.loss);
    cross_entropy_backward(stream(), logits.view, labels, stats, like_loss(labels, 64),
                           logits.view);
    expect_close("the gradient, in place", logits.view, expected.grad);
  }

  void check_head(DType dtype, Index rows, Index features, Index classes, Reduction reduction) {
    const Sample x = random(dtype, {rows, features});
    const Sample weight = random(dtype, {classes, features}, false, 0.125);
    const Sample bias = random(dtype, {classes});
    const auto for_each_term = [&](const auto& visit) {
      for (Index o = 0; o < rows * classes; ++o) {
        for (Index k = 0; k < features; ++k) {
          visit(o, o / classes * features + k, o % classes * features + k);
        }
      }
    };
    Values logits(rows * classes);
    for (Index o = 0; o < rows * classes; ++o) logits[o] = bias.values[o % classes];
    for_each_term([&](Index o, Index i, Index w) { logits[o] += x.values[i] * weight.values[w]; });
    const std::vector<Index> values = random_labels(rows, classes);
    const Labels labels = on_device(values, reduction);
    const LossReference expected(logits, values, labels, 1);
    std::array wanted{Values(x.values.size()), Values(weight.values.size()), Values(classes)};
    for (Index o = 0; o < rows * classes; ++o) wanted[2][o % classes] += expected.grad[o];
    for_each_term([&](Index o, Index i, Index w) {
      wanted[0][i] += expected.grad[o] * weight.values[w];
      wanted[1][w] += expected.grad[o] * x.values[i];
    });

    const Tensor loss = like_loss(labels, NAN);
    const std::array sums{output(DType::float32, {rows, features}),
                          output(DType::float32, {classes, features}),
                          output(DType::float32, {classes})};
    const Tensor factor = output(DType::float32, {});
    linear_cross_entropy(stream(), {x.view, weight.view, bias.view, 4}, labels, loss,
                         {sums[0], sums[1], sums[2], {}, factor});
    // A GPU rounds the logits to the operands' dtype.
    expect_close("loss", loss, expected.loss, dtype == DType::float32 ? 1e-6 : 0x1p-8);
    const std::array grads{output(dtype, {rows, features}), output(dtype, {classes, features}),
                           output(dtype, {classes})};
    for (int each = 0; each < 3; ++each) {
      scale_gradient(stream(), sums[each], factor, grads[each]);
      expect_close("a gradient", grads[each], wanted[each]);
    }
  }
};

TEST_P(CrossEntropy, MatchesFp64) {
  for (int trial = 0; trial < 3; ++trial) {
    check_logits(kDTypes[trial], between(3, 6), between(2, 90), kReductions[trial]);
  }
}

TEST_P(CrossEntropy, TakesRowsOfSeveralSegments) {
  check_logits(DType::bfloat16, 2, 33'001, Reduction::mean);
}

TEST_P(CrossEntropy, MatchesFp64BehindALinearLayer) {
  for (int trial = 0; trial < 3; ++trial) {
    check_head(kDTypes[trial], between(9, 11), between(1, 20), between(20, 50), kReductions[trial]);
  }
}

TEST_P(CrossEntropy, ReadsNothingForALabelThatIsNoClass) {
  const Tensor logits = random(DType::float32, {3, 5}).view;
  const Labels labels = on_device({5, 1, -(Index{1} << 40)}, Reduction::none);
  const Tensor stats = output(DType::float32, {3, kLossStats});
  const Tensor loss = like_loss(labels, 0);
  if (stream().queue == nullptr) {
    EXPECT_THROW(cross_entropy_forward(stream(), logits, labels, stats, loss),
                 std::invalid_argument);
    return;
  }
  cross_entropy_forward(stream(), logits, labels, stats, loss);
  cross_entropy_backward(stream(), logits, labels, stats, like_loss(labels, 1), logits);
  const Values losses = read(loss);
  const Values grads = read(logits);
  for (Index at = 0; at < 15; ++at) {
    EXPECT_EQ(std::isnan(losses[at / 5]), at / 5 != 1);
    EXPECT_TRUE(std::isfinite(grads[at]));
    EXPECT_EQ(grads[at] == 0, at / 5 != 1);
  }
}

TEST_P(CrossEntropy, RefusesWhatItWouldOverrun) {
  const Tensor logits = output(DType::float32, {3, 5});
  const Tensor stats = output(DType::float32, {3, kLossStats});
  const Tensor scalar = output(DType::float32, {});
  const Labels labels = on_device({0, 1, 2}, Reduction::none);
  EXPECT_THROW(cross_entropy_forward(stream(), logits, labels, stats, scalar),
               std::invalid_argument);
  EXPECT_THROW(
      cross_entropy_forward(stream(), logits, on_device({0, 1}, Reduction::sum), stats, scalar),
      std::invalid_argument);
  EXPECT_THROW(linear_cross_entropy(stream(), {logits, logits}, labels, {},
                                    {.x = output(DType::float16, {3, 5}), .factor = scalar}),
               std::invalid_argument);
  EXPECT_THROW(scale_gradient(stream(), logits, scalar, stats), std::invalid_argument);
}

XPUFUSE_ON_EVERY_TARGET(CrossEntropy);

}  // namespace
}  // namespace xpufuse::test::cross_entropy_test
