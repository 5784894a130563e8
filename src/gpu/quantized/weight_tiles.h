// A block of a quantized weight in local memory, and the left tiles that are made of it in
// registers. A tile's rows are the product's outputs: the weight's rows, or in backward its
// columns.
#pragma once

#include <bit>

#include "gpu/quantized/block_copy.h"
#include "gpu/quantized/quad.h"
#include "gpu/tiles.h"

namespace xpufuse::gpu::XPUFUSE_TILES {

// A sub-group has as many outputs as lanes. The lanes that share rows of its tiles have the outputs
// with their own numbers, so that one load brings the codes of all of them.
inline constexpr int kOutputsOfItem = kLanesInRow;
inline constexpr int kLeftTiles = kOutputsOfItem / kRowsOfItem;
static_assert(kLeftTiles * kTileRows == kSubGroupSize && kOutputsOfItem <= kVectorWidth);
using LeftTiles = std::array<LeftTile, kLeftTiles>;

XPUFUSE_DEVICE int first_output(const WorkGroup& group) { return group.item() & -kOutputsOfItem; }

// Values that move in one access.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) [[gnu::may_alias]] Together {
  std::array<T, kCount> values;

  static XPUFUSE_DEVICE std::array<T, kCount> read(const T* from) {
    const Together all = *reinterpret_cast<const Together*>(from);
    return all.values;
  }
  static XPUFUSE_DEVICE void write(T* to, const std::array<T, kCount>& values) {
    *reinterpret_cast<Together*>(to) = {values};
  }
};

// The block has kOutputs outputs, as many as the work-group has items, and kDepth terms of each.
template <Quantization kKind, DType kDType, bool kBackward, int kOutputs, int kDepth>
class WeightTiles {
  using Reader = QuadReader<kKind>;
  static constexpr int kRows = kBackward ? kDepth : kOutputs;
  static constexpr int kColumns = kBackward ? kOutputs : kDepth;
  static constexpr int kPanelWords = kColumns / Reader::kColumnsInWord * kPanelRows;
  // A run has one scale for each row, whatever the size of a group.
  static constexpr int kScales = kColumns / kRunColumns * kRows;
  static constexpr bool kHasOffsets = kKind != Quantization::nf4;
  static_assert(kScales <= kOutputs * kVectorWidth, "a work-item brings one quad of scales");
  // A lane that has whole rows has no registers for the addresses of a whole block's tiles.
  static constexpr bool kIsRolled = kLanesInRow == 1;
  static constexpr int kUnrolled = kIsRolled ? 1 : kDepth / kTileSide;
  using CodeCopy = BlockCopy<kRows / kPanelRows, kPanelWords / kVectorWidth, kOutputs>;

 public:
  // With padding, after which what follows starts at the first bank.
  static constexpr int kLevelFloats = round_up(Reader::kLocalFloats, 64);
  static constexpr int kCodeWords = kRows / kPanelRows * kPanelWords;
  static constexpr int kTableFloats = (kHasOffsets ? 2 : 1) * kScales;

  // In local memory.
  struct Block {
    const std::uint32_t* codes;  // [panel][word][row], as they are stored.
    const float* tables;         // [scales or offsets][run][row]
  };

  // A work-item's share of the next block's codes, and of a block's tables.
  struct Cursor {
    CodeCopy codes;
    Index quad;
    int run;            // Within its group.
    int rows, columns;  // From the quad to the end.
    Reader::Tables fetched;
  };

  explicit WeightTiles(const QuantizedMatrix& matrix)
      : reader_(matrix),
        codes_(matrix.codes.data()),
        scales_(static_cast<const std::uint32_t*>(matrix.scales.data)),
        zeros_(matrix.zeros.empty() ? nullptr
                                    : reinterpret_cast<const std::uint32_t*>(matrix.zeros.data())),
        words_in_quad_(static_cast<int>(size_of(matrix.scales.dtype))),
        rows_(static_cast<int>(matrix.rows)),
        columns_(static_cast<int>(matrix.columns)),
        groups_(static_cast<int>(groups_of(matrix))),
        runs_in_group_(static_cast<int>(matrix.group_size / kRunColumns)),
        quads_in_step_(kQuadsInPanel * (kBackward ? kDepth / kPanelRows * groups_
                                                  : kDepth / kRunColumns / runs_in_group_)),
        runs_in_step_(kBackward ? 0 : kDepth / kRunColumns % runs_in_group_) {}

