// out = dropout(softmax(scores)) · value, where a query's score for a key is
//   cap(query · key · scale) + mask - slope · distance.
// A query that sees no key gives zeros. Inputs may have any strides; results have dense features.
#pragma once

#include <cstdint>

#include "xpufuse/stream.h"
#include "xpufuse/tensor.h"

namespace xpufuse {

inline constexpr std::int64_t kUnbounded = -1;
// Of queries or keys, along one dimension or in the blocks of one sequence.
inline constexpr std::int64_t kMostAttentionTokens = (1 << 30) - 1;
// For each query and head: the highest score, and 1 / the sum of exp(score - highest).
inline constexpr std::int64_t kAttentionStats = 2;
// In a word of dropout's mask. Key j has bit j % 32 of word j / 32, which is set if it survives.
inline constexpr int kKeysPerWord = 32;
// A token with this slot is not stored.
inline constexpr std::int64_t kPaddingSlot = -1;

// A vector or matrix of integers on the stream's device. Absent if default-constructed.
struct IndexTable {
  const void* data = nullptr;
  bool is_int64 = false;  // Or else int32.
  std::int64_t rows = -1;
  std::int64_t columns = 1;
  std::int64_t row_stride = 1;
  std::int64_t column_stride = 1;

  constexpr explicit operator bool() const { return rows >= 0; }
  [[nodiscard]] constexpr std::int64_t at(std::int64_t row, std::int64_t column = 0) const {
    const std::int64_t index = row * row_stride + column * column_stride;
    return is_int64 ? static_cast<const std::int64_t*>(data)[index]
                    : static_cast<const std::int32_t*>(data)[index];
  }
};

// For sequences of different lengths, whose last query stands at their last key. The CPU refuses
// bad entries. A GPU could not do so without waiting, and clamps them into bounds.
struct Sequences {
  IndexTable query_starts{};     // [sequences + 1]. With block tables, absent for one query each.
  IndexTable key_starts{};       // [sequences + 1], or else both of the following.
  IndexTable context_lengths{};  // [sequences]
  IndexTable block_tables{};     // [sequences, blocks]
};

// Up to [batch, heads, queries, keys], and broadcast. Only for dense attention.
struct AttentionMask {
  Tensor values{};
  bool is_boolean = false;  // Bytes, of which 0 hides a key, whatever the dtype says.
};

struct Attention {
  // Dense: [batch, heads, tokens, features], and query i stands at key i. With sequences:
  // [tokens, heads, features], or caches of [blocks, heads, block_size, features].
  // Consecutive heads of the query share one of the key and the value.
  Tensor query{};
  Tensor key{};
  Tensor value{};
  AttentionMask mask{};
  Tensor slopes{};    // ALiBi's: optional, float32 [sequences, heads].
  IndexTable seed{};  // Two 32-bit words, from which dropout's mask is computed.
  Sequences sequences{};
  float scale = 1;
  // How many keys a query sees before and after its own. Causal attention has right = 0.
  std::int64_t left = kUnbounded;
  std::int64_t right = kUnbounded;
  float softcap = 0;  // If positive, cap(x) = softcap · tanh(x / softcap).
  double dropout = 0;
  IndexTable kept{};  // In place of a seed, a dense mask: int32 [batch · heads · queries, words].
};

// What decides whether a kernel pays. `queries` and `keys` are those of an average sequence.
struct AttentionOutline {
  DType dtype = DType::float32;
  std::int64_t sequences = 0;
  std::int64_t heads = 0;
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t features = 0;
  std::int64_t window = kUnbounded;  // The most keys that a query sees.
  bool is_dense = true;
  bool bends_scores = false;  // With ALiBi or a cap.
  bool drops = false;
  bool trains = false;
  bool learns_mask = false;  // Backward is to give the mask's gradient.

  [[nodiscard]] bool may_decode(int few_queries) const {
    return queries <= few_queries && !trains && !drops;
  }
  // Whether PyTorch has a fused kernel, which takes a window as a mask and skips nothing. It is no
  // rival if the window hides all but one in `speedup` of the keys.
  [[nodiscard]] bool has_rival(int speedup) const {
    return !drops && !bends_scores && !learns_mask &&
           (window == kUnbounded || window * speedup > keys);
  }
};

Plan plan_attention(const Stream& stream, const AttentionOutline& outline);

// Backward needs `stats`: contiguous float32 [batch, heads, tokens, kAttentionStats], with a batch
// of 1 for sequences. Without them and dropout, sequences of few queries take the decoding kernel.
// With them `out` may be float32, from which backward makes more accurate 16-bit gradients.
void attention_forward(const Stream& stream, const Attention& attention, const Tensor& out,
                       const Tensor& stats);

// Each is optional.
struct AttentionGrads {
  Tensor query{};
  Tensor key{};
  Tensor value{};
  // For dense attention on the CPU: contiguous float32 [batch, heads, queries, keys], not summed
  // over what the mask broadcasts. It must hold zeros, which the hidden tiles keep.
  Tensor mask{};
};

// Not for caches.
void attention_backward(const Stream& stream, const Attention& attention, const Tensor& out,
                        const Tensor& stats, const Tensor& grad_out, const AttentionGrads& grads);

// cache[slot / block_size, :, slot % block_size] = tokens[t], for distinct slots[t].
struct CacheWrite {
  Tensor tokens{};  // [tokens, heads, features]
  Tensor cache{};   // [blocks, heads, block_size, features]
};

// The CPU refuses a slot outside the cache, and a GPU passes over it.
void write_paged_cache(const Stream& stream, const CacheWrite& keys, const CacheWrite& values,
                       const IndexTable& slots);

}  // namespace xpufuse
