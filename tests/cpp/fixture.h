// Tensors on a target, each beside its values in fp64.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>

#include "target.h"

namespace xpufuse::test {

inline constexpr std::array kDTypes{DType::float32, DType::bfloat16, DType::float16};

// Values are in the order of a contiguous tensor, whatever the view's layout.
struct Sample {
  Tensor view;
  Values values;
};

inline double gelu(double x) { return 0.5 * x * std::erfc(-x / std::sqrt(2.0)); }

inline double gelu_slope(double x) {
  return 0.5 * std::erfc(-x / std::sqrt(2.0)) + x * std::exp(-x * x / 2) * 0.3989422804014327;
}

class OperatorTest : public testing::TestWithParam<Target> {
 protected:
  void TearDown() override {
    for (void* memory : allocations_) stream().workspace->release(memory);
  }

  static const Stream& stream() { return GetParam().stream; }

  Index between(Index least, Index most) {
    return std::uniform_int_distribution<Index>(least, most)(generator_);
  }

  // Multiples of 1/64 up to 2, which every dtype holds exactly, times a power of two.
  Sample random(DType dtype, std::initializer_list<Index> shape, bool channels_last = false,
                double scale = 1) {
    Values values(Tensor::contiguous(nullptr, dtype, shape).numel());
    for (double& value : values) value = static_cast<double>(between(-128, 128)) / 64 * scale;
    return make(dtype, shape, channels_last, values);
  }

  // Full of NaN, so that an element that is never written shows.
  Tensor output(DType dtype, std::initializer_list<Index> shape, bool channels_last = false) {
    return make(dtype, shape, channels_last,
                Values(Tensor::contiguous(nullptr, dtype, shape).numel(), NAN))
        .view;
  }

  Sample make(DType dtype, std::initializer_list<Index> shape, bool channels_last,
              const Values& values) {
    const std::size_t bytes = values.size() * size_of(dtype);
    void* memory =
        allocations_.emplace_back(stream().workspace->allocate(std::max<std::size_t>(bytes, 1)));
    const Tensor view = Tensor::contiguous(nullptr, dtype, shape).dense_like(memory, channels_last);
    std::vector<std::byte> staged(bytes);
    for (std::size_t i = 0; i < values.size(); ++i) {
      encode(static_cast<float>(values[i]), dtype, &staged[offset_of(view, static_cast<Index>(i))]);
    }
    if (bytes > 0) GetParam().copy(memory, staged.data(), bytes);
    return {view, values};
  }

  static Values read(const Tensor& tensor) {
    Values values(tensor.numel());
    std::vector<std::byte> staged(values.size() * size_of(tensor.dtype));
    if (!staged.empty()) GetParam().copy(staged.data(), tensor.data, staged.size());
    for (Index i = 0; i < tensor.numel(); ++i)
      values[i] = decode(tensor.dtype, &staged[offset_of(tensor, i)]);
    return values;
  }

  // A 16-bit result may carry three roundings: of the saved value, of its gradient, and its own.
  static void expect_close(const char* name, const Tensor& actual, const Values& expected,
                           double fp32_bound = 1e-6) {
    const double rounding = actual.dtype == DType::bfloat16 ? 0x1p-8 : 0x1p-11;
    const double bound = actual.dtype == DType::float32 ? fp32_bound : 3 * rounding;
    const Values values = read(actual);
    ASSERT_EQ(values.size(), expected.size()) << name;
    double error = 0;
    double norm = 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      error += std::pow(values[i] - expected[i], 2);
      norm += std::pow(expected[i], 2);
    }
    EXPECT_LE(std::sqrt(error), bound * std::sqrt(norm))
        << name << " in dtype " << static_cast<int>(actual.dtype);
  }

 private:
  static Index offset_of(const Tensor& tensor, Index index) {
    Index offset = 0;
    for (int dim = tensor.rank - 1; dim >= 0; --dim) {
      offset += index % tensor.shape[dim] * tensor.strides[dim];
      index /= tensor.shape[dim];
    }
    return offset * size_of(tensor.dtype);
  }

  // Truncates: the values that tests make are exact.
  static void encode(float value, DType dtype, std::byte* to) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    auto half = static_cast<std::uint16_t>(bits >> 16);
    if (dtype == DType::float16) {
      const auto rebased = std::bit_cast<std::uint32_t>(std::abs(value) * 0x1p-112F);
      half = std::isnan(value) ? 0x7E00 : (half & 0x8000U) | (rebased >> 13);
    }
    std::memcpy(to, dtype == DType::float32 ? static_cast<const void*>(&bits) : &half,
                size_of(dtype));
  }

  static double decode(DType dtype, const std::byte* from) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, from, size_of(dtype));
    if (dtype != DType::float16)
      return std::bit_cast<float>(dtype == DType::float32 ? bits : bits << 16);
    if ((bits & 0x7C00U) == 0x7C00U) return NAN;
    return std::bit_cast<float>((bits & 0x8000U) << 16 | (bits & 0x7FFFU) << 13) * 0x1p112;
  }

  std::mt19937 generator_{1};
  std::vector<void*> allocations_;
};

}  // namespace xpufuse::test

#define XPUFUSE_ON_EVERY_TARGET(Suite)                                   \
  INSTANTIATE_TEST_SUITE_P(Targets, Suite, testing::ValuesIn(targets()), \
                           testing::PrintToStringParamName())
