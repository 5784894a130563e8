// Which pairs of a query and a key count in a step on the matrix tiles, and what their scores are.
#pragma once

#include "gpu/attention/mask_spans.h"
#include "gpu/attention/products.h"

namespace xpufuse::gpu::XPUFUSE_TILES {

// To a few units of fp32's last place. An exact division would cost more than the products.
XPUFUSE_DEVICE float quick_tanh(float x) {
  const float drop = math::negative_expm1(-2 * std::fabs(x));
  return math::with_sign_of(x, std::fabs(drop * math::reciprocal(2 + drop)));
}

// A compiler could fuse a plain product with a later subtraction, in one pass and not in another.
XPUFUSE_DEVICE float rounded_product(float a, float b) { return std::fma(a, b, 0.0F); }

// Rows beyond the last repeat it here. No row affects another, and theirs are not stored.
template <class Tiles, Side kSide>
class Pairs {
  // These are in local memory, or the compilers would keep all that follows from them in registers.
  struct Row {
    TokenRange seen;
    int token, head;
    int is_clear;  // Whether `seen` is all that the mask has to say.
  };

  // What some rows see.
  struct Survey {
    TokenRange any{AttentionProblem::kFar, 0};
    TokenRange all{0, AttentionProblem::kFar};
    bool is_clear = true;
  };

  struct Table {
    std::array<Row, Tiles::kOwnRows> rows;
    std::array<Survey, Tiles::kSubGroups> sub_groups;
  };

 public:
  using Values = Scores<Tiles>;
  static constexpr int kFloats = (int{sizeof(Table)} / int{sizeof(Quad)} + 1) * kVectorWidth;

  // Of the other side, only `others` count. `local` has kFloats. A barrier must follow.
  XPUFUSE_DEVICE Pairs(const WorkGroup& group, const AttentionProblem& problem,
                       const Sequence& sequence, const OwnRows& rows, TokenRange others,
                       const MaskSpans& spans, void* local)
      : group_(group),
        problem_(problem),
        sequence_(sequence),
        table_(*static_cast<Table*>(local)),
        seen_(others) {
    if (group.item() < Tiles::kOwnRows) {
      const int row = smaller(group.item(), rows.count() - 1);
      const TokenRange token{rows.token(row), rows.token(row) + 1};
      const TokenRange window =
          kOfQueries ? problem.keys_of(sequence, token) : problem.queries_of(sequence, token);
      MaskSpan span{others, problem.mask.data == nullptr ? 1 : 0};
      if (spans.data != nullptr) span = spans.at(sequence.batch, token.first);
      table_.rows[group.item()] = {window.within(others).within(span.shown), token.first,
                                   rows.head(row), span.is_clear};
    }
    group.barrier();

    // A window moves one way, so its first and last rows tell of all.
    const int first = group.sub_group() * Tiles::kRowsOfSubGroup;
    const int stride = spans.data == nullptr ? Tiles::kRowsOfSubGroup - 1 : 1;
    Survey own = survey(first, first < rows.count() ? first + Tiles::kRowsOfSubGroup : 0, stride);
    const bool has_biases = !own.is_clear || problem.slopes.data != nullptr;
    if (has_biases || first >= rows.count() || own.all.is_empty()) own.all = {0, 0};
    if (group.lane() == 0) table_.sub_groups[group.sub_group()] = own;
    if (spans.data != nullptr) seen_ = survey(0, rows.count(), 1).any;
  }

  // The tokens that the work-group must go through.
  [[nodiscard]] XPUFUSE_DEVICE TokenRange seen() const { return seen_; }
  // Those that all of the sub-group's rows see, with nothing added to their scores.
  [[nodiscard]] XPUFUSE_DEVICE TokenRange plain() const { return mine().all; }

  // Whether any of them may see a token of the step.
  [[nodiscard]] XPUFUSE_DEVICE bool meets(const Step& step) const {
    return !mine().any.part(step.first, Tiles::kStep).is_empty();
  }

  // Turns products into scores, and sets `derivatives` if there is a cap. Every pass must get the
  // same bits, so that a key that has all the weight has exactly 1. Returns whether the sub-group
  // has any score that is not kHidden.
  [[nodiscard]] XPUFUSE_DEVICE bool score(const Step& step, Values& values,
                                          Values& derivatives) const {
    if (problem_.softcap != 0) {
      cap(values, derivatives);
    } else {
      values.for_each([&](float& value, int /*r*/, int /*j*/) XPUFUSE_INLINE_LAMBDA {
        value = rounded_product(value, problem_.scale);
      });
    }
    if (is_plain(step)) return true;

    if (!mine().is_clear || problem_.slopes.data != nullptr) add_biases(step, values);
    bool shows = false;
    values.for_each([&](float& value, int r, int j) XPUFUSE_INLINE_LAMBDA {
      const TokenRange seen = row(r).seen;
      if (other(step, j) < seen.first || other(step, j) >= seen.last) value = kHidden;
      shows |= value != kHidden;
    });
    return in_any_lane(group_, shows);
  }

