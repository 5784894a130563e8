// The right operand goes from memory into registers, where it is split. Its lines are the tiles'
// rows. The left one, which every sub-group needs, is split beforehand and comes through local
// memory as the tiles' columns.
#include "common/workspace.h"
#include "gpu/gemm/slices.h"
#include "gpu/gemm/split_output.h"
#include "gpu/gemm/split_product.h"

namespace xpufuse::gpu::XPUFUSE_TILES {
namespace {

constexpr DType kPart = DType::float16;

XPUFUSE_DEVICE float largest_in_line(const WorkGroup& group, float value) {
  return across_row(group, value, [](float a, float b) { return maximum(a, b); });
}
XPUFUSE_DEVICE float total_in_line(const WorkGroup& group, float value) {
  return across_row(group, value, [](float a, float b) { return a + b; });
}

template <bool kAlongLines>
struct SplitBeforehand {
  static constexpr int kSubGroups = kGroupLines / kSubGroupSize;
  static constexpr int kResidentGroups = 4;
  static constexpr int kLocalBytes = 2 * SplitOperand::Local::size(kGroupLines);
  Operand from;
  SplitOperand to;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const int tiles = to.padded_lines / kGroupLines;
    const int block = static_cast<int>(group.id() / tiles);
    const int first_line = static_cast<int>(group.id() % tiles) * kGroupLines;
    const int own = first_own_line(group);
    const Block values = from.load<kAlongLines>(group, first_line + own, block);
    const SplitOperand::Local local{reinterpret_cast<std::uint16_t*>(group.local())};
    SplitBlock split;
#pragma unroll
    for (int j = 0; j < kOwnLines; ++j) {
      const auto magnitudes = Magnitudes::of(values[j]);
      const float largest = largest_in_line(group, magnitudes.largest);
      const auto scale = LineScale::of(largest);
      const bool is_lossy = largest_in_line(group, scale.loses_bits(magnitudes) ? 1 : 0) > 0;
      const float unit = largest == 0 ? 0 : scale.unit();
      if (group.lane() % kLanesInRow == 0) {
        to.units[to.index(block, first_line + own + j)] = is_lossy ? -unit : unit;
      }
      split.set_line(j, values[j], scale.scale());
#pragma unroll
      for (int v = 0; v < kOwnDepth; v += 2) {
        const int column = v / kColumnsOfItem * kTileSide + tile_column(group, v % kColumnsOfItem);
        const auto word_at = [&](int first) {
          return reinterpret_cast<LocalWord*>(local.data + local.offset(own + j, first + column));
        };
        *word_at(0) = SplitBlock::word(split.high, j, v);
        *word_at(kBlock) = SplitBlock::word(split.low, j, v);
      }
    }
    group.barrier();
    to.for_each_chunk<kGroupLines>(group, local, block, first_line, [](auto* near, auto* far) {
      Vectors::store({far}, 0, Vectors::convert({}, Vectors::load({near}, 0)));
    });
  }
};

// As many as leave a work-item registers for two blocks of its lines.
constexpr int kColumns = kLanesInRow > 1 ? 128 : 64;
constexpr int kColumnTiles = kColumns / kTileSide;
constexpr int kTilesAtOnce = kLanesInRow > 1 ? 2 : 1;
constexpr int kResidentTiles = 2;

// One block of the columns.
struct Stage {
  std::array<std::uint16_t, SplitOperand::Local::size(kColumns)> parts;
  std::array<float, kColumns> units;

  [[nodiscard]] XPUFUSE_DEVICE SplitOperand::Local matrix() { return {parts.data()}; }

  // Adds a block's products to the sums, in ordinary arithmetic: matrix units may truncate.
  XPUFUSE_DEVICE void add(const WorkGroup& group, int tile,
                          const std::array<SumTile, kOwnTiles>& products, LineSums& sums) const {
    for_each_sum([&](int j, int c, SumSet /*bit*/) {
      const float unit = __builtin_fabsf(units[tile * kTileSide + tile_column(group, c)]);
      sums[j][c] = std::fma(products[j / kRowsOfItem][j % kRowsOfItem][c], unit, sums[j][c]);
    });
  }

