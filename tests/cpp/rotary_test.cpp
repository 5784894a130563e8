#include "xpufuse/rotary.h"

#include "fixture.h"

namespace xpufuse::test::rotary_test {
namespace {

class RotaryTest : public OperatorTest {
 protected:
  void check(DType dtype, Index pairs, Index rest, bool per_pair, bool interleaved, bool backward) {
    SCOPED_TRACE(testing::Message() << pairs << " pairs and " << rest << ", options " << per_pair
                                    << interleaved << backward);
    const Index heads = between(1, 9);
    const Index tokens = between(1, 7);
    const Index features = 2 * pairs + rest;
    const Index angles = per_pair ? pairs : 2 * pairs;
    const Sample x = random(dtype, {heads, tokens, features});
    const Sample cos = random(DType::float32, {tokens, angles});
    const Sample sin = random(DType::float32, {tokens, angles});

    Values expected = x.values;
    for (Index row = 0; row < heads * tokens; ++row) {
      for (Index pair = 0; pair < pairs; ++pair) {
        const Index a = interleaved ? 2 * pair : pair;
        const Index b = interleaved ? a + 1 : a + pairs;
        const auto at = [&](const Sample& table, Index feature) {
          return table.values[row % tokens * angles + (per_pair ? pair : feature)];
        };
        // The off-diagonal of a 2 × 2 matrix, which backward transposes.
        std::pair across{-at(sin, a), at(sin, b)};
        if (backward) std::swap(across.first, across.second);
        const double* from = &x.values[row * features];
        expected[row * features + a] = from[a] * at(cos, a) + from[b] * across.first;
        expected[row * features + b] = from[b] * at(cos, b) + from[a] * across.second;
      }
    }
    const Tensor out = output(dtype, {heads, tokens, features});
    apply_rotary(stream(), {cos.view, sin.view, 2 * pairs, interleaved, backward}, x.view, out);
    expect_close("out", out, expected);
  }
};

TEST_P(RotaryTest, MatchesFp64WithEveryOption) {
  for (const DType dtype : kDTypes) {
    for (const Index unit : {1, 4}) {
      for (int options = 0; options < 8; ++options) {
        check(dtype, unit * between(1, 19), unit * between(0, 3), (options & 1) != 0,
              (options & 2) != 0, (options & 4) != 0);
      }
    }
  }
}

TEST_P(RotaryTest, RefusesWhatDoesNotFit) {
  const Tensor x = output(DType::float32, {3, 8});
  const auto refuses = [&](std::initializer_list<Index> angles, Index width) {
    const Tensor table = output(DType::float32, angles);
    EXPECT_THROW(apply_rotary(stream(), {table, table, width}, x, x), std::invalid_argument);
  };
  refuses({3, 7}, 7);
  refuses({3, 10}, 10);
  refuses({3, 6}, 8);
  refuses({2, 8}, 8);
}

XPUFUSE_ON_EVERY_TARGET(RotaryTest);

}  // namespace
}  // namespace xpufuse::test::rotary_test
