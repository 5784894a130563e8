#include "gpu/attention/attention.h"

#include <algorithm>

#include "gpu/attention/on_tiles.h"
#include "gpu/device/backend.h"
#include "xpufuse/attention.h"

namespace xpufuse::gpu {
namespace {

bool can_decode(const Tokens& tokens) {
  return tokens.is_in_vectors && tokens.features <= kMostDecodedFeatures;
}

// A work-item for each four features of a token's head, in the keys and in the values.
struct WriteCache {
  static constexpr int kLocalFloats = 0;
  Tokens key, key_cache, value, value_cache;
  IndexTable slots;
  Index capacity;
  int block_size, heads, quads, groups_per_token;

  static XPUFUSE_DEVICE void copy(const Tokens& from, Index source, const Tokens& to, Index target,
                                  int feature) {
    if (feature < to.features) to.store(target, feature, from.load(source, feature));
  }

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const TokenPlace token{0, static_cast<int>(group.id() / groups_per_token)};
    const int at = static_cast<int>(group.id() % groups_per_token) * kGroupSize + group.item();
    const int head = at / quads;
    const Index slot = slots.at(token.token);
    if (head >= heads || slot < 0 || slot >= capacity) return;
    const TokenPlace place{static_cast<int>(slot / block_size),
                           static_cast<int>(slot % block_size)};
    const int feature = at % quads * kVectorWidth;
    copy(key, token.in(key.rows, head), key_cache, place.in(key_cache.rows, head), feature);
    copy(value, token.in(value.rows, head), value_cache, place.in(value_cache.rows, head), feature);
  }
};

void attention_forward(const Stream& stream, const Attention& attention, const Tensor& out,
                       const Tensor& stats) {
  if (takes_tiles(stream, attention)) {
    XPUFUSE_KERNEL(attention_forward_on_tiles)(stream, attention, out, stats);
    return;
  }
  const auto inputs = AttentionInputs::of(attention);
  const AttentionProblem& problem = inputs.problem;
  if (problem.sequences == 0) return;
  const int most = problem.is_dense || problem.query_starts ? problem.query_tokens : 1;
  const bool decodes = !stats && !problem.dropout && can_decode(inputs.key) &&
                       can_decode(inputs.value) && (!problem.is_dense || most <= kFewQueries);
  const int few = decodes ? std::min(most, kFewQueries) : 0;
  if (few > 0) attend_decoding(stream, inputs, few, Tokens::of(out));
  if (most > few)
    attend_tiled(stream, inputs, few, Tokens::of(out), static_cast<float*>(stats.data));
}
XPUFUSE_REGISTER(attention_forward);

void write_paged_cache(const Stream& stream, const CacheWrite& keys, const CacheWrite& values,
                       const IndexTable& slots) {
  const auto& shape = keys.cache.shape;
  const Index quads = ceil_div(std::max(shape[3], values.cache.shape[3]), kVectorWidth);
  const Index groups = ceil_div(shape[1] * quads, kGroupSize);
  launch(
      stream, slots.rows * groups,
      WriteCache{Tokens::of(keys.tokens), Tokens::of(keys.cache), Tokens::of(values.tokens),
                 Tokens::of(values.cache), slots, shape[0] * shape[2], static_cast<int>(shape[2]),
                 static_cast<int>(shape[1]), static_cast<int>(quads), static_cast<int>(groups)});
}
XPUFUSE_REGISTER(write_paged_cache);

}  // namespace
}  // namespace xpufuse::gpu
