// Quantized products of many 16-bit rows, forward and backward. The weight's codes go to local
// memory as they are, and become left tiles in registers. x is the right tiles.
#include "common/workspace.h"
#include "gpu/device/matrix_units.h"
#include "gpu/gemm/slices.h"
#include "gpu/quantized/tile_output.h"
#include "gpu/quantized/tiled_product.h"
#include "gpu/quantized/weight_tiles.h"

namespace xpufuse::gpu::XPUFUSE_TILES {
namespace {

// A work-group makes so many outputs of a block of rows, `depth` terms in a step.
constexpr int kOutputs = 128;
struct Shape {
  int rows, depth;
  int resident_groups;
};
constexpr Shape kFewRows{32, 128, 4};
constexpr Shape kManyRows{128, 64, 2};
// Two short blocks, which each dequantize the weight, take about as long as a tall one.
constexpr int kMostFewRows = 2 * kFewRows.rows;

// So many blocks of rows take the weight in turn, while the cache holds them.
constexpr int kBlocksInBand = 8;

template <Quantization kKind, DType kDType, bool kBackward, Shape kShape>
struct Multiply {
  static constexpr int kRows = kShape.rows;
  static constexpr int kDepth = kShape.depth;
  static constexpr int kSubGroups = kOutputs / kSubGroupSize;
  static constexpr int kResidentGroups = kShape.resident_groups;
  static constexpr int kRightTiles = kRows / kTileSide;

  using Weight = WeightTiles<kKind, kDType, kBackward, kOutputs, kDepth>;
  using Rows = LocalMatrix<kDepth>;
  using RowCopy = BlockCopy<kRows, kDepth / kChunkValues, kOutputs>;
  using Sums = std::array<std::array<SumTile, kLeftTiles>, kRightTiles>;

  // Local memory has NF4's levels and two stages, each with a step's x, codes and tables.
  static constexpr int kRowFloats = Rows::size(kRows) / 2;
  static constexpr int kStageFloats = kRowFloats + Weight::kCodeWords + Weight::kTableFloats;
  static constexpr int kLocalBytes = (Weight::kLevelFloats + 2 * kStageFloats) * sizeof(float);
  // At the end a stage holds 16 rows of sums. The padding spreads them over the banks.
  static constexpr int kSumPitch = kOutputs + 4;
  static_assert(kTileSide * kSumPitch <= kStageFloats);

  Weight weight;
  AlignedRows x, hidden, up;
  TileOutput<kDType, !kBackward> output;
  unsigned row_blocks, output_blocks;
  int steps, steps_in_slice;

  struct Place {
    Index row;
    int output, slice;
  };

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const Place place = place_of(static_cast<unsigned>(group.id()));
    weight.prepare(group);
    Sums sums{};
    add_weight(group, place, sums);
    if (place.slice == 0) add_adapter(group, place, sums);
    write(group, place, sums);
  }

  [[nodiscard]] XPUFUSE_DEVICE Place place_of(unsigned id) const {
    const unsigned block = id % (row_blocks * output_blocks);
    const unsigned first = block / (kBlocksInBand * output_blocks) * kBlocksInBand;
    const auto height = smaller<unsigned>(row_blocks - first, kBlocksInBand);
    const unsigned in_band = block - first * output_blocks;
    return {Index{first + in_band % height} * kRows, static_cast<int>(in_band / height * kOutputs),
            static_cast<int>(id / (row_blocks * output_blocks))};
  }

  static XPUFUSE_DEVICE float* stage(const WorkGroup& group, int step) {
    return group.local() + Weight::kLevelFloats + (step & 1) * kStageFloats;
  }
  static XPUFUSE_DEVICE Rows rows_in(float* stage) {
    return {reinterpret_cast<std::uint16_t*>(stage)};
  }
  static XPUFUSE_DEVICE std::uint32_t* codes_in(float* stage) {
    return reinterpret_cast<std::uint32_t*>(stage + kRowFloats);
  }
  static XPUFUSE_DEVICE float* tables_in(float* stage) {
    return stage + kRowFloats + Weight::kCodeWords;
  }

