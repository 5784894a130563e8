#include "gpu/attention/mask_spans.h"

#include "gpu/attention/attention.h"

namespace xpufuse::gpu {
namespace {

// A work-group takes kSide tokens, and kSide work-items share each one's part of the mask.
struct FindSpans {
  static constexpr int kSide = 16;
  static constexpr int kLocalFloats = 3 * kGroupSize;
  static_assert(kSide * kSide == kGroupSize);

  Elements mask;
  bool is_boolean;
  Index batch_stride, own_stride, other_stride;
  int owns, others;
  int groups_of_sample;
  MaskSpan* spans;

  struct Tally {
    int first, last, zeros;
  };

  template <class Read>
  [[nodiscard]] XPUFUSE_DEVICE Tally scan(Index start, int part, const Read& read) const {
    Tally tally{others, 0, 0};
    const int end = other_stride == 0 ? 1 : others;
#pragma unroll 4 * kLoadsInFlight
    for (int other = part; other < end; other += kSide) {
      const float bias = read(start + other * other_stride);
      tally.first = bias == kHidden ? tally.first : smaller(tally.first, other);
      tally.last = bias == kHidden ? tally.last : other + 1;
      tally.zeros += bias == 0 ? 1 : 0;
    }
    if (other_stride == 0) return {tally.first, tally.last * others, tally.zeros * others};
    return tally;
  }

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const Index batch = group.id() / groups_of_sample;
    // Neighbouring work-items read neighbouring values.
    const bool is_along = other_stride < own_stride;
    const int row = is_along ? group.item() / kSide : group.item() % kSide;
    const int part = is_along ? group.item() % kSide : group.item() / kSide;
    const int own = static_cast<int>(group.id() - batch * groups_of_sample) * kSide + row;
    const Index start = batch * batch_stride + own * own_stride;

    Tally tally{others, 0, 0};
    if (own < owns && is_boolean) {
      const auto* shown = static_cast<const std::uint8_t*>(mask.data);
      tally = scan(start, part, [shown](Index at) { return shown[at] == 0 ? kHidden : 0.0F; });
    } else if (own < owns) {
      tally = scan(start, part, [this](Index at) { return mask.get(at); });
    }
    Tally* const tallies = reinterpret_cast<Tally*>(group.local()) + row;
    tallies[Index{part} * kSide] = tally;
    group.barrier();
    if (part != 0 || own >= owns) return;
    for (int at = kSide; at < kGroupSize; at += kSide) {
      tally = {smaller(tally.first, tallies[at].first), larger(tally.last, tallies[at].last),
               tally.zeros + tallies[at].zeros};
    }
    spans[batch * owns + own] = {{tally.first, tally.last},
                                 tally.zeros >= tally.last - tally.first ? 1 : 0};
  }
};

}  // namespace

MaskSpans find_mask_spans(const Stream& stream, const AttentionProblem& problem, Side side,
                          Workspace<MaskSpan>& memory) {
  const TokenRows& mask = problem.mask;
  if (mask.data == nullptr || mask.head != 0) return {};
  const bool of_queries = side == Side::queries;
  const Index own_stride = of_queries ? mask.token : mask.feature;
  const int tokens = of_queries ? problem.query_tokens : problem.key_tokens;
  const int others = of_queries ? problem.key_tokens : problem.query_tokens;
  if (tokens == 0 || others == 0) return {};

  const int owns = own_stride == 0 ? 1 : tokens;
  const Index samples = mask.batch == 0 ? 1 : problem.sequences;
  const auto groups = static_cast<int>(ceil_div(owns, FindSpans::kSide));
  memory = {stream, samples * owns};
  launch(stream, samples * groups,
         FindSpans{{mask.data, problem.mask_dtype},
                   problem.mask_is_boolean,
                   mask.batch,
                   own_stride,
                   of_queries ? mask.feature : mask.token,
                   owns,
                   others,
                   groups,
                   memory.data()});
  return {memory.data(), samples == 1 ? 0 : owns, owns == 1 ? 0 : 1};
}

}  // namespace xpufuse::gpu
