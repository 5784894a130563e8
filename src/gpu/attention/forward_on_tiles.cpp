// A work-group takes its queries through the keys, and rescales its sums whenever a higher score
// appears. Where too few work-groups would fill the device, several share the keys.
#include "common/workspace.h"
#include "gpu/attention/on_tiles.h"
#include "gpu/attention/pairs.h"
#include "gpu/attention/staging.h"
#include "gpu/device/matrix_units.h"

// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result): local offsets are 32-bit.
namespace xpufuse::gpu::XPUFUSE_TILES {
namespace {

// Sequences with many queries are bound by arithmetic, and those with few by reading their keys.
template <int kWidth>
using ForManyQueries = IfRegistersAllow<Tiling<4, kWidth / 64, 2>>;
template <int kWidth>
using ForFewQueries = IfRegistersAllow<Tiling<2, 1, 256 / kWidth>>;

// A split's share of the keys is a multiple of this, and so whole steps.
constexpr int kShareUnit = 64;
// Starting and finishing a work-group take about as long as so many of those.
constexpr Index kUnitsOfOverhead = 2;
// Of work-groups for few queries. The others' partial sums would take too much memory.
constexpr Index kMostWaves = 4;
constexpr Index kMostSplits = 128;
// Among so many keys, rounding the weights costs an output no more than its own rounding does.
constexpr int kManyKeys = 512;

struct Task {
  Sequence sequence;
  OwnRows rows;
  TokenRange keys;
  int splits;  // That have any keys.
};

// The tasks of one launch, which has the sequences of up to `few` queries or else the others.
struct Division {
  AttentionProblem problem;
  Packing packing;
  int few;
  bool takes_short;
  int splits;
  Tokens out;
  float* stats;
  // [tasks][splits][rows][pitch], each the sums of values and then the statistics.
  float* partials;
  int rows, pitch;

  [[nodiscard]] XPUFUSE_DEVICE Task task(Index number, int split) const {
    const Index place = number / packing.head_sets;
    SequenceTile tile{};
    if (takes_short) {
      tile.sequence = problem.sequence(static_cast<int>(place));
      tile.tokens = {0, tile.sequence.queries};
    } else {
      tile = packing.tile(problem, Side::queries, place);
    }
    if ((tile.sequence.queries <= few) != takes_short) tile.tokens = {0, 0};
    const TokenRange keys = problem.keys_of(tile.sequence, tile.tokens);
    const int count = keys.is_empty() ? 1 : keys.size();
    const int share = ((count - 1) / splits / kShareUnit + 1) * kShareUnit;
    return {tile.sequence,
            packing.rows(tile.tokens, static_cast<int>(number - place * packing.head_sets)),
            keys.part(keys.first + smaller(split * share, count), share), (count - 1) / share + 1};
  }

  [[nodiscard]] XPUFUSE_DEVICE float* partial(Index group, int row) const {
    return partials + (group * rows + row) * pitch;
  }

  XPUFUSE_DEVICE void save_stats(const Task& task, int row, float highest, float total) const {
    if (stats == nullptr) return;
    const Index number = problem.row(task.sequence, task.rows.head(row), task.rows.token(row));
    stats[number * kAttentionStats] = highest;
    stats[number * kAttentionStats + 1] = math::normalizer(total);
  }
};

template <class Tiles, DType kDType, int kWidth>
struct Attend {
  using Local = Staging<Tiles, Side::queries, kWidth, 1>;
  using OwnPairs = Pairs<Tiles, Side::queries>;
  using Sums = RowSums<Tiles, kWidth>;
  static constexpr int kSubGroups = Tiles::kSubGroups;
  static constexpr int kResidentGroups = 4 / Tiles::kOwnTiles;
  static constexpr int kLocalFloats = Local::kFloats + OwnPairs::kFloats + kParkedFloats;
  static constexpr int kLocalBytes = kLocalFloats * sizeof(float);
  // Keeps small weights out of fp16's subnormal numbers. With 1 for bf16, nvcc would put off
  // summing the weights until after dropout, and spill its copy of them.
  static constexpr float kLift = kDType == DType::float16 ? 0x1p14F : 0.5F;

  Division division;
  Operand query, key, value;
  MaskSpans spans;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    run_with_local_task(group, *this);
  }

  [[nodiscard]] XPUFUSE_DEVICE Task task_of(const WorkGroup& group) const {
    const Index number = group.id() / division.splits;
    const auto split = static_cast<int>(group.id() - number * division.splits);
    Task task = division.task(number, split);
    if (split >= task.splits) task.rows.tokens = {0, 0};
    return task;
  }

  using OfRows = std::array<float, Tiles::kOwnOfItem>;
  // The rows' softmaxes so far.
  struct Running {
    OfRows highest;
    OfRows totals{};  // Of this work-item's keys.
    Sums sums;
  };

