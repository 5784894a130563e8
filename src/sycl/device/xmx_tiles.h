// The right tile and the product on XMX, which has a column of its result in each lane. So it makes
// the transposed product: our right tile is its A, in two halves, and our left tile its B.
// tiles.h includes this after the layout that both implementations share.
#pragma once

#include <sycl/ext/oneapi/bfloat16.hpp>
#include <sycl/ext/oneapi/free_function_queries.hpp>
#include <sycl/ext/oneapi/matrix/matrix.hpp>
#include <type_traits>

// The GPUs' compiler crashes on the elements of a matrix of sycl::half, so ours hold _Float16. The
// runtime compares this name with what the device supports.
template <>
constexpr const char* sycl::detail::convertTypeToMatrixTypeString<_Float16>() {
  return convertTypeToMatrixTypeString<sycl::half>();
}

namespace xpufuse::gpu::XPUFUSE_TILES {

namespace xmx = sycl::ext::oneapi::experimental::matrix;

template <DType kDType>
using Narrow = std::conditional_t<kDType == DType::float16, _Float16, sycl::ext::oneapi::bfloat16>;

template <DType kDType>
using XmxA = xmx::joint_matrix<sycl::sub_group, Narrow<kDType>, xmx::use::a, 8, kTileSide,
                               xmx::layout::row_major>;
template <DType kDType>
using XmxB = xmx::joint_matrix<sycl::sub_group, Narrow<kDType>, xmx::use::b, kTileSide, kTileRows,
                               xmx::layout::ext_intel_packed>;
using XmxC = xmx::joint_matrix<sycl::sub_group, float, xmx::use::accumulator, 8, kTileRows>;

// A lane has one of A's columns, or with eight lanes two that are neighbours.
inline constexpr int kDepthOfItem = kTileSide / kSubGroupSize;

// A joint_matrix cannot be copied, so tiles are its elements, which stay in the same registers.
template <DType kDType>
struct RightTile {
  std::array<std::array<std::uint16_t, 8 * kDepthOfItem>, 2> halves;
};

XPUFUSE_DEVICE sycl::sub_group own_sub_group() {
  return sycl::ext::oneapi::this_work_item::get_sub_group();
}

// The work-item's own, by number. joint_matrix_apply() would visit them in a loop that the GPUs'
// compiler does not always unroll, and then the tiles leave their registers.
template <class Matrix>
XPUFUSE_DEVICE auto elements_of(Matrix& matrix) {
  return sycl::ext::oneapi::detail::get_wi_data(own_sub_group(), matrix);
}

template <DType kDType, int kColumns>
XPUFUSE_DEVICE RightTile<kDType> load_right(const WorkGroup& /*group*/,
                                            LocalMatrix<kColumns> matrix, int row, int column) {
  RightTile<kDType> right;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    auto* block =
        reinterpret_cast<Narrow<kDType>*>(matrix.data + matrix.offset(row + 8 * half, column));
    XmxA<kDType> a;
    xmx::joint_matrix_load(own_sub_group(), a,
                           sycl::address_space_cast<sycl::access::address_space::local_space,
                                                    sycl::access::decorated::no>(block),
                           kTileSide);
#pragma unroll
    for (int i = 0; i < 8 * kDepthOfItem; ++i) {
      const Narrow<kDType> element = elements_of(a)[i];
      right.halves[half][i] = sycl::bit_cast<std::uint16_t>(element);
    }
  }
  return right;
}

template <DType kDType, int kColumns>
XPUFUSE_DEVICE RightTile<kDType> load_right_transposed(const WorkGroup& group,
                                                       LocalMatrix<kColumns> matrix, int row,
                                                       int column) {
  const std::uint16_t* own = matrix.data + matrix.offset(row + kDepthOfItem * group.lane(), column);
  RightTile<kDType> right;
#pragma unroll
  for (int k = 0; k < kDepthOfItem; ++k) {
#pragma unroll
    for (int j = 0; j < kTileSide; ++j) {
      const std::uint32_t pair = chunk_at(own + k * kTileSide + j / 8 * 8)[j % 8 / 2];
      right.halves[j / 8][j % 8 * kDepthOfItem + k] = pair >> j % 2 * 16;
    }
  }
  return right;
}

template <DType kDType>
XPUFUSE_DEVICE void multiply_add(SumTile& sums, const LeftTile& left,
                                 const RightTile<kDType>& right) {
  const auto element = [](std::uint16_t bits) { return sycl::bit_cast<Narrow<kDType>>(bits); };
  XmxB<kDType> b;
#pragma unroll
  for (int i = 0; i < kTileSide; ++i) elements_of(b)[i] = element(left[0][i / 2] >> i % 2 * 16);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    XmxA<kDType> a;
#pragma unroll
    for (int i = 0; i < 8 * kDepthOfItem; ++i) elements_of(a)[i] = element(right.halves[half][i]);
    XmxC c;
#pragma unroll
    for (int i = 0; i < 8; ++i) elements_of(c)[i] = sums[0][8 * half + i];
    xmx::joint_matrix_mad(own_sub_group(), c, a, b, c);
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[0][8 * half + i] = elements_of(c)[i];
  }
}

}  // namespace xpufuse::gpu::XPUFUSE_TILES
