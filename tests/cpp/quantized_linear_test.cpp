#include "xpufuse/quantized_linear.h"

#include <algorithm>

#include "common/quantized.h"
#include "fixture.h"

namespace xpufuse::test::quantized_linear_test {
namespace {

constexpr std::array kKinds{Quantization::int8, Quantization::int4, Quantization::nf4};

struct Weight {
  QuantizedMatrix view;
  Values values;  // [rows, columns]

  // x · weightᵀ, or x · weight.
  [[nodiscard]] Values times(const Sample& x, bool transposed = true) const {
    const Index in = x.view.shape[1];
    const Index out = transposed ? view.rows : view.columns;
    Values sums(x.view.shape[0] * out);
    for (Index o = 0; o < std::ssize(sums); ++o) {
      for (Index k = 0; k < in; ++k) {
        const Index at = transposed ? o % out * in + k : k * out + o % out;
        sums[o] += x.values[o / out * in + k] * values[at];
      }
    }
    return sums;
  }
};

class QuantizedLinear : public OperatorTest {
 protected:
  // Random bytes, read as the header describes them.
  Weight weight(Quantization kind, Index rows, Index columns, Index group_size) {
    QuantizedMatrix view{kind, rows, columns, group_size};
    const Index groups = groups_of(view);
    const Index words = words_of(view);
    const Index per_word = columns_in_word(kind);
    const Index top = kind == Quantization::int8 ? 255 : 15;
    const Sample scales = random(kDTypes.at(between(0, 2)), {panels_of(view), groups, 16}, false,
                                 1.0 / static_cast<double>(top + 1));
    const auto codes = bytes(panels_of(view) * words * 64, 255);
    const bool has_zeros = kind != Quantization::nf4 && between(0, 2) > 0;
    const auto zeros = bytes(has_zeros ? scales.view.numel() : 0, top);

    Values values;
    for (Index row = 0; row < rows; ++row) {
      for (Index column = 0; column < columns; ++column) {
        const Index word = (row / 16 * words + column / per_word) * 16 + row % 16;
        const Index code = codes[word * 4 + column % 4] >> column % per_word / 4 * 4 & top;
        const Index group = (row / 16 * groups + column / group_size) * 16 + row % 16;
        const auto integer = static_cast<double>(code - (has_zeros ? zeros[group] : top / 2 + 1));
        values.push_back((kind == Quantization::nf4 ? kNf4Levels.at(code) : integer) *
                         scales.values[group]);
      }
    }
    view.codes = on_target(codes);
    view.scales = scales.view;
    if (has_zeros) view.zeros = on_target(zeros);
    return {view, values};
  }

  void check(Quantization kind, DType dtype, Index rows, Index in, Index out, Index rank) {
    SCOPED_TRACE(testing::Message() << "kind " << static_cast<int>(kind) << ", " << rows << " x "
                                    << in << " -> " << out);
    const Weight matrix = weight(kind, out, in, 32 * between(1, 4));
    const Sample x = random(dtype, {rows, in});
    const Sample bias = random(dtype, {out});
    const Sample residual = random(dtype, {rows, out});
    const Sample hidden = random(dtype, {rows, rank});
    const Sample up = random(dtype, {out, rank});
    Values z = matrix.times(x);
    Values expected(z.size());
    const Values term = Weight{{.rows = out}, up.values}.times(hidden);
    for (Index o = 0; o < rows * out; ++o) {
      z[o] += bias.values[o % out] + term[o];
      expected[o] = gelu(z[o]) + residual.values[o];
    }

    // In place of the residual, as a decoder's block does it.
    const Tensor saved = output(dtype, {rows, out});
    quantized_linear_forward(
        stream(), x.view, matrix.view, rank > 0 ? Adapter{hidden.view, up.view} : Adapter{},
        {bias.view, activation_named("gelu"), residual.view, saved}, residual.view);
    expect_close("pre_activation", saved, z);
    expect_close("out", residual.view, expected);

    const Sample grad = random(dtype, {rows, out});
    const Tensor grad_x = output(dtype, {rows, in});
    const Sample down = random(dtype, {in, rank});
    quantized_linear_backward(stream(), grad.view, matrix.view, {hidden.view, down.view}, grad_x);
    Values sums = Weight{{.rows = in}, down.values}.times(hidden);
    std::ranges::transform(sums, matrix.times(grad, false), sums.begin(), std::plus());
    expect_close("grad_x", grad_x, sums);
  }

