// Recomputes the weights a block at a time. A task that has all of a key head makes the three
// gradients together. With too few heads for the threads, some tasks make the queries' gradient and
// others the keys' and values', which takes 7 products for 5 and gives the same bits.
#include "cpu/attention/grad_kv.h"
#include "cpu/attention/panels.h"
#include "cpu/device/backend.h"
#include "cpu/device/parallel.h"
#include "xpufuse/attention.h"

namespace xpufuse::cpu::XPUFUSE_ISA {
namespace {

constexpr int kSplitKeys = 4 * kBlockKeys;

struct Tensors {
  Tokens query, key, value, out, grad_out;
  const float* stats;
  Tokens grad_query, grad_key, grad_value;
  float* grad_mask;
};

struct QueryStats {
  PanelRow highest = filled_row(math::kInfinity);  // Lanes without a query weigh nothing.
  PanelRow normalizer{};
  PanelRow mean_grad{};  // Of the weights' gradients, weighted: grad_out · out.
};

// Scores become weights after dropout, and the gradients of those weights become the scores'.
// Returns each query's sum of those. `undropped`, if given, gets the weights before dropout.
template <class Factors>
PanelRow differentiate(const QueryStats stats, TokenRange keys, float* scores, float* grads,
                       float* undropped, const Factors factors) {
  PanelRow sums{};
  Index at = row_of(keys.first);
  for (int key = keys.first; key < keys.last; ++key) {
#pragma GCC unroll 4
    for (Index v = 0; v < kTileVectors; ++v, at += kLanes) {
      // A query of NaN has such statistics, which must not reach the values that it cannot see.
      const Vec score = load(scores + at);
      const Vec weight = score == -math::kInfinity
                             ? Vec{}
                             : exp_of(score - stats.highest[v]) * stats.normalizer[v];
      const Vec factor = factors(key, v);
      const Vec grad = math::score_gradient(weight, load(grads + at) * factor - stats.mean_grad[v]);
      if (undropped != nullptr) store(undropped + at, weight);
      store(scores + at, weight * factor);
      store(grads + at, grad);
      sums[v] += grad;
    }
  }
  return sums;
}

// The gradients of all of a query's scores should sum to zero. What they do sum to is the rounding
// in grad_out · out, which entered in proportion to the weights, and matters when those are few.
void cancel_rounding(const PanelRow sums, TokenRange keys, const float* weights, float* grads) {
  Index at = row_of(keys.first);
  for (int key = keys.first; key < keys.last; ++key) {
#pragma GCC unroll 4
    for (Index v = 0; v < kTileVectors; ++v, at += kLanes) {
      store(grads + at, load(grads + at) - load(weights + at) * sums[v]);
    }
  }
}

class Backward {
 public:
  Backward(const AttentionProblem& problem, const Tensors& tensors, int most_keys, Pieces& pieces)
      : problem_(problem),
        tensors_(tensors),
        keys_(tensors.key, pieces),
        values_(tensors.value, pieces),
        queries_(pieces.take(kGradKvQueries * tensors.query.features)),
        grad_queries_(pieces.take(kGradKvQueries * tensors.query.features)),
        grad_outs_(pieces.take(kGradKvQueries * tensors.out.features)),
        outs_(pieces.take(kTileColumns * tensors.out.features)),
        weights_(pieces.take(kGradKvQueries * kBlockRows)),
        grad_scores_(pieces.take(kGradKvQueries * kBlockRows)),
        cap_derivatives_(pieces.take(kScoreFloats)),
        undropped_(pieces.take(kScoreFloats)),
        grad_keys_(tensors.query, tensors.grad_key, most_keys, pieces),
        grad_values_(tensors.grad_out, tensors.grad_value, most_keys, pieces) {}

  void run(const Sequence& sequence, int key_head, TokenRange queries, TokenRange keys,
           const MaskMap& map) {
    grad_keys_.start(keys);
    grad_values_.start(keys);
    for (int head = key_head * problem_.group; head < (key_head + 1) * problem_.group; ++head) {
      for (int first = queries.first / kGradKvQueries * kGradKvQueries; first < queries.last;
           first += kGradKvQueries) {
        run_chunk(sequence, head, TokenRange{0, sequence.queries}.part(first, kGradKvQueries), keys,
                  map);
      }
    }
    grad_keys_.finish(problem_, sequence, key_head, problem_.scale);
    grad_values_.finish(problem_, sequence, key_head, 1);
  }

