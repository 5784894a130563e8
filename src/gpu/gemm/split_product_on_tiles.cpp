// The right operand is split in registers as it is loaded, and its lines are the tiles' rows. The
// left one, which every sub-group needs, is split beforehand, and its lines are the tiles' columns.
#include "common/workspace.h"
#include "gpu/gemm/short_product.h"
#include "gpu/gemm/slices.h"
#include "gpu/gemm/split_operand.h"
#include "gpu/gemm/split_output.h"
#include "gpu/gemm/split_product.h"
#include "gpu/gemm/split_stage.h"

namespace xpufuse::gpu::XPUFUSE_TILES {
namespace {

constexpr int kResidentTiles = 2;

struct Product {
  Operand lines, columns;
  SplitOperand split_columns;
  Output output;
  int line_tiles, column_tiles, blocks, slice_blocks;

  // In bands of columns, so that the work-groups that run together share both operands.
  [[nodiscard]] XPUFUSE_DEVICE Task task_of(const WorkGroup& group) const {
    constexpr unsigned kBand = 16;
    const auto id = static_cast<unsigned>(group.id());
    const unsigned tiles = line_tiles * column_tiles;
    const unsigned first = id % tiles / (kBand * line_tiles) * kBand;
    const unsigned within = id % tiles - first * line_tiles;
    const unsigned width = smaller(kBand, column_tiles - first);
    const auto slice = static_cast<int>(id / tiles);
    return {static_cast<int>(within / width) * kGroupLines,
            static_cast<int>(first + within % width) * kColumns, slice, slice * slice_blocks,
            smaller((slice + 1) * slice_blocks, blocks)};
  }

  XPUFUSE_DEVICE void fetch(const WorkGroup& group, const Task& task, int block,
                            Stage& stage) const {
    split_columns.for_each_chunk<kColumns>(group, stage.matrix(), block, task.first_column,
                                           [](auto* near, auto* far) { copy_chunk(near, far); });
    if (const int first = item_of(group) * kVectorWidth; first < kColumns) {
      copy_chunk(&stage.units[first],
                 split_columns.units + split_columns.index(block, task.first_column) + first);
    }
    commit_copies();
  }
};

template <bool kAlongLines>
struct Multiply : Product {
  static constexpr int kSubGroups = kGroupLines / kSubGroupSize;
  static constexpr int kResidentGroups = kResidentTiles;
  // Without copies in the background, the lines come straight from memory.
  static constexpr int kLocalBytes =
      sizeof(Shared) + (kCopiesInBackground ? 2 * sizeof(LocalBlock<kAlongLines>) : 0);
  using Sums = std::array<LineSums, kColumnTiles>;

  static XPUFUSE_DEVICE SplitBlock split_up(const WorkGroup& group, const Block& values,
                                            int blocks_done, Shared& shared, Sums& sums) {
    SplitBlock split;
    ForLines<RunningLine> running;
    ForLines<Magnitudes> magnitudes;
    bool outgrows = false;
#pragma unroll
    for (int j = 0; j < kOwnLines; ++j) {
      running[j] = shared.line(group, j);
      magnitudes[j] = Magnitudes::of(values[j]);
      outgrows |= running[j].is_outgrown_by(magnitudes[j].largest);
    }
    if (in_any_lane(group, outgrows)) {
#pragma unroll
      for (int j = 0; j < kOwnLines; ++j) {
        const float factor =
            running[j].grow(largest_in_line(group, magnitudes[j].largest), blocks_done);
#pragma unroll
        for (LineSums& tile : sums) {
#pragma unroll
          for (float& sum : tile[j]) sum *= factor;
        }
      }
    }
#pragma unroll
    for (int j = 0; j < kOwnLines; ++j) {
      if (running[j].scale().loses_bits(magnitudes[j])) running[j].lossy_blocks += 1;
      split.set_line(j, values[j], running[j].scale().scale());
      shared.line(group, j) = running[j];
    }
    return split;
  }

  XPUFUSE_DEVICE Block load_directly(const WorkGroup& group, const Task& task, int block) const {
    const int own = task.first_line + first_own_line(group);
    if (kCopiesInBackground) return lines.load_any(group, own, block);
    return lines.load<kAlongLines>(group, own, block);
  }

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    auto& shared = *reinterpret_cast<Shared*>(group.local());
    auto* unsplit = reinterpret_cast<LocalBlock<kAlongLines>*>(&shared + 1);
    const Task task = task_of(group);
    if (item_of(group) == 0) shared.task = task;
#pragma unroll
    for (int j = 0; j < kOwnLines; ++j) shared.line(group, j) = {};
    const auto is_copied = [&](int block) {
      return kCopiesInBackground && block < lines.regular_blocks;
    };
    const auto start_loading = [&](int block) {
      if (is_copied(block)) unsplit[block & 1].start_copying(group, lines, task.first_line, block);
      fetch(group, task, block, shared.stages[block & 1]);
    };

