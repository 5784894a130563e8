// The right tile and the product in ordinary arithmetic, for devices without matrix units.
// tiles.h includes this after the layout that both implementations share.
#pragma once

namespace xpufuse::gpu::XPUFUSE_TILES {

// It stays in local memory, where the lanes all read the same values.
template <DType kDType>
struct RightTile {
  const std::uint16_t* first;
  int next_block;  // How far the block of the next eight rows is.
  bool is_transposed;

  [[nodiscard]] XPUFUSE_DEVICE float at(int k, int j) const {
    const int row = is_transposed ? k : j;
    return widen(first[row / 8 * next_block + row % 8 * 16 + (is_transposed ? j : k)], kDType);
  }
};

template <DType kDType, int kColumns>
XPUFUSE_DEVICE RightTile<kDType> load_right(const WorkGroup& /*group*/,
                                            LocalMatrix<kColumns> matrix, int row, int column) {
  return {matrix.data + matrix.offset(row, column), matrix.offset(8, 0), false};
}

template <DType kDType, int kColumns>
XPUFUSE_DEVICE RightTile<kDType> load_right_transposed(const WorkGroup& /*group*/,
                                                       LocalMatrix<kColumns> matrix, int row,
                                                       int column) {
  return {matrix.data + matrix.offset(row, column), matrix.offset(8, 0), true};
}

// A short loop, since a kernel has dozens of these and the device compiles it at run time.
template <DType kDType>
XPUFUSE_DEVICE void multiply_add(SumTile& sums, const LeftTile& left,
                                 const RightTile<kDType>& right) {
  const auto values = __builtin_bit_cast(std::array<std::uint16_t, kTileSide>, left);
#pragma nounroll
  for (int index = 0; index < kTileSide * kTileSide; ++index) {
    const int k = index / kTileSide;
    const int j = index % kTileSide;
    sums[0][j] += widen(values[k], kDType) * right.at(k, j);
  }
}

}  // namespace xpufuse::gpu::XPUFUSE_TILES
