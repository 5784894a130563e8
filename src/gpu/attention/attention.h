// What attention's kernels share: reading tokens, and what is added to a score.
#pragma once

#include "common/attention_problem.h"
#include "gpu/attention/plan.h"
#include "gpu/local_quads.h"
#include "math/attention.h"

namespace xpufuse::gpu {

XPUFUSE_DEVICE float exp_of(float below_zero) { return math::Number<float>::decay(below_zero); }

// An Intel GPU keeps a kernel's arguments in registers, and attention has more than fit. These
// kernels read theirs, and their task, from a copy in local memory instead.
inline constexpr int kTaskFloats = 16;
inline constexpr int kParkedFloats = kTaskFloats + 256;

template <int kRoom, class Arguments>
XPUFUSE_DEVICE const Arguments& parked([[maybe_unused]] const WorkGroup& group,
                                       const Arguments& arguments, [[maybe_unused]] int at) {
  static_assert(sizeof(Arguments) <= kRoom * sizeof(float));
#ifdef __CUDACC__
  return arguments;
#else
  auto* copy = reinterpret_cast<Arguments*>(group.local() + at);
  if (group.item() == 0) *copy = arguments;
  group.barrier();
  return *copy;
#endif
}

// Runs a kernel's task, if it has one, on such copies. They lie after the floats that it works in.
template <class Kernel>
XPUFUSE_DEVICE void run_parked(const WorkGroup& group, const Kernel& arguments) {
  constexpr int kAt = Kernel::kLocalFloats - kParkedFloats;
  const Kernel& kernel = parked<kParkedFloats - kTaskFloats>(group, arguments, kAt + kTaskFloats);
  const auto task = kernel.task_of(group);
  if (kernel.takes(task)) kernel.run(group, parked<kTaskFloats>(group, task, kAt));
}

// One tensor of a problem.
struct Tokens {
  TokenRows rows;
  DType dtype;
  int features;
  bool is_in_vectors;  // Whether every row is whole, aligned vectors.

  static Tokens of(const Tensor& tensor) {
    const TokenRows rows = TokenRows::of(tensor);
    const Index features = tensor ? tensor.shape[tensor.rank - 1] : 0;
    const bool whole = (rows.batch | rows.head | rows.token | features) % kVectorWidth == 0;
    return {rows, tensor.dtype, static_cast<int>(features),
            whole && rows.feature == 1 && Elements::of(tensor).is_vector_aligned()};
  }

  [[nodiscard]] XPUFUSE_DEVICE Elements elements() const { return {rows.data, dtype}; }

  // `row` is where the token starts.
  [[nodiscard]] XPUFUSE_DEVICE float element(Index row, int feature) const {
    return elements().get(row + feature * rows.feature);
  }

  [[nodiscard]] XPUFUSE_DEVICE Quad vector(Index at) const {
    using Access = VectorAccess<AnyDType>;
    return Access::convert(elements(), Access::load(elements(), at));
  }

  // Four features, with zeros beyond the last.
  [[nodiscard]] XPUFUSE_DEVICE Quad load(Index row, int feature) const {
    if (is_in_vectors) return vector(row + feature);
    Quad quad{};
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) {
      if (feature + i < features) quad[i] = element(row, feature + i);
    }
    return quad;
  }

  // The reverse.
  XPUFUSE_DEVICE void store(Index row, int feature, const Quad& quad) const {
    if (is_in_vectors) {
      VectorAccess<AnyDType>::store(elements(), row + feature, quad);
      return;
    }
#pragma unroll
    for (int i = 0; i < kVectorWidth; ++i) {
      if (feature + i < features) elements().set(row + (feature + i) * rows.feature, quad[i]);
    }
  }
};

struct AttentionInputs {
  AttentionProblem problem;
  Tokens query, key, value;

  static AttentionInputs of(const Attention& attention) {
    return {AttentionProblem::of(attention), Tokens::of(attention.query), Tokens::of(attention.key),
            Tokens::of(attention.value)};
  }
};

inline constexpr float kHidden = -math::kInfinity;

// The mask and ALiBi, or kHidden. The query and the key may lie beyond the sequence.
XPUFUSE_DEVICE float bias_of(const AttentionProblem& problem, const Sequence& sequence, int head,
                             int query, int key) {
  const int ahead = key - query - sequence.shift;
  if (query >= sequence.queries || key >= sequence.keys || ahead > problem.right ||
      ahead < -problem.left) {
    return kHidden;
  }
  const float bias = -problem.slope(sequence, head) * static_cast<float>(larger(ahead, -ahead));
  if (problem.mask.data == nullptr) return bias;
  const Index at = sequence.query(query).in(problem.mask, head) + key * problem.mask.feature;
  if (!problem.mask_is_boolean)
    return bias + Elements{problem.mask.data, problem.mask_dtype}.get(at);
  return static_cast<const std::uint8_t*>(problem.mask.data)[at] == 0 ? kHidden : bias;
}

XPUFUSE_DEVICE math::CappedScore<float> score_of(const AttentionProblem& problem, float product,
                                                 float bias) {
  if (bias == kHidden) return {kHidden, 0};
  if (problem.softcap == 0) return {std::fma(product, problem.scale, bias), 1};
  const auto capped = math::cap_score(product * problem.scale, problem.softcap);
  return {capped.value + bias, capped.derivative};
}

// Which of a query's keys dropout takes. The query and the keys must lie in the sequence.
class QueryDropout {
 public:
  XPUFUSE_DEVICE QueryDropout(const AttentionProblem& problem, Index row)
      : problem_(problem), row_(row) {
    if (problem.has_dropout_mask) return;
    numbers_ = math::DropoutRow<std::uint32_t>::of(
        word(problem.dropout.at(0)), word(problem.dropout.at(1)), word(row), word(row >> 32));
  }

  [[nodiscard]] XPUFUSE_DEVICE bool drops(int key) const {
    if (!problem_.has_dropout_mask) return numbers_.draw(key) < problem_.drop_below;
    return (word(problem_.dropout.at(row_, key / kKeysPerWord)) >> key % kKeysPerWord & 1U) == 0;
  }

 private:
  static XPUFUSE_DEVICE std::uint32_t word(Index value) {
    return static_cast<std::uint32_t>(value);
  }

  const AttentionProblem& problem_;
  Index row_;
  math::DropoutRow<std::uint32_t> numbers_{};
};

// What dropout multiplies a weight by.
XPUFUSE_DEVICE float dropout_factor(const AttentionProblem& problem, Index row, int key) {
  if (!problem.dropout) return 1;
  return QueryDropout(problem, row).drops(key) ? 0 : problem.keep_scale;
}

// The decoding kernel takes the sequences with at most `few` queries, and the tiled one the others.
void attend_decoding(const Stream& stream, const AttentionInputs& inputs, int few,
                     const Tokens& out);
void attend_tiled(const Stream& stream, const AttentionInputs& inputs, int few, const Tokens& out,
                  float* stats);

}  // namespace xpufuse::gpu