  // Turns scores into weights, and scales what was summed before to match.
  static XPUFUSE_DEVICE void weigh(const WorkGroup& group, Scores<Tiles>& scores, Running& rows) {
    OfRows peaks = rows.highest;
    raise_peaks<Tiles>(group, scores, peaks, [](float score) { return score; });
    bool rises = false;
#pragma unroll
    for (int r = 0; r < Tiles::kOwnOfItem; ++r) rises |= peaks[r] != rows.highest[r];
    if (rises) {
      OfRows kept;
#pragma unroll
      for (int r = 0; r < Tiles::kOwnOfItem; ++r) {
        kept[r] = exp_of(rows.highest[r] - peaks[r]);
        rows.totals[r] *= kept[r];
      }
      rows.sums.for_each([&](float& sum, int r, int /*j*/)
                             XPUFUSE_INLINE_LAMBDA { sum *= kept[r]; });
    }
    rows.highest = peaks;
    scores.for_each([&](float& value, int r, int /*j*/) XPUFUSE_INLINE_LAMBDA {
      const float weight = exp_of(value - peaks[r]);
      rows.totals[r] += weight;
      value = weight * kLift;
    });
  }

  XPUFUSE_DEVICE void run(const WorkGroup& group, const Task& task) const {
    const AttentionProblem& problem = division.problem;
    const Local local(group, problem, task.sequence);
    local.copy_own(query, task.rows, 0);
    const OwnPairs pairs(group, problem, task.sequence, task.rows, task.keys, spans,
                         group.local() + Local::kFloats);
    Running rows;
#pragma unroll
    for (int r = 0; r < Tiles::kOwnOfItem; ++r) rows.highest[r] = math::kLowestScore;

    const auto work = [&](const Step& step) XPUFUSE_INLINE_LAMBDA {
      if (!pairs.meets(step)) return;
      auto weights = dot_rows<Tiles, kDType>(group, local.own(0), local.others(step, 0));
      Scores<Tiles> unused;
      if (!pairs.score(step, weights, unused)) return;
      weigh(group, weights, rows);
      pairs.drop(step, weights);
      const auto high = take_rounded<Tiles, kDType>(weights);
      if (pairs.plain().size() * task.splits < kManyKeys) {
        const auto low = take_rounded<Tiles, kDType>(weights);
        mix_rows<Tiles, kDType>(group, local.others(step, 1), rows.sums, low);
      }
      mix_rows<Tiles, kDType>(group, local.others(step, 1), rows.sums, high);
    };
    local.for_each_step(
        key, value, task.rows.first_head / problem.group, pairs.seen(), [](const Step& /*step*/) {},
        work);
    local.end_steps();
    finish(group, task, local, rows);
  }

  XPUFUSE_DEVICE void finish(const WorkGroup& group, const Task& task, const Local& local,
                             Running& rows) const {
    const bool is_whole = task.splits == 1;
    const float factor = (division.problem.dropout ? division.problem.keep_scale : 1) / kLift;
    OfRows factors;
#pragma unroll
    for (int r = 0; r < Tiles::kOwnOfItem; ++r) {
      const float total = across_row(group, rows.totals[r], [](float a, float b) { return a + b; });
      factors[r] = is_whole ? factor * math::normalizer(total) : factor;
      if (group.lane() % kLanesInRow != 0) continue;
      store_quad(local.result(Tiles::own_row(group, r)) + kWidth, {rows.highest[r], total, 0, 0});
    }
    rows.sums.for_each([&](float& sum, int r, int /*j*/)
                           XPUFUSE_INLINE_LAMBDA { sum *= factors[r]; });
    local.set_results(rows.sums);
    if (is_whole) {
      if (group.item() < task.rows.count()) {
        const Quad stats = load_quad(local.result(group.item()) + kWidth);
        division.save_stats(task, group.item(), stats[0], stats[1]);
      }
      local.store(division.out, task.rows);
      return;
    }
    float* const partial = division.partial(group.id(), 0);
#pragma unroll 1
    for (int at = group.item() * kVectorWidth; at < task.rows.count() * Local::kResultPitch;
         at += Tiles::kItems * kVectorWidth) {
      store_quad(partial + at, load_quad(local.result(0) + at));
    }
  }
};

// A sub-group for each row, which weighs the splits by their highest scores.
struct MergeSplits {
  static constexpr int kSubGroups = 4;
  [[maybe_unused]] static constexpr int kResidentGroups = 4;
  static constexpr int kLocalBytes = 0;
  Division division;
  int groups_of_task;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const Index number = group.id() / groups_of_task;
    const int row =
        static_cast<int>(group.id() - number * groups_of_task) * kSubGroups + group.sub_group();
    const Task task = division.task(number, 0);
    if (task.splits == 1 || row >= task.rows.count()) return;