  XPUFUSE_DEVICE void add_weight(const WorkGroup& group, const Place& place, Sums& sums) const {
    const int first = place.slice * steps_in_slice;
    const int end = smaller(first + steps_in_slice, steps);
    RowCopy rows = start_rows(group, x, place, first * kDepth, end * kDepth);
    auto cursor = weight.start(group, place.output, first * kDepth, end * kDepth);
    const auto copy_next = [&](float* to) __attribute__((always_inline)) {
      copy_next_rows(group, rows, rows_in(to));
      Weight::copy_next_codes(group, cursor, codes_in(to));
      commit_copies();
    };
    copy_next(stage(group, first));

#pragma unroll 1
    for (int step = first; step < end; ++step) {
      float* const own = stage(group, step);
      weight.store_next_tables(group, cursor, tables_in(own));
      await_copies<0>();
      group.barrier();
      const auto add = [&](const LeftTiles& left, int depth) __attribute__((always_inline)) {
        multiply(group, left, rows_in(own), depth, sums);
      };
      const auto copy = [&]() __attribute__((always_inline)) { copy_next(stage(group, step + 1)); };
      weight.for_each(group, {codes_in(own), tables_in(own)}, add, copy);
    }
    await_copies<0>();
    group.barrier();
  }

  // More terms of the same sums, whose left tiles are read from `up` as it is.
  XPUFUSE_DEVICE void add_adapter(const WorkGroup& group, const Place& place, Sums& sums) const {
    const Rows rows = rows_in(stage(group, 0));
    RowCopy copy = start_rows(group, hidden, place, 0, hidden.pitch);
#pragma unroll 1
    for (int first = 0; first < up.pitch; first += kDepth) {
      copy_next_rows(group, copy, rows);
      commit_copies();
      await_copies<0>();
      group.barrier();
#pragma unroll 1
      for (int depth = 0; depth < smaller(kDepth, up.pitch - first); depth += kTileSide) {
        multiply(group, read_up(group, place, first + depth), rows, depth, sums);
      }
      group.barrier();
    }
  }

  [[nodiscard]] XPUFUSE_DEVICE LeftTiles read_up(const WorkGroup& group, const Place& place,
                                                 int depth) const {
    LeftTiles left;
#pragma unroll
    for (int i = 0; i < kOutputsOfItem; ++i) {
      const Index row = smaller(place.output + first_output(group) + i, output.outputs - 1);
      const auto* pairs = reinterpret_cast<const std::uint32_t*>(up.data + row * up.pitch);
#pragma unroll
      for (int pair = 0; pair < kColumnsOfItem / 2; ++pair) {
        const int column = depth + tile_column(group, 2 * pair);
        left[i / kRowsOfItem][i % kRowsOfItem][pair] = column < up.pitch ? pairs[column / 2] : 0;
      }
    }
    return left;
  }

  [[nodiscard]] XPUFUSE_DEVICE RowCopy start_rows(const WorkGroup& group, AlignedRows from,
                                                  const Place& place, int first, int end) const {
    return {group,
            from.data,
            from.pitch / kChunkValues,
            place.row,
            first / kChunkValues,
            output.rows,
            smaller(end, from.pitch) / kChunkValues};
  }

  static XPUFUSE_DEVICE void copy_next_rows(const WorkGroup& group, RowCopy& copy, Rows to) {
    copy.start(group, [&](int row, int chunk) {
      return to.data + Rows::offset(row, chunk * kChunkValues);
    });
    copy.move_right();
  }

  static XPUFUSE_DEVICE void multiply(const WorkGroup& group, const LeftTiles& left, Rows rows,
                                      int depth, Sums& sums) {
#pragma unroll
    for (int j = 0; j < kRightTiles; ++j) {
      const auto right = load_right<kDType>(group, rows, j * kTileSide, depth);
#pragma unroll
      for (int i = 0; i < kLeftTiles; ++i) multiply_add(sums[j][i], left[i], right);
    }
  }

