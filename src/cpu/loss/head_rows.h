// The rows of an output layer that count, gathered in fp32 for its products.
#pragma once

#include <span>

#include "common/shapes.h"
#include "common/workspace.h"
#include "cpu/device/simd.h"

namespace xpufuse::cpu::XPUFUSE_ISA {

// An fp32 matrix whose rows start on cache lines, and fall in different cache sets.
class Scratch {
 public:
  Scratch(const Stream& stream, Index rows, Index columns)
      : columns_(columns),
        stride_(round_up(columns, 2 * kLineFloats) + kLineFloats),
        memory_(stream, rows * stride_) {}

  [[nodiscard]] float* row(Index index) const { return &memory_[index * stride_]; }
  [[nodiscard]] Tensor first(Index rows) const { return first(rows, columns_); }
  [[nodiscard]] Tensor first(Index rows, Index columns) const {
    return {memory_.data(), DType::float32, 2, {rows, columns}, {stride_, 1}};
  }

 private:
  Index columns_, stride_;
  Workspace<float> memory_;
};

// Of a contiguous tensor, which may be absent.
void zero(const Tensor& tensor);

void gather_rows(const Tensor& matrix, std::span<const Index> rows, const Scratch& to);

// `matrix` is contiguous.
void scatter_rows(const Scratch& from, std::span<const Index> rows, const Tensor& matrix);

void add_column_sums(const Stream& stream, const Scratch& terms, Index rows, const Tensor& sums);

}  // namespace xpufuse::cpu::XPUFUSE_ISA