    const float* partials = division.partial(number * division.splits, row);
    const int stride = division.rows * division.pitch;
    const float* stats = partials + division.pitch - kVectorWidth;
    float highest = math::kLowestScore;
    for (int split = group.lane(); split < task.splits; split += kSubGroupSize) {
      highest = maximum(highest, stats[split * stride]);
    }
    highest = group.sub_group_max(highest);

    const Tokens& out = division.out;
    const Index start = task.sequence.query(task.rows.token(row)).in(out.rows, task.rows.head(row));
    for (int at = group.lane() * kVectorWidth; at < out.features;
         at += kSubGroupSize * kVectorWidth) {
      Quad sums{};
      float total = 0;
#pragma unroll 2 * kLoadsInFlight
      for (int split = 0; split < task.splits; ++split) {
        const Quad theirs = load_quad(stats + split * stride);
        const float weight = exp_of(theirs[0] - highest);
        total = std::fma(weight, theirs[1], total);
        add_scaled(sums, weight, load_quad(partials + split * stride + at));
      }
      Quad result{};
      add_scaled(result, math::normalizer(total), sums);
      out.store(start, at, result);
      if (at == 0) division.save_stats(task, row, highest, total);
    }
  }
};

// The number of splits, up to `most`, with which the last wave of work-groups ends soonest.
int best_splits(Index tasks, Index room, Index keys, Index most) {
  const auto time = [&](Index splits) {
    const Index rest = tasks * splits % room;
    // A wave with fewer groups is shorter, until they are too few to keep the memory busy.
    const Index last_wave = rest == 0 ? 0 : std::max(rest, room * 3 / 4);
    return (tasks * splits - rest + last_wave) *
           (ceil_div(keys, splits * kShareUnit) + kUnitsOfOverhead);
  };
  int best = 1;
  for (int splits = 2; splits <= std::min(most, kMostSplits); ++splits) {
    if (time(splits) < time(best)) best = splits;
  }
  return best;
}

template <class Tiles, DType kDType, int kWidth>
void attend(const Stream& stream, const Attention& attention, Division division, int most) {
  using Kernel = Attend<Tiles, kDType, kWidth>;
  const AttentionProblem& problem = division.problem;
  const Packing packing = division.packing = Packing::of(problem, Side::queries, Tiles::kOwnRows);
  const Index tasks =
      packing.head_sets *
      (division.takes_short ? problem.sequences : problem.tiles(Side::queries, packing.tokens));
  // The lengths are on the device, so the splits follow from how long a sequence could be.
  const Index longest =
      std::min<Index>(problem.key_tokens, Index{problem.left} + problem.right + packing.tokens);
  const Index room = Index{count_cores(stream)} * groups_on_a_core<Kernel>(stream);
  const Index most_groups = division.takes_short ? kMostWaves * room : room;
  division.splits = best_splits(tasks, room, longest, most_groups / tasks);
  division.rows = std::min(most, packing.tokens) * packing.heads;
  division.pitch = Kernel::Local::kResultPitch;

  Workspace<float> partials;
  if (division.splits > 1) {
    partials = {stream, tasks * division.splits * division.rows * division.pitch};
    division.partials = partials.data();
  }
  Workspace<MaskSpan> memory;
  const MaskSpans spans =
      division.takes_short ? MaskSpans{} : find_mask_spans(stream, problem, Side::queries, memory);
  launch_on_tiles(stream, tasks * division.splits,
                  Kernel{division, Operand::of(attention.query), Operand::of(attention.key),
                         Operand::of(attention.value), spans});
  if (division.splits == 1) return;
  const auto groups = static_cast<int>(ceil_div(division.rows, MergeSplits::kSubGroups));
  launch_on_tiles(stream, tasks * groups, MergeSplits{division, groups});
}

void attention_forward_on_tiles(const Stream& stream, const Attention& attention, const Tensor& out,
                                const Tensor& stats) {
  const auto problem = AttentionProblem::of(attention);
  if (problem.sequences == 0) return;
  const int most = problem.is_dense || problem.query_starts ? problem.query_tokens : 1;
  with_dtype_and_width(problem, [&](auto dtype, auto width) {
    constexpr DType kDType = decltype(dtype)::value;
    constexpr int kWidth = decltype(width)::value;
    int few = Packing::of(problem, Side::queries, ForFewQueries<kWidth>::kOwnRows).tokens;
    if (most > few && (problem.is_dense || problem.sequences == 1)) few = 0;
    Division division{.problem = problem,
                      .few = few,
                      .out = Tokens::of(out),
                      .stats = static_cast<float*>(stats.data)};
    if (most > few)
      attend<ForManyQueries<kWidth>, kDType, kWidth>(stream, attention, division, most);
    division.takes_short = true;
    if (few > 0) attend<ForFewQueries<kWidth>, kDType, kWidth>(stream, attention, division, most);
  });
}
XPUFUSE_REGISTER(attention_forward_on_tiles);

}  // namespace
}  // namespace xpufuse::gpu::XPUFUSE_TILES
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