  // Through local memory, a tile's rows at a time, so that the epilogue is compiled once.
  XPUFUSE_DEVICE void write(const WorkGroup& group, const Place& place, const Sums& sums) const {
#pragma unroll 1
    for (int tile = 0; tile < kRightTiles; ++tile) {
      const Index row = place.row + Index{tile} * kTileSide;
      if (row >= output.rows) break;
      float* const staged = stage(group, tile);
#pragma unroll
      for (int j = 0; j < kRightTiles; ++j) {
        // From j == tile a compiler would make an index, and keep the sums in memory.
        if ((1 << tile >> j & 1) != 0) stage_sums(group, sums[j], staged);
      }
      group.barrier();
      if (const int own = place.output + group.item(); own < output.outputs) {
        output.template write<kSumPitch>(staged + group.item(), place.slice, row, own);
      }
    }
  }

  static XPUFUSE_DEVICE void stage_sums(const WorkGroup& group,
                                        const std::array<SumTile, kLeftTiles>& sums, float* to) {
#pragma unroll
    for (int c = 0; c < kColumnsOfItem; ++c) {
      std::array<float, kOutputsOfItem> values;
#pragma unroll
      for (int i = 0; i < kOutputsOfItem; ++i)
        values[i] = sums[i / kRowsOfItem][i % kRowsOfItem][c];
      const int at = tile_column(group, c) * kSumPitch + first_output(group);
      Together<float, kOutputsOfItem>::write(to + at, values);
    }
  }
};

template <Quantization kKind, DType kDType, bool kBackward, Shape kShape>
void launch_product(const Stream& stream, const TiledProduct& job) {
  using Kernel = Multiply<kKind, kDType, kBackward, kShape>;
  const auto& [weight, adapter, epilogue, out] = job.product;
  const Index row_blocks = ceil_div(out.shape[0], kShape.rows);
  const Index output_blocks = ceil_div(out.shape[1], kOutputs);
  const Index steps = ceil_div(job.x.pitch, kShape.depth);
  const Index steps_in_slice = blocks_in_a_slice(row_blocks * output_blocks, steps,
                                                 count_cores(stream) * kShape.resident_groups);
  const Index slices = ceil_div(steps, steps_in_slice);
  Workspace<float> parts;
  if (slices > 1) parts = {stream, slices * out.numel()};

  launch_on_tiles(stream, slices * row_blocks * output_blocks,
                  Kernel{typename Kernel::Weight(weight),
                         job.x,
                         job.hidden,
                         job.up,
                         {DecodedOutput::of(job.product, job.is_gated), parts.data(), out.shape[0],
                          static_cast<int>(out.shape[1])},
                         static_cast<unsigned>(row_blocks),
                         static_cast<unsigned>(output_blocks),
                         static_cast<int>(steps),
                         static_cast<int>(steps_in_slice)});
  if (slices > 1) {
    add_slices(stream, parts.data(), static_cast<int>(slices), epilogue, out, job.is_gated);
  }
}

template <Quantization kKind, DType kDType, bool kBackward>
void launch_in_shape(const Stream& stream, const TiledProduct& job) {
  (job.product.out.shape[0] <= kMostFewRows
       ? launch_product<kKind, kDType, kBackward, kFewRows>
       : launch_product<kKind, kDType, kBackward, kManyRows>)(stream, job);
}

template <Quantization kKind, DType kDType>
void launch_pass(const Stream& stream, const TiledProduct& job) {
  (job.backward ? launch_in_shape<kKind, kDType, true>
                : launch_in_shape<kKind, kDType, false>)(stream, job);
}

void quantized_product_on_tiles(const Stream& stream, const TiledProduct& job) {
  visit_kind(job.product.weight.kind, [&](auto kind) {
    constexpr Quantization kKind = decltype(kind)::value;
    (job.product.out.dtype == DType::float16 ? launch_pass<kKind, DType::float16>
                                             : launch_pass<kKind, DType::bfloat16>)(stream, job);
  });
}
XPUFUSE_REGISTER(quantized_product_on_tiles);

}  // namespace
}  // namespace xpufuse::gpu::XPUFUSE_TILES
