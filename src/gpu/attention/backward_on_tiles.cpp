// Each gradient is a pass of its own that recomputes the weights, so no sum needs an atomic, and a
// work-item's sums fit the registers of an Intel GPU.
#include "common/workspace.h"
#include "gpu/attention/on_tiles.h"
#include "gpu/attention/pairs.h"
#include "gpu/attention/staging.h"

// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result): local offsets are 32-bit.
namespace xpufuse::gpu::XPUFUSE_TILES {
namespace {

using Tiles = IfRegistersAllow<Tiling<4, 1, 2>>;
using OfRows = std::array<float, Tiles::kOwnOfItem>;

// What the passes need to know of a query, in one chunk.
struct Summary {
  float highest, normalizer;
  float mean;  // grad_out · out, which is the weighted mean of its weights' gradients.
  float unused;

  static XPUFUSE_DEVICE Summary at(const float* summaries, Index row) {
    return __builtin_bit_cast(Summary, load_quad(summaries + row * kVectorWidth));
  }
};

struct Summarize {
  static constexpr int kSubGroups = 8;
  [[maybe_unused]] static constexpr int kResidentGroups = 4;
  static constexpr int kLocalBytes = 0;
  static constexpr int kAcross = 8;
  static constexpr int kRows = kSubGroups * kSubGroupSize / kAcross;

  Tokens out, grad_out;
  int heads, tokens;
  Index rows;
  const float* stats;
  float* summaries;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const Index wanted = group.id() * kRows + group.item() / kAcross;
    const Index row = smaller(wanted, rows - 1);
    const TokenPlace place{static_cast<int>(row / tokens / heads), static_cast<int>(row % tokens)};
    const auto head = static_cast<int>(row / tokens % heads);
    const int part = group.item() % kAcross;
    float mean = 0;
    for (int at = part * kVectorWidth; at < out.features; at += kAcross * kVectorWidth) {
      mean = add_products(mean, out.load(place.in(out.rows, head), at),
                          grad_out.load(place.in(grad_out.rows, head), at));
    }
#pragma unroll
    for (int mask = 1; mask < kAcross; mask *= 2) mean += group.shuffle_xor(mean, mask);
    if (part != 0 || row != wanted) return;
    const float* saved = stats + row * kAttentionStats;
    store_quad(summaries + row * kVectorWidth, {saved[0], saved[1], mean, 0});
  }
};

// The scores' gradients may lie anywhere in fp32's range. So for fp16, each row is multiplied by a
// power of two that brings its largest so far to between 2^14 and 2^15.
template <DType kDType>
class RowScales {
 public:
  template <class Sums>
  XPUFUSE_DEVICE void apply(const WorkGroup& group, Scores<Tiles>& values, Sums& sums) {
    if constexpr (kDType == DType::float16) {
      OfRows peaks = peaks_;
      raise_peaks<Tiles>(group, values, peaks, [](float value) { return std::fabs(value); });
#pragma unroll
      for (int r = 0; r < Tiles::kOwnOfItem; ++r) {
        const float change = inverse(r) * power(kTop - exponent(peaks[r]));
        peaks_[r] = peaks[r];
        if (change == 1) continue;
#pragma unroll
        for (int j = 0; j < Sums::kColumns; ++j) sums(r, j) *= change;
      }
      values.for_each([&](float& value, int r, int /*j*/)
                          XPUFUSE_INLINE_LAMBDA { value *= power(kTop - exponent(peaks[r])); });
    }
  }

  [[nodiscard]] XPUFUSE_DEVICE float inverse(int r) const {
    return kDType == DType::float16 ? power(exponent(peaks_[r]) - kTop) : 1;
  }

 private:
  static constexpr int kTop = 14;

  // What is below the bound is far below fp16's least number.
  static XPUFUSE_DEVICE int exponent(float peak) {
    return larger((__builtin_bit_cast(int, peak) >> 23) - 127, -64);
  }
  static XPUFUSE_DEVICE float power(int exponent) {
    return __builtin_bit_cast(float, (exponent + 127) << 23);
  }