  XPUFUSE_DEVICE void prepare(const WorkGroup& group) const { reader_.prepare(group); }

  // For the blocks from that output on, with the terms from `first` to `end`.
  [[nodiscard]] XPUFUSE_DEVICE Cursor start(const WorkGroup& group, int output, int first,
                                            int end) const {
    const int first_row = kBackward ? first : output;
    const int first_column = kBackward ? output : first;
    const int rows = kBackward ? smaller(end, rows_) : rows_;
    const int columns = kBackward ? columns_ : smaller(end, columns_);
    const auto chunks = [](int count) {
      return (count + kRunColumns - 1) / kRunColumns * (kRunColumns / Reader::kColumnsInWord) *
             kQuadsInPanel;
    };
    const int at = group.item() * kVectorWidth;
    const int row = first_row + at % kRows;
    const int run = first_column / kRunColumns + at / kRows;
    Cursor cursor{
        CodeCopy(group, codes_, chunks(columns_), first_row / kPanelRows, chunks(first_column),
                 (rows + kPanelRows - 1) / kPanelRows, chunks(columns)),
        (Index{row / kPanelRows} * groups_ + run / runs_in_group_) * kQuadsInPanel +
            row % kPanelRows / kVectorWidth,
        run % runs_in_group_,
        rows - row,
        columns - run * kRunColumns,
        {}};
    fetch_tables(cursor);
    return cursor;
  }

  static XPUFUSE_DEVICE void copy_next_codes(const WorkGroup& group, Cursor& cursor,
                                             std::uint32_t* to) {
    cursor.codes.start(group, [&](int panel, int chunk) {
      const int at = panel * kPanelWords + chunk * kVectorWidth;
      return to + at;
    });
    kBackward ? cursor.codes.move_down() : cursor.codes.move_right();
  }

  // The tables come through registers, where they become floats once for all sub-groups. Beyond
  // the weight the scales are 0, so that any code there adds nothing.
  XPUFUSE_DEVICE void store_next_tables(const WorkGroup& group, Cursor& cursor,
                                        float* tables) const {
    const int at = group.item() * kVectorWidth;
    if (at >= kScales) return;
    auto scaling = reader_.group_of(cursor.fetched);
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) {
      if (i >= cursor.rows || cursor.columns <= 0) scaling.scales[i] = 0;
    }
    Together<float, kVectorWidth>::write(tables + at, scaling.scales);
    if constexpr (kHasOffsets)
      Together<float, kVectorWidth>::write(tables + kScales + at, scaling.offsets[0]);