  XPUFUSE_DEVICE void multiply(const WorkGroup& group, const SplitBlock& split, int tile,
                               LineSums& sums) {
    std::array<SumTile, kOwnTiles> products{};
    std::array<RightTile<kPart>, kSteps> high;
    // The small terms first, so that they are not rounded beside the large ones.
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      high[step] = load_right<kPart>(group, matrix(), tile * kTileSide, step * kTileSide);
      const auto low =
          load_right<kPart>(group, matrix(), tile * kTileSide, kBlock + step * kTileSide);
#pragma unroll
      for (int t = 0; t < kOwnTiles; ++t) multiply_add(products[t], split.low[t][step], high[step]);
#pragma unroll
      for (int t = 0; t < kOwnTiles; ++t) multiply_add(products[t], split.high[t][step], low);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      // With eight lanes a right tile takes too many registers to keep.
      if (kTileRows == 8)
        high[step] = load_right<kPart>(group, matrix(), tile * kTileSide, step * kTileSide);
#pragma unroll
      for (int t = 0; t < kOwnTiles; ++t)
        multiply_add(products[t], split.high[t][step], high[step]);
    }
    add(group, tile, products, sums);
  }

  // The products of the high parts, which must have lost their signs.
  XPUFUSE_DEVICE LineSums magnitudes(const WorkGroup& group, const SplitBlock& split, int tile) {
    std::array<SumTile, kOwnTiles> products{};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto high = load_right<kPart>(group, matrix(), tile * kTileSide, step * kTileSide);
#pragma unroll
      for (int t = 0; t < kOwnTiles; ++t) multiply_add(products[t], split.high[t][step], high);
    }
    LineSums sums{};
    add(group, tile, products, sums);
    return sums;
  }

  XPUFUSE_DEVICE void drop_signs(const WorkGroup& group, SplitBlock& split) {
    constexpr std::uint32_t kMagnitudes = 0x7FFF7FFF;
    for (int at = item_of(group); at < kColumns * kBlock / 2; at += kGroupLines) {
      const int offset = SplitOperand::Local::offset(at / (kBlock / 2), at % (kBlock / 2) * 2);
      *reinterpret_cast<LocalWord*>(parts.data() + offset) &= kMagnitudes;
    }
#pragma unroll
    for (int j = 0; j < kOwnLines; ++j) {
#pragma unroll
      for (int v = 0; v < kOwnDepth; v += 2) SplitBlock::word(split.high, j, v) &= kMagnitudes;
    }
  }
};

struct Task {
  int first_line, first_column, slice, first_block, end_block;
};

// The products need every register, so what they do not read waits here.
struct alignas(16) Shared {
  std::array<Stage, 2> stages;
  std::array<ColumnUnits, kColumns> columns;
  ForLines<std::array<RunningLine, kGroupLines>> lines;  // Each work-item's own.
  std::array<std::array<std::uint16_t, kGroupLines>, kColumnTiles> doubts;
  Task task;

  [[nodiscard]] XPUFUSE_DEVICE RunningLine& line(const WorkGroup& group, int j) {
    return lines[j][item_of(group)];
  }

  // Those of a tile's sums, which still carry their lines' scales, that must be made again.
  XPUFUSE_DEVICE SumSet doubtful(const WorkGroup& group, int tile, const SplitBlock& last,
                                 const LineSums& sums) {
    const auto is_safe = [&](int j, int c, float witness) {
      const ColumnUnits column = columns[tile * kTileSide + tile_column(group, c)];
      return witness >= line(group, j).least_safe(column) && std::isfinite(sums[j][c]);
    };
    bool are_safe = true;
    for_each_sum([&](int j, int c, SumSet /*bit*/) {
      are_safe &= is_safe(j, c, __builtin_fabsf(sums[j][c]));
    });
    if (!in_any_lane(group, !are_safe)) return 0;

    // A sum can be small because its terms cancel. One block's magnitudes are a second witness.
    const LineSums witnesses = stages[task.first_block % 2].magnitudes(group, last, tile);
    SumSet found = 0;
    for_each_sum([&](int j, int c, SumSet bit) {
      if (!is_safe(j, c, maximum(__builtin_fabsf(sums[j][c]), witnesses[j][c]))) found |= bit;
    });
    return found;
  }
};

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
      const int own_line = shared.task.first_line + first_own_line(group);
      const Block values = is_copied(block)      ? unsplit[block & 1].load(group)
                           : kCopiesInBackground ? lines.load_any(group, own_line, block)
                                                 : lines.load<kAlongLines>(group, own_line, block);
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