  OfRows peaks_{};
};

struct Task {
  Sequence sequence;
  OwnRows rows;
  TokenRange seen;  // Of the other side.
};

template <DType kDType, int kWidth, Side kSide>
struct Gradient {
  using Local = Staging<Tiles, kSide, kWidth, 2>;
  using OwnPairs = Pairs<Tiles, kSide>;
  static constexpr bool kOfQueries = kSide == Side::queries;
  static constexpr int kSubGroups = Tiles::kSubGroups;
  [[maybe_unused]] static constexpr int kResidentGroups = 3;
  // After the matrices come the summaries of the own queries, or of each stage of the others.
  static constexpr int kSummaryFloats =
      (kOfQueries ? Tiles::kOwnRows : kStages * Tiles::kStep) * kVectorWidth;
  static constexpr int kLocalFloats =
      Local::kFloats + kSummaryFloats + OwnPairs::kFloats + kParkedFloats;
  static constexpr int kLocalBytes = kLocalFloats * sizeof(float);

  AttentionProblem problem;
  Packing packing;
  Operand own_scored, other_scored;    // The query and the key, in the order of the sides.
  Operand own_weighed, other_weighed;  // Likewise grad_out and the value.
  const float* summaries;
  MaskSpans spans;
  bool is_of_values;
  Tokens result;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    run_with_local_task(group, *this);
  }

  [[nodiscard]] XPUFUSE_DEVICE Task task_of(const WorkGroup& group) const {
    const Index place = group.id() / packing.head_sets;
    const auto [sequence, tokens] = packing.tile(problem, kSide, place);
    return {sequence,
            packing.rows(tokens, static_cast<int>(group.id() - place * packing.head_sets)),
            kOfQueries ? problem.keys_of(sequence, tokens) : problem.queries_of(sequence, tokens)};
  }

  [[nodiscard]] XPUFUSE_DEVICE bool mixes_weights() const { return !kOfQueries && is_of_values; }

  XPUFUSE_DEVICE void copy_summary(const WorkGroup& group, const Task& task, int head, int query,
                                   int slot) const {
    copy_chunk(group.local() + Local::kFloats + slot * kVectorWidth,
               summaries + problem.row(task.sequence, head, query) * kVectorWidth);
  }

  XPUFUSE_DEVICE void copy_own(const WorkGroup& group, const Task& task, const Local& local) const {
    const OwnRows& rows = task.rows;
    local.copy_own(own_scored, rows, 0);
    if (!mixes_weights()) local.copy_own(own_weighed, rows, 1);
    if (kOfQueries && group.item() < Tiles::kOwnRows) {
      const int row = smaller(group.item(), rows.count() - 1);
      copy_summary(group, task, rows.head(row), rows.token(row), group.item());
    }
  }

  static XPUFUSE_DEVICE Summary summary_of(const WorkGroup& group, const Step& step, int r, int j) {
    return Summary::at(group.local() + Local::kFloats,
                       kOfQueries ? Tiles::own_row(group, r)
                                  : step.stage * Tiles::kStep + Tiles::other_row(group, j));
  }

  // From the weights to the scores' gradients, but for the scale.
  XPUFUSE_DEVICE void differentiate(const WorkGroup& group, const Local& local,
                                    const OwnPairs& pairs, const Step& step, Scores<Tiles>& weights,
                                    Scores<Tiles>& derivatives) const {
    weights.for_each([&](float& weight, int /*r*/, int /*j*/)
                         XPUFUSE_INLINE_LAMBDA { weight = math::score_gradient(weight, 1.0F); });
    if (problem.softcap != 0) {
      weights.for_each([&](float& weight, int r, int j) XPUFUSE_INLINE_LAMBDA {
        weight = weight == 0 ? 0 : weight * derivatives(r, j);
      });
    }
    auto grads = dot_rows<Tiles, kDType>(group, local.own(1), local.others(step, 1));
    pairs.drop(step, grads);
    const float kept = problem.dropout ? problem.keep_scale : 1;
    weights.for_each([&](float& weight, int r, int j) XPUFUSE_INLINE_LAMBDA {
      const float excess = std::fma(grads(r, j), kept, -summary_of(group, step, r, j).mean);
      // A hidden value may be so large that its product is not finite.
      weight = weight == 0 ? 0 : weight * excess;
    });
  }

