// Moves the tokens of a pass on the matrix tiles through local memory.
#pragma once

#include "gpu/attention/products.h"

// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result): local offsets are 32-bit.
namespace xpufuse::gpu::XPUFUSE_TILES {

// A tensor that is copied to local memory.
struct Operand {
  TokenRows rows;
  int features;
  bool is_in_chunks;  // Whether every row is whole, aligned chunks.

  static Operand of(const Tensor& tensor) {
    const TokenRows rows = TokenRows::of(tensor);
    const Index features = tensor.shape[tensor.rank - 1];
    const bool whole = (rows.batch | rows.head | rows.token | features) % kChunkValues == 0;
    const bool aligned = reinterpret_cast<std::uintptr_t>(rows.data) % (2 * kChunkValues) == 0;
    return {rows, static_cast<int>(features), whole && aligned && rows.feature == 1};
  }
};

// Local memory for rows of up to kWidth features: kOwnMatrices of own rows, and for each stage two
// matrices of others. The results take their place at the end.
template <class Tiles, Side kSide, int kWidth, int kOwnMatrices>
class Staging {
 public:
  using Matrix = CopiedMatrix<kWidth>;
  static constexpr int kStep = Tiles::kStep;
  // A row of results has room for its statistics.
  static constexpr int kResultPitch = kWidth + kVectorWidth;
  static constexpr int kFloats =
      std::max(Matrix::size(kOwnMatrices * Tiles::kOwnRows + 2 * kStages * kStep) / 2,
               (Tiles::kOwnRows * kResultPitch));

  XPUFUSE_DEVICE Staging(const WorkGroup& group, const AttentionProblem& problem,
                         const Sequence& sequence)
      : group_(group), problem_(problem), sequence_(sequence) {}

  [[nodiscard]] XPUFUSE_DEVICE Matrix own(int which) const {
    return {reinterpret_cast<std::uint16_t*>(group_.local()) +
            which * Matrix::size(Tiles::kOwnRows)};
  }
  [[nodiscard]] XPUFUSE_DEVICE Matrix others(const Step& step, int which) const {
    return {own(kOwnMatrices).data + (2 * step.stage + which) * Matrix::size(kStep)};
  }
  [[nodiscard]] XPUFUSE_DEVICE float* result(int row) const {
    return group_.local() + row * kResultPitch;
  }

  XPUFUSE_DEVICE void copy_own(const Operand& from, const OwnRows& rows, int which) const {
    const int used = ((rows.count() - 1) / Tiles::kRowsOfSubGroup + 1) * Tiles::kRowsOfSubGroup;
#pragma unroll 1
    for (int row = row_of(0); row < used; row += kRowsAtOnce) {
      const int real = smaller(row, rows.count() - 1);
      const Index start = place_of<kSide>(rows.token(real)).in(from.rows, rows.head(real));
      copy_row(from, start, from.is_in_chunks, row == real, own(which), row);
    }
  }

  // Takes those tokens of a head of two tensors through others(), with zeros after the last. It
  // calls copy_more(step) with a step's copies, and work(step) while the next step's are under way.
  template <class CopyMore, class Work>
  XPUFUSE_DEVICE void for_each_step(const Operand& first, const Operand& second, int head,
                                    TokenRange tokens, const CopyMore& copy_more,
                                    const Work& work) const {
    if (tokens.is_empty()) return;
    const auto step_at = [&](int done) XPUFUSE_INLINE_LAMBDA {
      return Step{head, tokens.first + done, (done & kStep) == 0 ? 0 : 1};
    };
    Found found = look_up(tokens.first, tokens.last);
    for (int done = 0; done - kStep < tokens.size(); done += kStep) {
      await_copies<0>();
      group_.barrier();
      if (done < tokens.size()) {
        copy_others(first, second, step_at(done), tokens.last, found, done / kRowsAtOnce % kAcross);
        copy_more(step_at(done));
        if ((done + kStep) % kFoundAtOnce == 0)
          found = look_up(tokens.first + done + kStep, tokens.last);
      }
      commit_copies();
      if (done > 0) work(step_at(done - kStep));
    }
  }

  // Must come between the last step and the first use of result().
  XPUFUSE_DEVICE void end_steps() const {
    commit_copies();
    await_copies<0>();
    group_.barrier();
  }

  XPUFUSE_DEVICE void set_results(const RowSums<Tiles, kWidth>& sums) const {
#pragma unroll
    for (int i = 0; i < Tiles::kOwnTiles; ++i) {
      float* const first = result(group_.sub_group() * Tiles::kRowsOfSubGroup + i * kTileRows);
#pragma unroll
      for (int j = 0; j < kWidth / kTileSide; ++j) {
        store_sums<kResultPitch>(group_, first + j * kTileSide, sums.tiles[i][j]);
      }
    }
    group_.barrier();
  }