    (kBackward ? cursor.rows : cursor.columns) -= kDepth;
    cursor.quad += quads_in_step_;
    cursor.run += runs_in_step_;
    if (!kBackward && cursor.run >= runs_in_group_) {
      cursor.run -= runs_in_group_;
      cursor.quad += kQuadsInPanel;
    }
    fetch_tables(cursor);
  }

  // Calls visit(left tiles, depth) for each 16 terms, whose values are those of dequantize(), and
  // meanwhile() once. A rolled loop must have no branch, or Intel's compiler copies all the sums.
  template <class Visit, class Meanwhile>
  XPUFUSE_DEVICE void for_each(const WorkGroup& group, const Block& block, const Visit& visit,
                               const Meanwhile& meanwhile) const {
    if constexpr (kIsRolled) meanwhile();
    Scaling scaling{};  // NOLINT(misc-const-correctness): only forward writes it.
#pragma unroll kUnrolled
    for (int depth = 0; depth < kDepth; depth += kTileSide) {
      if constexpr (kBackward) {
        visit(of_columns(group, block, depth), depth);
      } else {
        if (kIsRolled || depth % kRunColumns == 0) {
          scaling = read<kOutputsOfItem>(block, first_output(group), depth);
        }
        visit(of_rows(group, block, scaling, depth), depth);
      }
      // Once the matrix units have work.
      if (!kIsRolled && depth == 0) meanwhile();
    }
  }

 private:
  using Scaling = Reader::Group;

  // Without a branch, around which Intel's compiler would keep the words in memory.
  XPUFUSE_DEVICE void fetch_tables(Cursor& cursor) const {
    const Index quad = cursor.rows > 0 && cursor.columns > 0 ? cursor.quad : 0;
    const std::uint32_t* first = scales_ + quad * words_in_quad_;
    const auto low = Together<std::uint32_t, 2>::read(first);
    const auto high = Together<std::uint32_t, 2>::read(first + words_in_quad_ - 2);
    cursor.fetched = {{low[0], low[1], high[0], high[1]},
                      zeros_ == nullptr ? middle_code(kKind) * 0x01010101U : zeros_[quad]};
  }

  // Of kCount neighbouring rows.
  template <int kCount>
  static XPUFUSE_DEVICE Scaling read(const Block& block, unsigned row, unsigned column) {
    const float* from = block.tables + column / kRunColumns * kRows + row;
    const auto scales = Together<float, kCount>::read(from);
    const auto offsets = kHasOffsets ? Together<float, kCount>::read(from + kScales) : scales;
    // The second offsets are made here, or two work-groups would not fit an sm_86's local memory.
    constexpr float kApart =
        std::bit_cast<float>(kCountingBits[0]) - std::bit_cast<float>(kCountingBits[1]);
    Scaling scaling{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scaling.scales[i] = scales[i];
      scaling.offsets[0][i] = offsets[i];
      if constexpr (Reader::kCountingFloats > 1) scaling.offsets[1][i] = offsets[i] - kApart;
    }
    return scaling;
  }

  // The same rows' words, shifted so that this column's code is the lowest.
  template <int kCount>
  static XPUFUSE_DEVICE auto words(const Block& block, unsigned row, unsigned column) {
    auto found = Together<std::uint32_t, kCount>::read(
        block.codes + row / kPanelRows * kPanelWords + row % kPanelRows +
        column / Reader::kColumnsInWord * kPanelRows);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      found[i] >>= column % 4 * 8 + column % Reader::kColumnsInWord / 4 * 4;
    }
    return found;
  }

  [[nodiscard]] XPUFUSE_DEVICE float value(const WorkGroup& group, const Scaling& scaling, int row,
                                           std::uint32_t word, int byte) const {
    return reader_.level(group.local(), scaling, row, word, byte) * scaling.scales[row];
  }

  // A pair is two bytes of one word.
  [[nodiscard]] XPUFUSE_DEVICE LeftTiles of_rows(const WorkGroup& group, const Block& block,
                                                 const Scaling& scaling, int depth) const {
    LeftTiles left;
#pragma unroll
    for (int pair = 0; pair < kColumnsOfItem / 2; ++pair) {
      const auto codes =
          words<kOutputsOfItem>(block, first_output(group), depth + tile_column(group, 2 * pair));
#pragma unroll
      for (int i = 0; i < kOutputsOfItem; ++i) {
        left[i / kRowsOfItem][i % kRowsOfItem][pair] = pack_pair<kDType>(
            value(group, scaling, i, codes[i], 0), value(group, scaling, i, codes[i], 1));
      }
    }
    return left;
  }

  // A pair is the same byte of two words.
  [[nodiscard]] XPUFUSE_DEVICE LeftTiles of_columns(const WorkGroup& group, const Block& block,
                                                    int depth) const {
    LeftTiles left;
#pragma unroll
    for (int pair = 0; pair < kColumnsOfItem / 2; ++pair) {
      const int row = depth + tile_column(group, 2 * pair);
      const Scaling scaling = read<2>(block, row, first_output(group));
      const auto codes = words<2>(block, row, first_output(group));
#pragma unroll
      for (int i = 0; i < kOutputsOfItem; ++i) {
        left[i / kRowsOfItem][i % kRowsOfItem][pair] = pack_pair<kDType>(
            value(group, scaling, 0, codes[0], i), value(group, scaling, 1, codes[1], i));
      }
    }
    return left;
  }

  Reader reader_;
  const void* codes_;
  const std::uint32_t* scales_;
  const std::uint32_t* zeros_;
  int words_in_quad_;  // Of scales.
  int rows_, columns_, groups_, runs_in_group_;
  // From a block's tables to the next one's: whole groups, and the runs that are left over.
  int quads_in_step_, runs_in_step_;
};

}  // namespace xpufuse::gpu::XPUFUSE_TILES