  XPUFUSE_DEVICE void run(const WorkGroup& group, const Task& task) const {
    const Local local(group, problem, task.sequence);
    const OwnRows& rows = task.rows;
    copy_own(group, task, local);
    const OwnPairs pairs(group, problem, task.sequence, rows, task.seen, spans,
                         group.local() + Local::kFloats + kSummaryFloats);
    RowSums<Tiles, kWidth> sums;
    RowScales<kDType> scales;

    const auto copy_summaries = [&](const Step& step) XPUFUSE_INLINE_LAMBDA {
      if (kOfQueries || group.item() >= Tiles::kStep) return;
      const int query = smaller(step.first + group.item(), pairs.seen().last - 1);
      copy_summary(group, task, step.head, query, step.stage * Tiles::kStep + group.item());
    };
    const auto work = [&](const Step& step) XPUFUSE_INLINE_LAMBDA {
      if (!pairs.meets(step)) return;
      auto weights = dot_rows<Tiles, kDType>(group, local.own(0), local.others(step, 0));
      Scores<Tiles> derivatives;
      if (!pairs.score(step, weights, derivatives)) return;
      weights.for_each([&](float& value, int r, int j) XPUFUSE_INLINE_LAMBDA {
        const Summary query = summary_of(group, step, r, j);
        const float weight = exp_of(value - query.highest) * query.normalizer;
        value = value == kHidden ? 0 : weight;
      });
      if (mixes_weights()) {
        pairs.drop(step, weights);
      } else {
        differentiate(group, local, pairs, step, weights, derivatives);
      }
      scales.apply(group, weights, sums);
      // A query's scores' gradients sum to zero, which their rounded values alone would not.
      const auto high = take_rounded<Tiles, kDType>(weights);
      const auto low = take_rounded<Tiles, kDType>(weights);
      mix_rows<Tiles, kDType>(group, local.others(step, mixes_weights() ? 1 : 0), sums, high, low);
    };
    for (int each = 0; each < (kOfQueries ? 1 : problem.group); ++each) {
      const int head =
          kOfQueries ? rows.first_head / problem.group : rows.first_head * problem.group + each;
      local.for_each_step(other_scored, other_weighed, head, pairs.seen(), copy_summaries, work);
    }
    local.end_steps();

    float factor = problem.scale;
    if (mixes_weights()) factor = problem.dropout ? problem.keep_scale : 1;
    sums.for_each([&](float& sum, int r, int /*j*/)
                      XPUFUSE_INLINE_LAMBDA { sum *= factor * scales.inverse(r); });
    local.set_results(sums);
    local.store(result, rows);
  }
};

void attention_backward_on_tiles(const Stream& stream, const Attention& attention,
                                 const Tensor& out, const Tensor& stats, const Tensor& grad_out,
                                 const AttentionGrads& grads) {
  const auto problem = AttentionProblem::of(attention);
  const Index rows = stats.numel() / kAttentionStats;
  const Workspace<float> summaries(stream, rows * kVectorWidth);
  launch_on_tiles(
      stream, ceil_div(rows, Summarize::kRows),
      Summarize{Tokens::of(out), Tokens::of(grad_out), problem.heads, problem.query_tokens, rows,
                static_cast<const float*>(stats.data), summaries.data()});

  const Operand query = Operand::of(attention.query);
  const Operand key = Operand::of(attention.key);
  const Operand value = Operand::of(attention.value);
  const Operand incoming = Operand::of(grad_out);
  with_dtype_and_width(problem, [&](auto dtype, auto width) {
    Workspace<MaskSpan> memory;
    if (grads.query) {
      const Packing packing = Packing::of(problem, Side::queries, Tiles::kOwnRows);
      launch_on_tiles(stream, problem.tiles(Side::queries, packing.tokens) * packing.head_sets,
                      Gradient<decltype(dtype)::value, decltype(width)::value, Side::queries>{
                          problem, packing, query, key, incoming, value, summaries.data(),
                          find_mask_spans(stream, problem, Side::queries, memory), false,
                          Tokens::of(grads.query)});
    }
    if (!grads.key && !grads.value) return;
    const Packing packing = Packing::of(problem, Side::keys, Tiles::kOwnRows);
    const MaskSpans spans = find_mask_spans(stream, problem, Side::keys, memory);
    for (const bool is_of_values : {false, true}) {
      const Tensor& result = is_of_values ? grads.value : grads.key;
      if (!result) continue;
      launch_on_tiles(stream, problem.tiles(Side::keys, packing.tokens) * packing.head_sets,
                      Gradient<decltype(dtype)::value, decltype(width)::value, Side::keys>{
                          problem, packing, key, query, value, incoming, summaries.data(), spans,
                          is_of_values, Tokens::of(result)});
    }
  });
}
XPUFUSE_REGISTER(attention_backward_on_tiles);

}  // namespace
}  // namespace xpufuse::gpu::XPUFUSE_TILES
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