  // From result(), so that neighbours write neighbouring features.
  XPUFUSE_DEVICE void store(const Tokens& to, const OwnRows& rows) const {
#pragma unroll 1
    for (int row = row_of(0); row < rows.count(); row += kRowsAtOnce) {
      const Index start = place_of<kSide>(rows.token(row)).in(to.rows, rows.head(row));
#pragma unroll 1
      for (int at = part() * kVectorWidth; at < to.features; at += kAcross * kVectorWidth) {
        to.store(start, at, load_quad(result(row) + at));
      }
    }
  }

 private:
  static constexpr Side kOtherSide = kSide == Side::queries ? Side::keys : Side::queries;
  // The lanes that share a row.
  static constexpr int kAcross = 8;
  static constexpr int kRowsAtOnce = Tiles::kItems / kAcross;
  static constexpr int kTurns = kStep / kRowsAtOnce;
  static constexpr int kFoundAtOnce = kAcross * kRowsAtOnce;
  static_assert(kTurns >= 1 && kAcross % kTurns == 0);

  // A TokenPlace whose block is still the words of its table's entry. Nothing uses them until the
  // next step, so the work-item does not wait for them.
  struct Found {
    int low, high;
    int token;
  };

  [[nodiscard]] XPUFUSE_DEVICE int part() const { return group_.item() % kAcross; }
  [[nodiscard]] XPUFUSE_DEVICE int row_of(int turn) const {
    return group_.item() / kAcross + turn * kRowsAtOnce;
  }

  // In a tensor that is no cache.
  template <Side kOfSide>
  [[nodiscard]] XPUFUSE_DEVICE TokenPlace place_of(int token) const {
    if (kOfSide == Side::queries) return sequence_.query(token);
    return {sequence_.batch, sequence_.first_key + token};
  }

  [[nodiscard]] XPUFUSE_DEVICE bool is_paged() const {
    // A backward pass has no cache.
    return kOwnMatrices == 1 && problem_.is_paged();
  }

  // The lanes that share a row each find that of another turn, for the next few steps.
  [[nodiscard]] XPUFUSE_DEVICE Found look_up(int first, int last) const {
    const int token = smaller(first + row_of(part()), last - 1);
    if (!is_paged()) return {0, 0, token};
    const IndexTable& table = problem_.block_tables;
    const int wide = table.is_int64 ? 1 : 0;
    const Index at =
        sequence_.index * table.row_stride + token / problem_.block_size * table.column_stride;
    const int* words = static_cast<const int*>(table.data) + (at << wide);
    return {words[0], words[wide], token % problem_.block_size};
  }

  [[nodiscard]] XPUFUSE_DEVICE TokenPlace place_of(const Found& found) const {
    if (!is_paged()) return place_of<kOtherSide>(found.token);
    Index block = found.low;
    if (problem_.block_tables.is_int64)
      block = Index{found.high} << 32 | static_cast<unsigned>(found.low);
    return {static_cast<int>(smaller<Index>(larger<Index>(block, 0), problem_.blocks - 1)),
            found.token};
  }

  // `used` of the places that were found belong to earlier steps.
  XPUFUSE_DEVICE void copy_others(const Operand& first, const Operand& second, const Step& step,
                                  int last, const Found& found, int used) const {
    const TokenPlace place = place_of(found);
    const std::array starts{place.in(first.rows, step.head), place.in(second.rows, step.head)};
    const int finder = group_.lane() - part() + used;
    const auto copy_turn = [&](int turn, bool is_in_chunks) XPUFUSE_INLINE_LAMBDA {
      const int row = row_of(turn);
      const bool is_present = step.first + row < last;
      copy_row(first, group_.shuffle(starts[0], finder + turn), is_in_chunks, is_present,
               others(step, 0), row);
      copy_row(second, group_.shuffle(starts[1], finder + turn), is_in_chunks, is_present,
               others(step, 1), row);
    };
    if (first.is_in_chunks && second.is_in_chunks) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) copy_turn(turn, true);
    } else {
#pragma unroll 1
      for (int turn = 0; turn < kTurns; ++turn) copy_turn(turn, false);
    }
  }

  XPUFUSE_DEVICE void copy_row(const Operand& from, Index start, bool is_in_chunks, bool is_present,
                               Matrix to, int row) const {
    const std::uint16_t* values = static_cast<const std::uint16_t*>(from.rows.data) + start;
    const int count = is_present ? from.features : 0;
    if (is_in_chunks) {
#pragma unroll
      for (int done = 0; done < kWidth; done += kAcross * kChunkValues) {
        const int at = done + part() * kChunkValues;
        copy_chunk(to.data + to.offset(row, at), values + at, at < count);
      }
      return;
    }
#pragma unroll 1
    for (int at = part(); at < kWidth; at += kAcross) {
      to.data[to.offset(row, at)] = at < count ? values[at * from.rows.feature] : 0;
    }
  }

  const WorkGroup& group_;
  const AttentionProblem& problem_;
  const Sequence& sequence_;
};

}  // namespace xpufuse::gpu::XPUFUSE_TILES
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
