#include "cuda/gemm/activation.h"
#include "cuda/gemm/split_operand.h"
#include "cuda/gemm/tiling.h"
#include "gpu/device/column_sums.h"

namespace xpufuse::cuda {
namespace {

using gpu::WorkGroup;

// A work-item's four rows of four columns.
using Patch = std::array<float, 16>;
constexpr int kPatches = kBlock / 4;
static_assert(kPatches * kPatches == gpu::kGroupSize);

XPUFUSE_DEVICE float4 row_of(const Patch& patch, int row) {
  return {patch[4 * row], patch[4 * row + 1], patch[4 * row + 2], patch[4 * row + 3]};
}

XPUFUSE_DEVICE void set_row(Patch& patch, int row, float4 values) {
  patch[4 * row] = values.x;
  patch[4 * row + 1] = values.y;
  patch[4 * row + 2] = values.z;
  patch[4 * row + 3] = values.w;
}

// Half a warp holds one block of each of four rows.
XPUFUSE_DEVICE void write_split(const SplitMatrix& out, const Patch& patch, int block,
                                int first_row, int across) {
#pragma unroll
  for (int each = 0; each < 4; ++each) {
    const auto [a, b, c, d] = row_of(patch, each);
    Magnitudes magnitudes;
    magnitudes.add(a, b);
    magnitudes.add(c, d);
    magnitudes.share_largest<kPatches>();
    magnitudes.share_smallest<kPatches>();
    const auto scale = BlockScale::of(magnitudes);
    const int row = first_row + each;
    if (row >= out.rows) continue;
    const SplitPair first = split_pair<true>(a, b, scale.scale());
    const SplitPair second = split_pair<true>(c, d, scale.scale());
    char* high = out.high_part(block, row, 4 * across);
    *reinterpret_cast<uint2*>(high) = {first.high, second.high};
    *reinterpret_cast<uint2*>(high + SplitMatrix::kLowOffset) = {first.low, second.low};
    if (across == 0) {
      const Index index = out.line(block, SplitMatrix::unit_order(row));
      out.units[index] = scale.unit() * kUnitCorrection;
      out.ranges[index] = Range::of(magnitudes, scale);
    }
  }
}

// Up to this many tiles high, a launch to add up the tiles' column sums would cost more than a
// second read of the source.
constexpr int kMostTilesSummedAtOnce = 4;

// One work-group for each tile of kBlock by kBlock. With `totals`, one more row of them sums the
// whole columns.
template <bool kVectors>
struct PrepareTile {
  static constexpr int kLocalFloats = kBlock * kBlock;
  View source;
  const float* pre_activation;
  Activation activation;
  Divisor column_tiles;
  View aligned;
  SplitMatrix split, transposed;
  float* tile_sums;  // [row tiles, columns]
  float* totals;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const int2 tile = column_tiles.divide(static_cast<int>(group.id()));
    const int down = group.item() / kPatches;
    const int across = group.item() % kPatches;
    const int row = tile.x * kBlock + 4 * down;
    const int column = tile.y * kBlock + 4 * across;
    const int first_column = tile.y * kBlock + 4 * down;  // Once it is transposed.

    if (tile.x * kBlock >= source.rows.size) {
      Patch sums = sum_down(4 * down, column);
      transpose(group, sums, down, across);
      write_sums(totals, sums, first_column, across);
      return;
    }

    Patch patch = values_at(row, column);
    if (aligned.data != nullptr) write_aligned(patch, row, column);
    if (split.parts != nullptr) write_split(split, patch, tile.y, row, across);
    if (transposed.parts == nullptr && tile_sums == nullptr) return;

    transpose(group, patch, down, across);
    if (transposed.parts != nullptr) write_split(transposed, patch, tile.x, first_column, across);
    if (tile_sums != nullptr) {
      write_sums(tile_sums + Index{tile.x} * source.columns.size, patch, first_column, across);
    }
  }

  [[nodiscard]] XPUFUSE_DEVICE Patch values_at(int row, int column) const {
    Patch patch = read(source.data, row, column);
    if (activation != Activation::none) {
      activate_backward(activation, read(pre_activation, row, column), patch);
    }
    return patch;
  }

  // Of the patches at this place in every tile.
  [[nodiscard]] XPUFUSE_DEVICE Patch sum_down(int row, int column) const {
    Patch sums{};
    for (; row < source.rows.size; row += kBlock) {
      const Patch patch = values_at(row, column);
#pragma unroll
      for (int each = 0; each < 16; ++each) sums[each] += patch[each];
    }
    return sums;
  }

  // Zeros outside the matrix.
  [[nodiscard]] XPUFUSE_DEVICE Patch read(const float* data, int row, int column) const {
    Patch patch{};
#pragma unroll
    for (int each = 0; each < 4; ++each) {
      if (row + each >= source.rows.size) continue;
      if constexpr (kVectors) {
        const float* first = data + (row + each) * source.rows.inner_stride + column;
        if (column < source.columns.size) {
          set_row(patch, each, *reinterpret_cast<const float4*>(first));
        }
      } else {
        const float* line = data + source.rows.offset(row + each);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (source.columns.holds(column + i)) {
            patch[4 * each + i] = line[source.columns.offset(column + i)];
          }
        }
      }
    }
    return patch;
  }

