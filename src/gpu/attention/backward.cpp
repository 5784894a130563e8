// Each gradient is a pass of its own that recomputes the weights, so no sum needs an atomic, and a
// work-item's sums fit the registers of an Intel GPU.
#include "common/checks.h"
#include "common/workspace.h"
#include "gpu/attention/on_tiles.h"
#include "gpu/attention/task.h"
#include "gpu/device/backend.h"
#include "xpufuse/attention.h"

namespace xpufuse::gpu {
namespace {

// For each query, grad_out · out: the weighted mean of its weights' gradients.
struct MeanGradients {
  static constexpr int kLocalFloats = 0;
  Tokens out, grad_out;
  int heads, tokens;
  Index rows;
  float* means;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const Index row = group.id() * kGroupSize + group.item();
    if (row >= rows) return;
    const TokenPlace place{static_cast<int>(row / tokens / heads), static_cast<int>(row % tokens)};
    const auto head = static_cast<int>(row / tokens % heads);
    float sum = 0;
    for (int at = 0; at < out.features; at += kVectorWidth) {
      sum = add_products(sum, out.load(place.in(out.rows, head), at),
                         grad_out.load(place.in(grad_out.rows, head), at));
    }
    means[row] = sum;
  }
};

// A query and a key.
struct Pair {
  float weight = 0;
  float kept = 0;        // Dropout's factor.
  float derivative = 0;  // The cap's.
  Index row = -1;        // The query's, unless the key is hidden from it.
};

template <Side kSide>
struct Gradient {
  static constexpr int kLocalFloats = PairTile::kLocalFloats + kParkedFloats;
  static constexpr int kResidentGroups = 2;
  using Task = TileTask<kSide>;
  static constexpr bool kOfQueries = Task::kOfQueries;

  AttentionProblem problem;
  Tokens own_scored, other_scored;    // The query and the key, in the order of the sides.
  Tokens own_weighed, other_weighed;  // Likewise grad_out and the value.
  const float* stats;
  float* means;  // Null for the values' gradient.
  Tokens mixed;
  float factor;
  Tokens result;

  [[nodiscard]] XPUFUSE_DEVICE Pair pair_of(const Sequence& sequence, int head, int query, int key,
                                            float product) const {
    const float bias = bias_of(problem, sequence, head, query, key);
    if (bias == kHidden) return {};
    const Index row = problem.row(sequence, head, query);
    const auto score = score_of(problem, product, bias);
    const float weight =
        exp_of(score.value - stats[row * kAttentionStats]) * stats[row * kAttentionStats + 1];
    return {weight, dropout_factor(problem, row, key), score.derivative, row};
  }

  // A pair's weight after dropout, or else its score's gradient.
  [[nodiscard]] XPUFUSE_DEVICE float weight_of(const Pair& pair, const float* grad) const {
    if (pair.row < 0) return 0;
    if (means == nullptr) return pair.weight * pair.kept;
    return math::score_gradient(pair.weight, *grad * pair.kept - means[pair.row]) * pair.derivative;
  }

  // The scores' gradients, for queries whose keys are all in this tile. Their mean is then taken
  // from the very terms that it is subtracted from, whose roundings cancel. The keys' pass gets it.
  XPUFUSE_DEVICE void weigh_every_key(const Task& task, const PairTile& tile,
                                      const TileRow<kSide>& row, const Task::Others& keys) const {
    const int head = task.rows.head;
    float mean = 0;
    row.for_each_pair(keys, [&](int query, int key, int at) XPUFUSE_INLINE_LAMBDA {
      const Pair pair = pair_of(task.sequence, head, query, key, tile.weights()[at]);
      tile.weights()[at] = math::score_gradient(pair.weight, pair.derivative);
      tile.spare()[at] = pair.row < 0 ? 0 : tile.spare()[at] * pair.kept;
      mean = std::fma(pair.weight, tile.spare()[at], mean);
    });
    mean = row.folded(mean, [](float a, float b) { return a + b; });
    row.for_each_pair(keys, [&](int /*query*/, int /*key*/, int at) XPUFUSE_INLINE_LAMBDA {
      tile.weights()[at] *= tile.spare()[at] - mean;
    });
    if (row.leads() && task.slice == 0 && row.index() < task.rows.tokens.size()) {
      means[problem.row(task.sequence, head, task.rows.tokens.first + row.index())] = mean;
    }
  }

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const { run_parked(group, *this); }