    Sums sums{};
    SplitBlock split;
    ColumnUnits column;
    // Backwards, so that a whole block is left as the guard's witness.
    start_loading(task.end_block - 1);
#pragma unroll 1
    for (int block = task.end_block - 1; block >= task.first_block; --block) {
      await_copies<0>();
      group.barrier();
      Stage& stage = shared.stages[block & 1];
      const float unit = stage.units[item_of(group) % kColumns];
      const Block values = is_copied(block) ? unsplit[block & 1].load(group)
                                            : load_directly(group, shared.task, block);
      if (block > task.first_block) start_loading(block - 1);
      split = split_up(group, values, task.end_block - 1 - block, shared, sums);
      column.add(unit);
      const int present = output.columns - task.first_column;
#pragma unroll
      for (int tile = 0; tile < kColumnTiles; ++tile) {
        // This also keeps the compiler from starting more tiles at once than fit the registers.
        if (tile % kTilesAtOnce == 0 && tile > 0 && tile * kTileSide >= present) break;
        stage.multiply(group, split, tile, sums[tile]);
      }
    }
    if (item_of(group) < kColumns) shared.columns[item_of(group)] = column;
    finish(group, shared, split, sums);
  }

  XPUFUSE_DEVICE void finish(const WorkGroup& group, Shared& shared, SplitBlock& last,
                             Sums& sums) const {
    const Task& task = shared.task;
    group.barrier();
    shared.stages[task.first_block % 2].drop_signs(group, last);
#pragma unroll
    for (int j = 0; j < kOwnLines; ++j) {
      float& lossy = shared.line(group, j).lossy_blocks;
      lossy = total_in_line(group, lossy) / kLanesInRow;
    }
    group.barrier();

    bool has_doubts = false;
#pragma unroll
    for (int tile = 0; tile < kColumnTiles; ++tile) {
      const SumSet doubtful = shared.doubtful(group, tile, last, sums[tile]);
      shared.doubts[tile][item_of(group)] = doubtful;
      has_doubts |= doubtful != 0;
      for_each_sum([&](int j, int c, SumSet /*bit*/) {
        sums[tile][j][c] *= shared.line(group, j).scale().unit();
      });
    }

    const auto place = [&](int tile) {
      return Output::Place{task.slice, task.first_line + first_own_line(group),
                           task.first_column + tile * kTileSide};
    };
    if (output.is_plain && !in_any_lane(group, has_doubts)) {
#pragma unroll
      for (int tile = 0; tile < kColumnTiles; ++tile) {
        output.write_plain(group, place(tile), sums[tile]);
      }
      return;
    }
    // The tiles move up in turn, so that this long code is there once and indexes no register.
#pragma unroll 1
    for (int tile = 0; tile < kColumnTiles; ++tile) {
      const Recount recount{lines, columns, place(tile).first_column, task.first_block * kBlock,
                            smaller(task.end_block * kBlock, lines.depth)};
      recount.mend(group, place(tile).first_line, shared.doubts[tile][item_of(group)], sums[0]);
      output.write(group, place(tile), sums[0]);
#pragma unroll
      for (int next = 1; next < kColumnTiles; ++next) sums[next - 1] = sums[next];
    }
  }
};

template <template <bool> class Kernel, class... Arguments>
void launch_to_suit(const Stream& stream, Index groups, const Operand& operand,
                    const Arguments&... arguments) {
  if (operand.runs_along_lines()) {
    launch_on_tiles(stream, groups, Kernel<true>{arguments...});
  } else {
    launch_on_tiles(stream, groups, Kernel<false>{arguments...});
  }
}

void split_product(const Stream& stream, const Tensor& left, const Tensor& right,
                   const Epilogue& epilogue, const Tensor& out) {
  if (left.shape[1] <= kMostTermsUnsplit) {
    short_product(stream, left, right, epilogue, out);
    return;
  }
  const auto lines = Operand::of(right.transposed());
  const auto columns = Operand::of(left);
  const Index blocks = ceil_div(lines.depth, kBlock);
  const Index padded = round_up(columns.lines, kGroupLines);
  const Workspace<std::uint16_t> parts(stream, blocks * padded * SplitOperand::kLineValues);
  const Workspace<float> units(stream, blocks * padded);
  const SplitOperand split{parts.data(), units.data(), static_cast<int>(padded)};
  launch_to_suit<SplitBeforehand>(stream, blocks * padded / kGroupLines, columns, columns, split);

  const Index line_tiles = ceil_div(lines.lines, kGroupLines);
  const Index column_tiles = ceil_div(columns.lines, kColumns);
  const Index tiles = line_tiles * column_tiles;
  const Index slice_blocks = blocks_in_a_slice(tiles, blocks, kResidentTiles * count_cores(stream));
  const Index slices = ceil_div(blocks, slice_blocks);
  Output output = Output::of(out, epilogue);
  Workspace<float> partial;
  if (slices > 1) {
    partial = {stream, slices * out.numel()};
    output = Output::of(out.dense_like(partial.data(), false), {});
  }
  launch_to_suit<Multiply>(stream, tiles * slices, lines,
                           Product{lines, columns, split, output, static_cast<int>(line_tiles),
                                   static_cast<int>(column_tiles), static_cast<int>(blocks),
                                   static_cast<int>(slice_blocks)});
  if (slices > 1) add_slices(stream, partial.data(), static_cast<int>(slices), epilogue, out);
}
XPUFUSE_REGISTER(split_product);

}  // namespace
}  // namespace xpufuse::gpu::XPUFUSE_TILES