 private:
  void run_chunk(const Sequence& sequence, int head, TokenRange queries, TokenRange keys,
                 const MaskMap& map) {
    Chunk<kGradKvQueries> chunk(sequence, head, queries, map);
    load_panels(tensors_.query, sequence, head, queries, queries_);
    load_panels(tensors_.grad_out, sequence, head, queries, grad_outs_);
    grad_keys_.load(sequence, head, queries);
    grad_values_.load(sequence, head, queries);
    for (int index = 0; index < chunk.count; ++index) load_stats(index, chunk.panels[index]);
    const Index panel_floats = kTileColumns * problem_.features;
    std::fill_n(grad_queries_, chunk.count * panel_floats, 0.0F);

    const TokenRange seen = problem_.keys_of(sequence, queries).within(keys);
    for (int block = seen.first / kBlockKeys * kBlockKeys; block < seen.last; block += kBlockKeys) {
      const TokenRange needed = chunk.enter_block(problem_, block);
      if (needed.is_empty()) continue;
      keys_.fill(problem_, sequence, head / problem_.group, needed);
      values_.fill(problem_, sequence, head / problem_.group, needed);
      for (int index = 0; index < chunk.count; ++index) {
        if (!chunk.keys[index].is_empty()) attend(index, chunk.panels[index], chunk.keys[index]);
      }
      grad_keys_.add(chunk, needed, grad_scores_);
      grad_values_.add(chunk, needed, weights_);
    }
    for (int index = 0; tensors_.grad_query && index < chunk.count; ++index) {
      store_panel(grad_queries_ + index * panel_floats, filled_row(problem_.scale),
                  chunk.panels[index], tensors_.grad_query);
    }
  }

  void load_stats(int index, const QueryPanel& panel) {
    QueryStats stats;
    load_panels(tensors_.out, *panel.sequence, panel.head, panel.queries, outs_);
    const Index floats = kTileColumns * problem_.value_features;
    for (Index at = 0; at < floats; at += kTileColumns) {
      for (Index v = 0; v < kTileVectors; ++v) {
        stats.mean_grad[v] +=
            load(outs_ + at + v * kLanes) * load(grad_outs_ + index * floats + at + v * kLanes);
      }
    }
    stats_[index] = stats;
    const Index row = problem_.row(*panel.sequence, panel.head, panel.queries.first);
    for (int i = 0; i < panel.queries.size(); ++i) {
      const float* saved = tensors_.stats + (row + i) * kAttentionStats;
      stats_[index].highest[i / kLanes][i % kLanes] = saved[0];
      stats_[index].normalizer[i / kLanes][i % kLanes] = saved[1];
    }
  }

  void attend(int index, const QueryPanel& panel, TokenRange keys) const {
    float* const scores = weights_ + index * kScoreFloats;
    float* const grads = grad_scores_ + index * kScoreFloats;
    const Index first_feature = index * kTileColumns * problem_.features;
    keys_.dot(keys, queries_ + first_feature, problem_.scale, scores);
    adjust_scores(problem_, panel, keys, scores, cap_derivatives_);
    values_.dot(keys, grad_outs_ + index * kTileColumns * problem_.value_features, 1, grads);
    const TokenRange seen = problem_.keys_of(*panel.sequence, panel.queries);
    const bool has_every_key = seen.first / kBlockKeys == (seen.last - 1) / kBlockKeys;
    PanelRow sums;
    if (problem_.dropout) {
      const PanelDropout dropout(problem_, panel, keys);
      sums = differentiate(stats_[index], keys, scores, grads, has_every_key ? undropped_ : nullptr,
                           [&](int key, Index vector) { return dropout.factors(key, vector); });
    } else {
      sums = differentiate(stats_[index], keys, scores, grads, nullptr,
                           [](int, Index) { return splat(1); });
    }
    if (has_every_key) cancel_rounding(sums, keys, problem_.dropout ? undropped_ : scores, grads);
    if (tensors_.grad_mask != nullptr) store_grad_mask(panel, keys, grads);
    if (problem_.softcap > 0) {
      const Index first = row_of(keys.first);
      for (Index at = first; at < first + keys.size() * kTileColumns; at += kLanes) {
        store(grads + at, load(grads + at) * load(cap_derivatives_ + at));
      }
    }
    if (tensors_.grad_query) keys_.mix(keys, grads, filled_row(1), grad_queries_ + first_feature);
  }