 private:
  std::vector<std::uint8_t> bytes(Index count, Index most) {
    std::vector<std::uint8_t> made(count);
    for (auto& byte : made) byte = between(0, most);
    return made;
  }

  std::span<const std::uint8_t> on_target(const std::vector<std::uint8_t>& from) {
    void* memory = output(DType::float32, {std::ssize(from) / 4}).data;
    GetParam().copy(memory, from.data(), from.size());
    return {static_cast<const std::uint8_t*>(memory), from.size()};
  }
};

TEST_P(QuantizedLinear, MatchesFp64OnRandomShapes) {
  for (const Quantization kind : kKinds) {
    for (const DType dtype : kDTypes) {
      for (const Index rows : {Index{1}, Index{2}, between(3, 30)}) {
        check(kind, dtype, rows, between(8, 200), between(8, 70), between(0, 3) * 3);
      }
    }
  }
}

TEST_P(QuantizedLinear, MatchesFp64AcrossCacheBlocksAndSharedWork) {
  check(Quantization::nf4, DType::float32, 13, 610, 300, 2);
  // Over 2 MB of codes, of which the threads share the last.
  const Weight matrix = weight(Quantization::int8, 1030, 2100, 128);
  const Sample x = random(DType::float32, {1, 2100});
  const Tensor y = output(DType::float32, {1, 1030});
  quantized_linear_forward(stream(), x.view, matrix.view, {}, {}, y);
  expect_close("out", y, matrix.times(x));
}

TEST_P(QuantizedLinear, SharesAnInput) {
  const Weight first = weight(Quantization::int4, 21, 100, 64);
  const Weight second = weight(Quantization::int8, 21, 100, 32);
  const Sample bias = random(DType::float32, {21});
  for (const Index rows : {1, 14}) {
    const Sample x = random(DType::float32, {rows, 100});
    const std::array layers{
        QuantizedLayer{first.view, {}, output(DType::float32, {rows, 21})},
        QuantizedLayer{second.view, bias.view, output(DType::float32, {rows, 21})}};
    const Tensor y = output(DType::float32, {rows, 21});
    quantized_multi_linear(stream(), x.view, layers);
    quantized_gated_linear(stream(), x.view, layers[0], layers[1], activation_named("gelu"), y);

    Values gated = first.times(x);
    Values up = second.times(x);
    expect_close("first", layers[0].out, gated);
    for (std::size_t o = 0; o < up.size(); ++o) {
      up[o] += bias.values[o % 21];
      gated[o] = gelu(gated[o]) * up[o];
    }
    expect_close("second", layers[1].out, up);
    expect_close("gated", y, gated);
  }
}

TEST_P(QuantizedLinear, DequantizesAPart) {
  for (const Quantization kind : kKinds) {
    const Weight matrix = weight(kind, 37, 333, 96);
    const Tensor part = output(DType::float32, {21, 301});
    dequantize(stream(), matrix.view, 16, 32, part);
    Values expected;
    for (Index o = 0; o < part.numel(); ++o) {
      expected.push_back(matrix.values[(16 + o / 301) * 333 + 32 + o % 301]);
    }
    expect_close("part", part, expected, 0x1p-24);
    EXPECT_THROW(dequantize(stream(), matrix.view, 32, 32, part), std::invalid_argument);
    EXPECT_THROW(dequantize(stream(), matrix.view, 16, 8, part), std::invalid_argument);
  }
}

TEST_P(QuantizedLinear, RefusesAWeightThatItWouldOverrun) {
  const QuantizedMatrix good = weight(Quantization::int4, 20, 64, 32).view;
  const Tensor x = output(DType::float32, {2, 64});
  const Tensor y = output(DType::float32, {2, 20});
  std::vector bad(6, good);
  bad[0].codes = good.codes.first(good.codes.size() - 64);
  bad[1].scales.shape[1] = 1;
  bad[2].zeros = good.codes.first(16);
  bad[3].kind = Quantization::int8;
  bad[4].group_size = 0;
  bad[5].columns = 63;
  for (const auto& each : bad) {
    EXPECT_THROW(quantized_linear_forward(stream(), x, each, {}, {}, y), std::invalid_argument);
  }
  EXPECT_THROW(quantized_linear_forward(stream(), x, good, {x, y}, {}, y), std::invalid_argument);
  EXPECT_THROW(quantized_linear_backward(stream(), x, good, {}, x), std::invalid_argument);
}

XPUFUSE_ON_EVERY_TARGET(QuantizedLinear);

}  // namespace
}  // namespace xpufuse::test::quantized_linear_test
