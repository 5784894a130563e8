// A work-group has a square of the result, and all of its operands in local memory.
#include "gpu/gemm/short_product.h"

#include "gpu/local_quads.h"
#include "math/activations.h"

namespace xpufuse::gpu {
namespace {

// A work-item has a quad of lines on each side. They are kApart apart, so that its neighbours write
// neighbouring results.
constexpr int kApart = 16;
constexpr int kSide = kApart * kVectorWidth;
constexpr int kPitch = kSide + kVectorWidth;
static_assert(kApart * kApart == kGroupSize);

// The rows of the left operand, or the columns of the right one.
struct Lines {
  const float* data;
  Index line_stride, term_stride;
  int count;

  static Lines of(const Tensor& matrix) {
    return {static_cast<const float*>(matrix.data), matrix.strides[0], matrix.strides[1],
            static_cast<int>(matrix.shape[0])};
  }

  // A row for each term, in which each work-item's lines are together.
  XPUFUSE_DEVICE void stage(const WorkGroup& group, int first, int terms, float* local) const {
#pragma unroll 2 * kLoadsInFlight
    for (int done = 0; done < kSide * kMostTermsUnsplit; done += kGroupSize) {
      const int at = done + group.item();
      const int line = term_stride == 1 ? at / kMostTermsUnsplit : at % kSide;
      const int term = term_stride == 1 ? at % kMostTermsUnsplit : at / kSide;
      const bool is_present = first + line < count && term < terms;
      local[term * kPitch + line % kApart * kVectorWidth + line / kApart] =
          is_present ? data[(first + line) * line_stride + term * term_stride] : 0;
    }
  }
};

struct ShortProduct {
  static constexpr int kOperandFloats = kMostTermsUnsplit * kPitch;
  static constexpr int kLocalFloats = 2 * kOperandFloats;
  Lines rows, columns;
  int terms, squares_across;
  float *out, *bias, *residual, *pre_activation;
  Activation activation;

  using Sums = std::array<Quad, kVectorWidth>;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const int first_row = static_cast<int>(group.id() / squares_across) * kSide;
    const int first_column = static_cast<int>(group.id() % squares_across) * kSide;
    rows.stage(group, first_row, terms, group.local());
    columns.stage(group, first_column, terms, group.local() + kOperandFloats);
    group.barrier();

    const int down = group.item() / kApart;
    const int across = group.item() % kApart;
    Sums sums{};
#pragma unroll kLoadsInFlight
    for (int at = 0; at < terms * kPitch; at += kPitch) {
      const Quad left = load_quad(&group.local()[at + down * kVectorWidth]);
      const Quad right = load_quad(&group.local()[kOperandFloats + at + across * kVectorWidth]);
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) add_scaled(sums[i], left[i], right);
    }
    finish(first_row + down, first_column + across, sums);
  }

  XPUFUSE_DEVICE void finish(int row, int column, Sums& sums) const {
    // Calls visit(sum, element) with those of a matrix whose rows are `pitch` apart, if it is
    // there.
    const auto for_each = [&](float* matrix, Index pitch, const auto& visit) XPUFUSE_INLINE_LAMBDA {
      if (matrix == nullptr) return;
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) {
        if (row + i * kApart >= rows.count) break;
        // NOLINTNEXTLINE(misc-const-correctness): some visits write there.
        float* const first = matrix + (row + i * kApart) * pitch + column;
#pragma unroll
        for (int j = 0; j < kVectorWidth; ++j) {
          if (column + j * kApart < columns.count) visit(sums[i][j], first[Index{j} * kApart]);
        }
      }
    };
    const auto add = [](float& sum, float term) { sum += term; };
    const auto store = [](float sum, float& element) { element = sum; };

    for_each(bias, 0, add);
    for_each(pre_activation, columns.count, store);
    math::Activations::visit(activation, [&](auto each) {
#pragma unroll
      for (Quad& quad : sums) {
#pragma unroll
        for (float& sum : quad) sum = each.value(sum);
      }
    });
    for_each(residual, columns.count, add);
    for_each(out, columns.count, store);
  }
};

}  // namespace

void short_product(const Stream& stream, const Tensor& left, const Tensor& right,
                   const Epilogue& epilogue, const Tensor& out) {
  const auto floats = [](const Tensor& tensor) { return static_cast<float*>(tensor.data); };
  const auto across = static_cast<int>(ceil_div(out.shape[1], kSide));
  launch(
      stream, ceil_div(out.shape[0], kSide) * across,
      ShortProduct{Lines::of(left), Lines::of(right.transposed()), static_cast<int>(left.shape[1]),
                   across, floats(out), floats(epilogue.bias), floats(epilogue.residual),
                   floats(epilogue.pre_activation), epilogue.activation});
}

}  // namespace xpufuse::gpu
