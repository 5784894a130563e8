#include "xpufuse/log_probs.h"

#include <algorithm>

#include "fixture.h"

namespace xpufuse::test::log_probs_test {
namespace {

constexpr Index kIgnored = -100;
constexpr Index kPerRow = 2;

// The outputs, and the gradient of the logits when 1 arrives at each target and 2 at each entropy.
struct LogProbsReference {
  Values log_probs, entropy, grad;

  LogProbsReference(const Values& logits, const std::vector<Index>& targets,
                    const Distributions& options)
      : log_probs(targets.size()), entropy(targets.size() / kPerRow), grad(logits.size()) {
    const Index classes = options.classes;
    for (Index row = 0; row < std::ssize(entropy); ++row) {
      if (targets[row * kPerRow] == kIgnored) continue;
      Values log_p(classes);
      Values slope(classes, static_cast<double>(options.scale) / options.temperature);
      double sum = 0;
      for (Index c = 0; c < classes; ++c) {
        double logit = options.scale * logits[row * classes + c];
        if (options.softcap > 0) {
          slope[c] /= std::pow(std::cosh(logit / options.softcap), 2);
          logit = options.softcap * std::tanh(logit / options.softcap);
        }
        log_p[c] = logit / options.temperature;
        sum += std::exp(log_p[c]);
      }
      for (double& each : log_p) {
        each -= std::log(sum);
        entropy[row] -= std::exp(each) * each;
      }
      for (Index c = 0; c < classes; ++c) {
        grad[row * classes + c] =
            -std::exp(log_p[c]) * (kPerRow + 2 * (log_p[c] + entropy[row])) * slope[c];
      }
      for (Index entry = row * kPerRow; entry < (row + 1) * kPerRow; ++entry) {
        log_probs[entry] = log_p[targets[entry]];
        grad[row * classes + targets[entry]] += slope[targets[entry]];
      }
    }
  }
};

class LogProbsTest : public OperatorTest {
 protected:
  // The first row has the last class twice, and the third is ignored.
  std::vector<Index> random_targets(Index rows, Index classes) {
    std::vector<Index> targets(kPerRow, classes - 1);
    for (Index entry = kPerRow; entry < rows * kPerRow; ++entry) {
      targets.push_back(entry / kPerRow == 2 ? kIgnored : between(0, classes - 1));
    }
    return targets;
  }

  Distributions on_device(const std::vector<Index>& targets, Index classes, float softcap = 0) {
    const Index rows = std::ssize(targets) / kPerRow;
    void* const memory = output(DType::float32, {2 * std::ssize(targets)}).data;
    GetParam().copy(memory, targets.data(), targets.size() * sizeof(Index));
    return {.targets = {static_cast<const Index*>(memory), targets.size()},
            .classes = classes,
            .scale = 1.5,
            .softcap = softcap,
            .temperature = 0.75,
            .stats = output(DType::float32, {rows, kLogProbsStats}),
            .target_logits = output(DType::float32, {rows, kPerRow})};
  }

  LogProbs outputs(Index rows) {
    auto* const truths = static_cast<bool*>(output(DType::float16, {rows}).data);
    return {output(DType::float32, {rows, kPerRow}), output(DType::float32, {rows}),
            output(DType::float32, {rows}), std::span(truths, rows * kPerRow),
            output(DType::float32, {rows})};
  }

  LogProbsGrads arriving(Index rows) {
    return {make(DType::float32, {rows, kPerRow}, false, Values(rows * kPerRow, 1)).view,
            make(DType::float32, {rows}, false, Values(rows, 2)).view};
  }

  static Tensor columns(Tensor matrix, Index first, Index most) {
    matrix.data = static_cast<std::byte*>(matrix.data) + first * size_of(matrix.dtype);
    matrix.shape[1] = std::min(most, matrix.shape[1] - first);
    return matrix;
  }