  XPUFUSE_DEVICE void write_aligned(const Patch& patch, int row, int column) const {
#pragma unroll
    for (int each = 0; each < 4; ++each) {
      if (row + each < source.rows.size && column < source.columns.size) {
        float* first = aligned.data + (row + each) * aligned.rows.inner_stride + column;
        *reinterpret_cast<float4*>(first) = row_of(patch, each);
      }
    }
  }

  // The exclusive or keeps both the writes and the reads free of bank conflicts.
  static XPUFUSE_DEVICE void transpose(const WorkGroup& group, Patch& patch, int down, int across) {
    auto* tile = reinterpret_cast<float4*>(group.local());
#pragma unroll
    for (int each = 0; each < 4; ++each) {
      tile[(4 * across + each) * kPatches + (down ^ across)] = {patch[each], patch[4 + each],
                                                                patch[8 + each], patch[12 + each]};
    }
    group.barrier();
#pragma unroll
    for (int each = 0; each < 4; ++each) {
      set_row(patch, each, tile[(4 * down + each) * kPatches + (down ^ across)]);
    }
  }

  XPUFUSE_DEVICE void write_sums(float* out, const Patch& patch, int column, int across) const {
#pragma unroll
    for (int each = 0; each < 4; ++each) {
      const auto [a, b, c, d] = row_of(patch, each);
      float sum = (a + b) + (c + d);
#pragma unroll
      for (int mask = kPatches / 2; mask > 0; mask /= 2) sum += __shfl_xor_sync(~0U, sum, mask);
      if (across == 0 && column + each < source.columns.size) out[column + each] = sum;
    }
  }
};

// Hands out the parts of one allocation, since each costs the host microseconds.
class Carver {
 public:
  explicit Carver(char* memory) : memory_(memory) {}

  template <class T>
  T* take(Index count) {
    const Index offset = std::exchange(used_, used_ + round_up(count * sizeof(T), 256));
    return memory_ == nullptr || count == 0 ? nullptr : reinterpret_cast<T*>(memory_ + offset);
  }

  SplitMatrix take_split(const Unsplit& unsplit) {
    const int rows = unsplit.view.rows.size;
    const Index padded = round_up(rows, tile_columns_for(rows));
    const Index blocks = ceil_div(unsplit.view.columns.size, kBlock);
    return {take<char>(blocks * padded * SplitMatrix::kRowBytes),
            take<float>(blocks * padded),
            take<Range>(blocks * padded),
            rows,
            static_cast<int>(padded),
            static_cast<int>(blocks),
            unsplit};
  }

  [[nodiscard]] Index used() const { return used_; }

 private:
  char* memory_;
  Index used_ = 0;
};

}  // namespace

Prepared prepare(const Stream& stream, const View& source, Forms forms, const EpilogueGrad& grad) {
  const Index rows = source.rows.size;
  const Index columns = source.columns.size;
  const Index row_tiles = ceil_div(rows, kBlock);
  const Index column_tiles = ceil_div(columns, kBlock);
  const bool readable = source.has_aligned_rows(4);
  const bool copied = forms.aligned && (!readable || grad.activation != Activation::none);
  if (!copied && !forms.split && !forms.transposed && !grad.grad_bias) return {source};

  const auto* pre_activation = static_cast<const float*>(grad.pre_activation.data);
  const Unsplit unsplit{source, pre_activation, grad.activation, forms.has_gaps};
  Prepared result;
  View copy{nullptr, Axis::of(rows, round_up(columns, 4)), Axis::of(columns, 1)};
  const bool sums_at_once = grad.grad_bias && row_tiles <= kMostTilesSummedAtOnce;
  auto* const totals = static_cast<float*>(sums_at_once ? grad.grad_bias.data : nullptr);
  float* sums = nullptr;
  const auto carve = [&](char* memory) {
    Carver carver(memory);
    if (copied) copy.data = carver.take<float>(rows * copy.rows.inner_stride);
    if (forms.split) result.split = carver.take_split(unsplit);
    if (forms.transposed) result.transposed = carver.take_split(unsplit.transposed());
    if (grad.grad_bias && !sums_at_once) sums = carver.take<float>(row_tiles * columns);
    return carver.used();
  };
  result.memory = {stream, carve(nullptr)};
  carve(result.memory.data());
  result.aligned = copied ? copy : source;

  const auto run = [&]<bool kVectors> {
    gpu::launch(
        stream, (row_tiles + (sums_at_once ? 1 : 0)) * column_tiles,
        PrepareTile<kVectors>{source, pre_activation, grad.activation, Divisor(column_tiles), copy,
                              result.split, result.transposed, sums, totals});
  };
  if (readable && columns % 4 == 0 && View::is_aligned(pre_activation, 4)) {
    run.operator()<true>();
  } else {
    run.operator()<false>();
  }
  if (sums == nullptr) return result;
  gpu::sum_columns(
      stream, columns,
      {gpu::ColumnSum{sums, 1, row_tiles, columns, gpu::Elements::of(grad.grad_bias)}});
  return result;
}

}  // namespace xpufuse::cuda