  [[nodiscard]] XPUFUSE_DEVICE Task task_of(const WorkGroup& group) const {
    return Task::of(group, problem, result);
  }
  [[nodiscard]] XPUFUSE_DEVICE bool takes(const Task& task) const {
    return !task.rows.tokens.is_empty();
  }

  XPUFUSE_DEVICE void run(const WorkGroup& group, const Task& task) const {
    const Sequence& sequence = task.sequence;
    const PairTile tile(group, problem, sequence, task.zero);
    const auto& own = task.rows;
    const TokenRange& seen = task.seen;
    const int first_head = kOfQueries ? own.head : own.head * problem.group;

    const TileRow row(group, own);
    if (row.leads()) tile.factors()[row.index()] = 1;
    PairTile::Sums sums{};
    for (int head = first_head; head < first_head + (kOfQueries ? 1 : problem.group); ++head) {
      for (int first = seen.first; first < seen.last; first += PairTile::kOtherTokens) {
        const typename Task::Others other{kOfQueries ? head / problem.group : head,
                                          seen.part(first, PairTile::kOtherTokens)};
        if (row.is_all_hidden(problem, sequence, head, other, tile.votes())) continue;
        tile.dot(own_scored, own, other_scored, other, tile.weights());
        if (means != nullptr) tile.dot(own_weighed, own, other_weighed, other, tile.spare());
        if (kOfQueries && seen.size() <= PairTile::kOtherTokens) {
          weigh_every_key(task, tile, row, other);
        } else {
          row.for_each_pair(other, [&](int query, int key, int at) XPUFUSE_INLINE_LAMBDA {
            const Pair pair = pair_of(sequence, head, query, key, tile.weights()[at]);
            tile.weights()[at] = weight_of(pair, tile.spare() + at);
          });
        }
        tile.mix(mixed, other, task.slice, sums);
      }
    }
    if (row.leads()) tile.factors()[row.index()] = factor;
    tile.store(result, own, task.slice, sums);
  }
};

template <Side kSide>
void launch_gradient(const Stream& stream, const Gradient<kSide>& kernel) {
  launch(stream, TileTask<kSide>::count(kernel.problem, kernel.result), kernel);
}

void attention_backward(const Stream& stream, const Attention& attention, const Tensor& out,
                        const Tensor& stats, const Tensor& grad_out, const AttentionGrads& grads) {
  if (grads.mask) Checks("attention_backward", stream).fail("a GPU gives the mask no gradient");
  if (takes_tiles(stream, attention)) {
    XPUFUSE_KERNEL(attention_backward_on_tiles)(stream, attention, out, stats, grad_out, grads);
    return;
  }
  const auto [problem, query, key, value] = AttentionInputs::of(attention);
  const Tokens incoming = Tokens::of(grad_out);
  const auto* saved = static_cast<const float*>(stats.data);
  const Index rows = stats.numel() / kAttentionStats;
  const Workspace<float> means(stream, rows);
  if (grads.query || grads.key) {
    launch(stream, ceil_div(rows, kGroupSize),
           MeanGradients{Tokens::of(out), incoming, problem.heads, problem.query_tokens, rows,
                         means.data()});
  }
  // An absent gradient has no features, and so no work-groups.
  launch_gradient<Side::queries>(stream, {problem, query, key, incoming, value, saved, means.data(),
                                          key, problem.scale, Tokens::of(grads.query)});
  launch_gradient<Side::keys>(stream, {problem, key, query, value, incoming, saved, means.data(),
                                       query, problem.scale, Tokens::of(grads.key)});
  launch_gradient<Side::keys>(stream, {problem, key, query, value, incoming, saved, nullptr,
                                       incoming, 1, Tokens::of(grads.value)});
}
XPUFUSE_REGISTER(attention_backward);

}  // namespace
}  // namespace xpufuse::gpu