  void check_chunks(DType dtype, Index rows, Index classes, float softcap) {
    SCOPED_TRACE(testing::Message() << rows << " x " << classes);
    const Sample logits = random(dtype, {rows, classes});
    const std::vector<Index> targets = random_targets(rows, classes);
    const Distributions given = on_device(targets, classes, softcap);
    const LogProbsReference expected(logits.values, targets, given);

    const Index width = classes / 2 + 1;
    const LogProbs out = outputs(rows);
    for (const Index first : {Index{0}, width}) {
      fold_logits(stream(), given, columns(logits.view, first, width), first);
    }
    finish_log_probs(stream(), given, out);
    expect_close("log_probs", out.log_probs, expected.log_probs);
    expect_close("entropy", out.entropy, expected.entropy);
    for (const Index first : {Index{0}, width}) {
      log_probs_backward(stream(), given, arriving(rows), columns(logits.view, first, width),
                         first);
    }
    expect_close("the gradient, in place", logits.view, expected.grad);
  }
};

TEST_P(LogProbsTest, MatchesFp64) {
  for (const DType dtype : kDTypes) {
    check_chunks(dtype, between(3, 6), between(9, 90), 0);
    check_chunks(dtype, 3, between(2100, 2200), 4);
  }
}

TEST_P(LogProbsTest, MatchesFp64BehindALinearLayer) {
  constexpr Index kRows = 9;
  constexpr Index kFeatures = 19;
  constexpr Index kClasses = 43;
  for (const DType dtype : kDTypes) {
    if (plan_linear_log_probs(stream(), {dtype, kRows, kFeatures, kClasses}).kernel == nullptr) {
      GTEST_SKIP() << "the caller makes the logits";
    }
    const Sample x = random(dtype, {kRows, kFeatures});
    const Sample weight = random(dtype, {kClasses, kFeatures}, false, 0.125);
    const Sample bias = random(dtype, {kClasses});
    const auto for_each_term = [](const auto& visit) {
      for (Index o = 0; o < kRows * kClasses; ++o) {
        for (Index k = 0; k < kFeatures; ++k) {
          visit(o, o / kClasses * kFeatures + k, o % kClasses * kFeatures + k);
        }
      }
    };
    Values logits(kRows * kClasses);
    for (Index o = 0; o < kRows * kClasses; ++o) logits[o] = bias.values[o % kClasses];
    for_each_term([&](Index o, Index i, Index w) { logits[o] += x.values[i] * weight.values[w]; });
    const std::vector<Index> targets = random_targets(kRows, kClasses);
    const Distributions given = on_device(targets, kClasses);
    const LogProbsReference expected(logits, targets, given);
    std::array wanted{Values(x.values.size()), Values(weight.values.size()), Values(kClasses)};
    for (Index o = 0; o < kRows * kClasses; ++o) wanted[2][o % kClasses] += expected.grad[o];
    for_each_term([&](Index o, Index i, Index w) {
      wanted[0][i] += expected.grad[o] * weight.values[w];
      wanted[1][w] += expected.grad[o] * x.values[i];
    });

    const OutputLayer layer{x.view, weight.view, bias.view, 17};
    const LogProbs out = outputs(kRows);
    linear_log_probs_forward(stream(), layer, given, out);
    expect_close("log_probs", out.log_probs, expected.log_probs);
    const OutputLayerGrads grads{output(dtype, {kRows, kFeatures}),
                                 output(dtype, {kClasses, kFeatures}),
                                 output(DType::float32, {kClasses})};
    linear_log_probs_backward(stream(), layer, given, arriving(kRows), grads);
    expect_close("grad_x", grads.x, wanted[0]);
    expect_close("grad_weight", grads.weight, wanted[1]);
    expect_close("grad_bias", grads.bias, wanted[2]);
  }
}

TEST_P(LogProbsTest, ReadsNothingForATargetThatIsNoClass) {
  const Tensor logits = random(DType::float32, {2, 5}).view;
  const Distributions given = on_device({5, -(Index{1} << 40), 1, 7}, 5);
  if (stream().queue == nullptr) {
    EXPECT_THROW(fold_logits(stream(), given, logits, 0), std::invalid_argument);
    return;
  }
  const LogProbs out = outputs(2);
  fold_logits(stream(), given, logits, 0);
  finish_log_probs(stream(), given, out);
  log_probs_backward(stream(), given, arriving(2), logits, 0);
  const Values log_probs = read(out.log_probs);
  const Values grads = read(logits);
  for (Index at = 0; at < 4; ++at) EXPECT_EQ(std::isnan(log_probs[at]), at != 2);
  for (Index at = 0; at < 10; ++at) {
    EXPECT_TRUE(std::isfinite(grads[at]));
    EXPECT_EQ(grads[at] == 0, at < 5);
  }
}

TEST_P(LogProbsTest, RefusesWhatItWouldOverrun) {
  const Tensor logits = output(DType::float32, {3, 5});
  const Distributions given = on_device(random_targets(3, 5), 5);
  EXPECT_THROW(fold_logits(stream(), given, logits, 1), std::invalid_argument);
  EXPECT_THROW(fold_logits(stream(), given, output(DType::float32, {4, 5}), 0),
               std::invalid_argument);
  EXPECT_THROW(finish_log_probs(stream(), given, outputs(2)), std::invalid_argument);
  EXPECT_THROW(log_probs_backward(stream(), given, arriving(2), logits, 0), std::invalid_argument);
  EXPECT_THROW(linear_log_probs_forward(stream(), {logits, logits}, given, outputs(3)),
               std::invalid_argument);
}

XPUFUSE_ON_EVERY_TARGET(LogProbsTest);

}  // namespace
}  // namespace xpufuse::test::log_probs_test