  // The mask is added to the capped scores, so it has their gradients.
  void store_grad_mask(const QueryPanel& panel, TokenRange keys, const float* grads) const {
    const Index first_row = problem_.row(*panel.sequence, panel.head, panel.queries.first);
    for (int i = 0; i < panel.queries.size(); ++i) {
      float* const row = tensors_.grad_mask + (first_row + i) * problem_.key_tokens;
      const float* const lane = grads + row_of(keys.first) + i;
      for (int at = 0; at < keys.size(); ++at) row[keys.first + at] = lane[at * kTileColumns];
    }
  }

  const AttentionProblem& problem_;
  const Tensors& tensors_;
  KeyBlock keys_;
  KeyBlock values_;
  float* queries_;
  float* grad_queries_;
  float* grad_outs_;
  float* outs_;
  float* weights_;
  float* grad_scores_;
  float* cap_derivatives_;
  float* undropped_;
  GradKv grad_keys_;
  GradKv grad_values_;
  std::array<QueryStats, kGradKvQueries / kTileColumns> stats_;
};

// A task for each key head and each tile of one side.
void run_tiles(const Stream& stream, const AttentionProblem& problem, const Tensors& tensors,
               const MaskMap& map, Side side, int size) {
  const int most_keys = side == Side::keys ? size : 0;
  const ThreadScratch<Backward> scratch(stream, problem, tensors, most_keys);
  const Index tasks = problem.tiles(side, size) * problem.key_heads;
  parallel_for(stream.threads, tasks, [&](Index task, int thread) {
    const auto [sequence, tokens] = problem.tile(side, size, task / problem.key_heads);
    if (tokens.is_empty()) return;
    const bool by_keys = side == Side::keys;
    scratch.worker(thread, problem, tensors, most_keys)
        .run(sequence, static_cast<int>(task % problem.key_heads),
             by_keys ? problem.queries_of(sequence, tokens) : tokens,
             by_keys ? tokens : TokenRange{0, sequence.keys}, map);
  });
}

void run_heads(const Stream& stream, const AttentionProblem& problem, const Tensors& tensors,
               const MaskMap& map, int most_keys) {
  const ThreadScratch<Backward> scratch(stream, problem, tensors, most_keys);
  const Index tasks = Index{problem.sequences} * problem.key_heads;
  parallel_for(stream.threads, tasks, [&](Index task, int thread) {
    const Sequence sequence = problem.sequence(static_cast<int>(task / problem.key_heads));
    scratch.worker(thread, problem, tensors, most_keys)
        .run(sequence, static_cast<int>(task % problem.key_heads), {0, sequence.queries},
             {0, sequence.keys}, map);
  });
}

void attention_backward(const Stream& stream, const Attention& attention, const Tensor& out,
                        const Tensor& stats, const Tensor& grad_out, const AttentionGrads& grads) {
  const auto problem = AttentionProblem::of(attention);
  check_tables(stream, problem);
  const MaskMap map(stream, problem);
  Tensors tensors{Tokens::of(attention.query), Tokens::of(attention.key),
                  Tokens::of(attention.value), Tokens::of(out),
                  Tokens::of(grad_out),        static_cast<const float*>(stats.data),
                  Tokens::of(grads.query),     Tokens::of(grads.key),
                  Tokens::of(grads.value),     static_cast<float*>(grads.mask.data)};

  // In products of a query and a key, for one key head.
  double total = 0;
  double largest = 0;
  int most_keys = 0;
  for (int index = 0; index < problem.sequences; ++index) {
    const Sequence sequence = problem.sequence(index);
    const double work = static_cast<double>(sequence.queries) * sequence.keys;
    total += work * problem.key_heads;
    largest = std::max(largest, work);
    most_keys = std::max(most_keys, sequence.keys);
  }
  // The busiest thread has a whole number of the largest heads, or about that.
  const double share = total / stream.threads;
  if (total == 0 || stream.threads == 1 || 5 * std::ceil(share / largest) * largest <= 7 * share) {
    run_heads(stream, problem, tensors, map, most_keys);
    return;
  }
  Tensors of_queries = tensors;
  of_queries.grad_key = of_queries.grad_value = tensors.grad_query = {};
  tensors.grad_mask = nullptr;
  if (grads.query || grads.mask) {
    run_tiles(stream, problem, of_queries, map, Side::queries, kGradKvQueries);
  }
  if (grads.key || grads.value) run_tiles(stream, problem, tensors, map, Side::keys, kSplitKeys);
}
XPUFUSE_REGISTER(attention_backward);

}  // namespace
}  // namespace xpufuse::cpu::XPUFUSE_ISA
