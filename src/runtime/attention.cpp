#include "xpufuse/attention.h"

#include <algorithm>
#include <cmath>

#include "common/backend.h"
#include "common/checks.h"

namespace xpufuse {
namespace {

void check_table(const Checks& check, const char* name, const IndexTable& table, std::int64_t rows,
                 bool is_vector = true) {
  if (table.rows != rows || table.columns < 0 || (is_vector && table.columns != 1)) {
    check.fail(std::string(name) + " has " + std::to_string(std::max<std::int64_t>(table.rows, 0)) +
               " rows but must be a " + (is_vector ? "vector" : "matrix") + " with " +
               std::to_string(rows));
  }
  if (table.data == nullptr && rows * table.columns > 0) {
    check.fail(std::string(name) + " is missing");
  }
}

void check_extent(const Checks& check, const char* name, const Tensor& tensor, int rank) {
  check.rank(name, tensor, rank, rank);
  if (std::ranges::max(std::span(tensor.shape).first(rank)) > kMostAttentionTokens) {
    check.fail(std::string(name) + " is " + describe(tensor) + ", with a size of 2^30 or more");
  }
}

Tensor with_features_of(Tensor tensor, const Tensor& other) {
  tensor.shape[tensor.rank - 1] = other.shape[other.rank - 1];
  return tensor;
}

// What the output must be like. One that is kept for backward may be float32.
Tensor output_model(const Attention& attention, bool wide) {
  Tensor model = with_features_of(attention.query, attention.value);
  if (wide) model.dtype = DType::float32;
  return model;
}

// Returns how many there are.
std::int64_t check_sequences(const Checks& check, const Attention& attention) {
  const auto& [query_starts, key_starts, lengths, blocks] = attention.sequences;
  const bool is_dense = !query_starts && !key_starts && !lengths && !blocks;
  check_extent(check, "query", attention.query, is_dense ? 4 : 3);
  check_extent(check, "key", attention.key, is_dense || blocks ? 4 : 3);
  const std::int64_t count =
      query_starts ? std::max<std::int64_t>(query_starts.rows - 1, 0) : attention.query.shape[0];
  if (is_dense) return count;

  if (attention.mask.values) check.fail("only dense attention takes a mask");
  if (count > kMostAttentionTokens) check.fail("there are 2^30 sequences or more");
  if (query_starts || !blocks) check_table(check, "query_starts", query_starts, count + 1);
  if (!blocks) {
    check_table(check, "key_starts", key_starts, count + 1);
    return count;
  }
  if (key_starts) check.fail("there are both key_starts and block_tables");
  check_table(check, "block_tables", blocks, count, false);
  check_table(check, "context_lengths", lengths, count);
  const std::int64_t block_size = attention.key.shape[2];
  if (block_size == 0 || blocks.columns > kMostAttentionTokens / block_size) {
    check.fail("block_tables has " + std::to_string(blocks.columns) + " blocks of " +
               std::to_string(block_size) + " tokens, which must make fewer than 2^30");
  }
  return count;
}

void check_mask(const Checks& check, const Tensor& mask, const Tensor& query, const Tensor& key) {
  if (!mask) return;
  check.rank("mask", mask, 0, 4);
  const Tensor::Extents full{query.shape[0], query.shape[1], query.shape[2], key.shape[2]};
  for (int dim = 0; dim < mask.rank; ++dim) {
    if (mask.shape[dim] != 1 && mask.shape[dim] != full[dim + 4 - mask.rank]) {
      check.fail("mask is " + describe(mask) + " but query is " + describe(query) + " and key is " +
                 describe(key));
    }
  }
}

void check_dropout(const Checks& check, const Attention& attention) {
  if (attention.dropout < 0 || attention.dropout > 1 || std::isnan(attention.dropout)) {
    check.fail("dropout is " + std::to_string(attention.dropout) + " but must be from 0 to 1");
  }
  if (!attention.kept) {
    if (attention.dropout > 0) check_table(check, "seed", attention.seed, 2);
    return;
  }
  if (attention.query.rank != 4) check.fail("only dense attention takes dropout's mask");
  const auto& shape = attention.query.shape;
  check_table(check, "kept", attention.kept, shape[0] * shape[1] * shape[2], false);
  if (attention.kept.is_int64 || attention.kept.columns * kKeysPerWord < attention.key.shape[2]) {
    check.fail("kept has " + std::to_string(attention.kept.columns) +
               " columns but must be int32, with a bit for each of " +
               std::to_string(attention.key.shape[2]) + " keys");
  }
}

void check_attention(const Checks& check, const Attention& attention, const Tensor& stats) {
  const std::int64_t sequences = check_sequences(check, attention);
  const Tensor& query = attention.query;
  const Tensor& key = attention.key;
  const bool is_dense = query.rank == 4;
  check_extent(check, "value", attention.value, key.rank);
  check.dtype("key", key, query.dtype);
  check.similar("value", attention.value, with_features_of(key, attention.value));
  const std::int64_t features = query.shape[query.rank - 1];
  if (key.shape[1] == 0 || query.shape[1] % key.shape[1] != 0 || features == 0 ||
      key.shape[key.rank - 1] != features || (is_dense && key.shape[0] != sequences)) {
    check.fail("key is " + describe(key) + ", which does not fit a query of " + describe(query));
  }
  check_mask(check, attention.mask.values, query, key);
  check.dtype("slopes", attention.slopes, DType::float32);
  check.shape("slopes", attention.slopes, std::array{sequences, query.shape[1]});
  if (std::min(attention.left, attention.right) < kUnbounded) check.fail("the window is negative");
  if (attention.softcap < 0 || !std::isfinite(attention.softcap)) {
    check.fail("softcap is " + std::to_string(attention.softcap));
  }
  check_dropout(check, attention);
  check.dtype("stats", stats, DType::float32);
  check.contiguous(
      "stats", stats,
      {is_dense ? sequences : 1, query.shape[1], query.shape[is_dense ? 2 : 0], kAttentionStats});
}

void check_result(const Checks& check, const char* name, const Tensor& result,
                  const Tensor& model) {
  check.similar(name, result, model);
  const int last = result.rank - 1;
  if (result && result.numel() > 0 && result.shape[last] > 1 && result.strides[last] != 1) {
    check.fail(std::string(name) + " must have dense features");
  }
}

}  // namespace

Plan plan_attention(const Stream& stream, const AttentionOutline& outline) {
  const Checks check("attention", stream);
  return XPUFUSE_KERNEL(plan_attention)(stream, outline);
}

void attention_forward(const Stream& stream, const Attention& attention, const Tensor& out,
                       const Tensor& stats) {
  const Checks check("attention", stream);
  check_attention(check, attention, stats);
  check.given("out", out);
  check_result(check, "out", out, output_model(attention, stats && out.dtype == DType::float32));
  if (out.numel() > 0) XPUFUSE_KERNEL(attention_forward)(stream, attention, out, stats);
}

void attention_backward(const Stream& stream, const Attention& attention, const Tensor& out,
                        const Tensor& stats, const Tensor& grad_out, const AttentionGrads& grads) {
  const Checks check("attention_backward", stream);
  check_attention(check, attention, stats);
  if (attention.sequences.block_tables) check.fail("a cache has no gradient");
  check.given("stats", stats);
  check.given("out", out);
  check.given("grad_out", grad_out);
  check.similar("out", out, output_model(attention, out.dtype == DType::float32));
  if (out.shape[out.rank - 1] == 0) check.fail("the values have no features");
  check.similar("grad_out", grad_out, output_model(attention, false));
  check_result(check, "grad_query", grads.query, attention.query);
  check_result(check, "grad_key", grads.key, attention.key);
  check_result(check, "grad_value", grads.value, attention.value);
  if (grads.mask) {
    if (attention.query.rank != 4) check.fail("only dense attention has a mask's gradient");
    const auto& shape = attention.query.shape;
    check.floats("grad_mask", grads.mask, {shape[0], shape[1], shape[2], attention.key.shape[2]});
  }
  XPUFUSE_KERNEL(attention_backward)(stream, attention, out, stats, grad_out, grads);
}

void write_paged_cache(const Stream& stream, const CacheWrite& keys, const CacheWrite& values,
                       const IndexTable& slots) {
  const Checks check("write_paged_cache", stream);
  check_extent(check, "key", keys.tokens, 3);
  check_extent(check, "value", values.tokens, 3);
  check_extent(check, "key_cache", keys.cache, 4);
  check_table(check, "slots", slots, keys.tokens.shape[0]);
  check.similar("value", values.tokens, with_features_of(keys.tokens, values.tokens));
  check.dtype("key", keys.tokens, keys.cache.dtype);
  check.shape("key", keys.tokens, std::array{slots.rows, keys.cache.shape[1], keys.cache.shape[3]});
  check.given("value_cache", values.cache);
  check.similar("value_cache", values.cache, with_features_of(keys.cache, values.tokens));
  XPUFUSE_KERNEL(write_paged_cache)(stream, keys, values, slots);
}

}  // namespace xpufuse
