#include "xpufuse/attention.h"

#include <numeric>

#include "fixture.h"

namespace xpufuse::test::attention_test {
namespace {

constexpr Index kHeads = 2;  // Of queries, which share one of keys and values.
constexpr float kScale = 0.25F;
constexpr Index kLeft = 90;

// Causal attention in a window, on [tokens, heads, features], with its gradients.
struct Reference {
  Values out, grad_query, grad_key, grad_value;

  Reference(const Sample& query, const Sample& key, const Sample& value, const Sample& grad,
            const std::vector<Index>& query_starts, const std::vector<Index>& key_starts)
      : out(query.values.size()),
        grad_query(out.size()),
        grad_key(key.values.size()),
        grad_value(key.values.size()) {
    for (std::size_t next = 1; next < query_starts.size(); ++next) {
      for (Index row = query_starts[next - 1] * kHeads; row < query_starts[next] * kHeads; ++row) {
        const Index own = key_starts[next] - (query_starts[next] - row / kHeads);
        add_row(query, key, value, grad, row, std::max(key_starts[next - 1], own - kLeft), own + 1);
      }
    }
  }

  void add_row(const Sample& query, const Sample& key, const Sample& value, const Sample& grad,
               Index row, Index first, Index last) {
    const Index features = query.view.shape[2];
    const auto dot = [&](const Values& of_row, const Values& of_key, Index j) {
      return std::inner_product(&of_row[row * features], &of_row[row * features] + features,
                                &of_key[j * features], 0.0);
    };
    const auto add = [&](Values& to, Index i, double factor, const Values& from, Index j) {
      for (Index at = 0; at < features; ++at)
        to[i * features + at] += factor * from[j * features + at];
    };
    const auto raw = [&](Index j) { return std::exp(kScale * dot(query.values, key.values, j)); };
    double total = 0;
    for (Index j = first; j < last; ++j) total += raw(j);
    for (Index j = first; j < last; ++j) add(out, row, raw(j) / total, value.values, j);
    for (Index j = first; j < last; ++j) {
      const double weight = raw(j) / total;
      const double grad_score =
          kScale * weight * (dot(grad.values, value.values, j) - dot(grad.values, out, row));
      add(grad_query, row, grad_score, key.values, j);
      add(grad_key, j, grad_score, query.values, row);
      add(grad_value, j, weight, grad.values, row);
    }
  }
};

class AttentionTest : public OperatorTest {
 protected:
  IndexTable table(const std::vector<Index>& entries, Index columns = 1) {
    const Index count = std::ssize(entries);
    void* memory = output(DType::float32, {2 * count}).data;
    GetParam().copy(memory, entries.data(), entries.size() * sizeof(Index));
    return {memory, true, count / columns, columns, columns, 1};
  }

