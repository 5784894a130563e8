// A work-item keeps a column of the right operand in registers. The rows of the left one pass by in
// local memory.
#include "gpu/gemm/short_product.h"

#include <bit>

#include "gpu/gemm/scalar_epilogue.h"
#include "gpu/local_quads.h"

namespace xpufuse::gpu {
namespace {

struct StridedMatrix {
  const float* data;
  Index row_stride, column_stride;

  static StridedMatrix of(const Tensor& matrix) {
    return {static_cast<const float*>(matrix.data), matrix.strides[0], matrix.strides[1]};
  }

  [[nodiscard]] XPUFUSE_DEVICE float at(Index row, Index column) const {
    return data[row * row_stride + column * column_stride];
  }
};

struct ShortProduct {
  static constexpr int kRows = 64;
  // The padding puts neighbouring rows into different banks.
  static constexpr int kPitch = kMostTermsUnsplit + kVectorWidth;
  static constexpr int kLocalFloats = kRows * kPitch;
  StridedMatrix left, right;
  ScalarEpilogue epilogue;
  int rows, terms, columns;
  int width;  // A work-group's columns, a power of two. Its other work-items take other rows.
  int groups_across;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const auto first_row = static_cast<int>(group.id() / groups_across) * kRows;
    const int own_rows = smaller(kRows, rows - first_row);
#pragma unroll kLoadsInFlight
    for (int at = group.item(); at < kRows * kMostTermsUnsplit; at += kGroupSize) {
      const int row = at / kMostTermsUnsplit;
      const int term = at % kMostTermsUnsplit;
      group.local()[row * kPitch + term] =
          row < own_rows && term < terms ? left.at(first_row + row, term) : 0;
    }
    group.barrier();

    const int column = static_cast<int>(group.id() % groups_across) * width + group.item() % width;
    if (column >= columns) return;
    std::array<Quad, kMostTermsUnsplit / kVectorWidth> factors;
#pragma unroll
    for (int term = 0; term < kMostTermsUnsplit; ++term) {
      factors[term / kVectorWidth][term % kVectorWidth] = term < terms ? right.at(term, column) : 0;
    }
    const float bias = epilogue.bias.get_or(column, 0);
#pragma unroll 1
    for (int row = group.item() / width; row < own_rows; row += kGroupSize / width) {
      float sum = 0;
#pragma unroll
      for (int term = 0; term < kMostTermsUnsplit; term += kVectorWidth) {
        if (term == kMostTermsUnsplit / 2 && terms <= term) break;
        const Quad values = load_quad(&group.local()[row * kPitch + term]);
        sum = add_products(sum, values, factors[term / kVectorWidth]);
      }
      epilogue.write(Index{first_row + row} * columns + column, sum + bias);
    }
  }
};

}  // namespace

void short_product(const Stream& stream, const Tensor& left, const Tensor& right,
                   const Epilogue& epilogue, const Tensor& out) {
  const auto rows = static_cast<int>(out.shape[0]);
  const auto columns = static_cast<int>(out.shape[1]);
  const auto width = static_cast<int>(std::bit_ceil<unsigned>(std::min(columns, kGroupSize)));
  const auto groups_across = static_cast<int>(ceil_div(columns, width));
  launch(stream, ceil_div(rows, ShortProduct::kRows) * groups_across,
         ShortProduct{StridedMatrix::of(left), StridedMatrix::of(right),
                      ScalarEpilogue::of(epilogue, out), rows, static_cast<int>(left.shape[1]),
                      columns, width, groups_across});
}

}  // namespace xpufuse::gpu