  // Multiplies by 0 or 1. Dropout's scale is left to the caller.
  XPUFUSE_DEVICE void drop(const Step& step, Values& values) const {
    if (!problem_.dropout) return;
    constexpr int kQueries = kOfQueries ? Tiles::kOwnOfItem : Tiles::kOthersOfItem;
    constexpr int kKeys = kOfQueries ? Tiles::kOthersOfItem : Tiles::kOwnOfItem;
    static_assert(kQueries * kKeys <= 32);
    std::uint32_t dropped = 0;
#pragma unroll 1
    for (int i = 0; i < kQueries; ++i) {
      const int query = kOfQueries ? row(i).token : real_other(step, i);
      const QueryDropout dropout(problem_, problem_.row(sequence_, head_of(i, step), query));
#pragma unroll 2
      for (int k = 0; k < kKeys; ++k) {
        const bool drops = dropout.drops(kOfQueries ? real_other(step, k) : row(k).token);
        dropped |= (drops ? 1U : 0U) << (i * kKeys + k);
      }
    }
    values.for_each([&](float& value, int r, int j) XPUFUSE_INLINE_LAMBDA {
      if ((dropped >> (kOfQueries ? r * kKeys + j : j * kKeys + r) & 1U) != 0) value *= 0;
    });
  }

 private:
  static constexpr bool kOfQueries = kSide == Side::queries;
  using Biases = std::array<float, Tiles::kOthersOfItem>;

  [[nodiscard]] XPUFUSE_DEVICE Survey survey(int first, int last, int stride) const {
    Survey found;
#pragma unroll kLoadsInFlight
    for (int at = first; at < last; at += stride) {
      const TokenRange seen = table_.rows[at].seen;
      found.any = {smaller(found.any.first, seen.first), larger(found.any.last, seen.last)};
      found.all = found.all.within(seen);
      found.is_clear &= table_.rows[at].is_clear != 0;
    }
    return found;
  }

  [[nodiscard]] XPUFUSE_DEVICE bool is_plain(const Step& step) const {
    return step.first >= plain().first && step.first + Tiles::kStep <= plain().last;
  }

  [[nodiscard]] XPUFUSE_DEVICE const Survey& mine() const {
    return table_.sub_groups[group_.sub_group()];
  }
  [[nodiscard]] XPUFUSE_DEVICE const Row& row(int r) const {
    return table_.rows[Tiles::own_row(group_, r)];
  }
  // The query's.
  [[nodiscard]] XPUFUSE_DEVICE int head_of(int r, const Step& step) const {
    return kOfQueries ? row(r).head : step.head;
  }

  [[nodiscard]] XPUFUSE_DEVICE int other(const Step& step, int j) const {
    return step.first + Tiles::other_row(group_, j);
  }
  [[nodiscard]] XPUFUSE_DEVICE int real_other(const Step& step, int j) const {
    return smaller(other(step, j), seen_.last - 1);
  }

  // This and the next take a row at a time, for want of registers.
  XPUFUSE_DEVICE void cap(Values& values, Values& derivatives) const {
    const float steepness = problem_.scale / problem_.softcap;
#pragma unroll 1
    for (int r = 0; r < Tiles::kOwnOfItem; ++r) {
#pragma unroll
      for (int j = 0; j < Tiles::kOthersOfItem; ++j) {
        const float ratio = quick_tanh(values(0, j) * steepness);
        values(0, j) = rounded_product(ratio, problem_.softcap);
        derivatives(0, j) = std::fma(-ratio, ratio, 1.0F);
      }
      values.rotate();
      derivatives.rotate();
    }
  }

  XPUFUSE_DEVICE void add_biases(const Step& step, Values& values) const {
#pragma unroll 1
    for (int r = 0; r < Tiles::kOwnOfItem; ++r) {
      Biases biases{};
      if (problem_.mask.data != nullptr) biases = read_mask(step, r);
      const float slope = problem_.slope(sequence_, head_of(r, step));
      const int diagonal = row(r).token + (kOfQueries ? sequence_.shift : -sequence_.shift);
#pragma unroll
      for (int j = 0; j < Tiles::kOthersOfItem; ++j) {
        const float distance = std::fabs(static_cast<float>(other(step, j) - diagonal));
        const float bias = std::fma(-slope, distance, biases[j]);
        values(0, j) = bias == kHidden ? kHidden : values(0, j) + bias;
      }
      values.rotate();
    }
  }

  [[nodiscard]] XPUFUSE_DEVICE Biases read_mask(const Step& step, int r) const {
    const TokenRows& mask = problem_.mask;
    const Index start = sequence_.batch * mask.batch + head_of(r, step) * mask.head +
                        row(r).token * (kOfQueries ? mask.token : mask.feature);
    if (problem_.mask_is_boolean) {
      return read_as<std::uint8_t>(step, start,
                                   [](auto shown) { return shown == 0 ? kHidden : 0.0F; });
    }
    const DType dtype = problem_.mask_dtype;
    if (dtype == DType::float32)
      return read_as<float>(step, start, [](float bias) { return bias; });
    return read_as<std::uint16_t>(step, start, [dtype](auto bits) { return widen(bits, dtype); });
  }

  template <class T, class Convert>
  [[nodiscard]] XPUFUSE_DEVICE Biases read_as(const Step& step, Index start,
                                              const Convert& convert) const {
    const TokenRows& mask = problem_.mask;
    const T* values = static_cast<const T*>(mask.data) + start;
    Biases biases;
#pragma unroll
    for (int j = 0; j < Tiles::kOthersOfItem; ++j) {
      biases[j] = convert(values[real_other(step, j) * (kOfQueries ? mask.feature : mask.token)]);
    }
    return biases;
  }

  const WorkGroup& group_;
  const AttentionProblem& problem_;
  const Sequence& sequence_;
  Table& table_;
  TokenRange seen_;
};

}  // namespace xpufuse::gpu::XPUFUSE_TILES