  static bool checks_tables() { return stream().queue == nullptr; }
};

TEST_P(AttentionTest, VariableLengthsMatchDoublePrecision) {
  const std::vector<Index> query_starts{0, 19, 19, 24};
  const std::vector<Index> key_starts{0, 101, 103, 106};
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    const Index features = dtype == DType::float32 ? 7 : 12;
    const Sample query = random(dtype, {24, kHeads, features});
    const Sample grad = random(dtype, {24, kHeads, features});
    const Sample key = random(dtype, {106, 1, features});
    const Sample value = random(dtype, {106, 1, features});
    const Attention attention{.query = query.view,
                              .key = key.view,
                              .value = value.view,
                              .sequences = {table(query_starts), table(key_starts)},
                              .scale = kScale,
                              .left = kLeft,
                              .right = 0};
    const Tensor out = output(dtype, {24, kHeads, features});
    const Tensor stats = output(DType::float32, {1, kHeads, 24, kAttentionStats});
    const AttentionGrads grads{output(dtype, {24, kHeads, features}),
                               output(dtype, {106, 1, features}),
                               output(dtype, {106, 1, features})};
    attention_forward(stream(), attention, out, stats);
    attention_backward(stream(), attention, out, stats, grad.view, grads);

    const Reference expected(query, key, value, grad, query_starts, key_starts);
    expect_close("out", out, expected.out);
    expect_close("grad_query", grads.query, expected.grad_query);
    expect_close("grad_key", grads.key, expected.grad_key);
    expect_close("grad_value", grads.value, expected.grad_value);
  }
}

TEST_P(AttentionTest, MaskActsAsTheWindowDoes) {
  constexpr Index kTokens = 21;
  const Sample query = random(DType::float32, {kTokens, kHeads, 5});
  const Sample key = random(DType::float32, {kTokens, 1, 5});
  Values triangle(kTokens * kTokens);
  for (Index at = 0; at < std::ssize(triangle); ++at) {
    triangle[at] = at % kTokens > at / kTokens ? -HUGE_VAL : 0;
  }
  const auto as_batch = [](const Tensor& packed) {
    const auto [tokens, heads, features] =
        std::tuple(packed.shape[0], packed.shape[1], packed.shape[2]);
    return Tensor{packed.data,
                  packed.dtype,
                  4,
                  {1, heads, tokens, features},
                  {0, features, heads * features, 1}};
  };
  const Tensor out = output(DType::float32, {kTokens, kHeads, 5});
  attention_forward(stream(),
                    {.query = as_batch(query.view),
                     .key = as_batch(key.view),
                     .value = as_batch(key.view),
                     .mask = {make(DType::float32, {kTokens, kTokens}, false, triangle).view},
                     .scale = kScale},
                    as_batch(out), {});
  expect_close("out", out, Reference(query, key, key, query, {0, kTokens}, {0, kTokens}).out);
}

TEST_P(AttentionTest, DecodesWhatWasWrittenToTheCache) {
  const Sample query = random(DType::float16, {2, kHeads, 8});
  const Sample key = random(DType::float16, {8, 1, 8});
  const Sample value = random(DType::float16, {8, 1, 8});
  const Tensor keys = output(DType::float16, {3, 1, 3, 8});
  const Tensor values = output(DType::float16, {3, 1, 3, 8});
  write_paged_cache(stream(), {key.view, keys}, {value.view, values},
                    table({6, 7, 8, 0, 1, 3, 4, 5}));

  const Tensor out = output(DType::float16, {2, kHeads, 8});
  const Sequences sequences{.context_lengths = table({5, 3}),
                            .block_tables = table({2, 0, 1, -1}, 2)};
  attention_forward(
      stream(),
      {.query = query.view, .key = keys, .value = values, .sequences = sequences, .scale = kScale},
      out, {});
  expect_close("out", out, Reference(query, key, value, query, {0, 1, 2}, {0, 5, 8}).out);
}

// A GPU cannot refuse these. It must stay inside the cache, all of whose values are 1.
TEST_P(AttentionTest, BadTablesAreRefusedOrClamped) {
  const Tensor ones = make(DType::float16, {3, 1, 3, 8}, false, Values(72, 1)).view;
  const Tensor query = random(DType::float16, {7, kHeads, 8}).view;
  const Tensor out = output(DType::float16, {7, kHeads, 8});
  const Sequences sequences{.query_starts = table({-5, 1, 99}),
                            .context_lengths = table({1 << 20, Index{1} << 40}),
                            .block_tables = table({3, -9, Index{1} << 35, 1 << 30}, 2)};
  const CacheWrite write{random(DType::float16, {2, 1, 8}).view, ones};
  const auto store = [&] { write_paged_cache(stream(), write, write, table({9, -2})); };
  const auto attend = [&] {
    attention_forward(
        stream(), {.query = query, .key = ones, .value = ones, .sequences = sequences}, out, {});
  };
  if (checks_tables()) {
    EXPECT_THROW(store(), std::invalid_argument);
    EXPECT_THROW(attend(), std::invalid_argument);
    return;
  }
  store();
  attend();
  expect_close("out", out, Values(out.numel(), 1));
}

TEST_P(AttentionTest, RefusesTensorsThatDoNotFit) {
  const Tensor x = random(DType::float32, {1, 2, 3, 4}).view;
  const Tensor other = random(DType::float32, {1, 2, 4, 4}).view;
  const auto expect_refused = [&](const Attention& attention) {
    EXPECT_THROW(attention_forward(stream(), attention, x, {}), std::invalid_argument);
  };
  expect_refused({.query = x, .key = x, .value = other});
  expect_refused({.query = other, .key = x, .value = x});
  expect_refused({.query = x, .key = x, .value = x, .mask = {other}});
  expect_refused({.query = x, .key = x, .value = x, .dropout = 0.5});
  const IndexTable no_bits{x.data, false, 6, 0};
  const IndexTable few_rows{x.data, false, 5, 1};
  for (const IndexTable& kept : {no_bits, few_rows}) {
    expect_refused({.query = x, .key = x, .value = x, .dropout = 0.5, .kept = kept});
  }
}

XPUFUSE_ON_EVERY_TARGET(AttentionTest);

}  // namespace
}  // namespace xpufuse::test::attention_test
