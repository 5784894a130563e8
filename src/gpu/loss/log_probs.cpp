// One team of work-items for each row of a chunk of logits.
#include "common/log_probs.h"

#include <algorithm>
#include <bit>

#include "gpu/device/backend.h"
#include "gpu/device/team.h"
#include "gpu/loss/segments.h"

namespace xpufuse::gpu {
namespace {

using math::kInfinity;

struct Chunk {
  Elements logits;
  Index stride;
  int first_class, size, team_size;

  static Chunk of(const Tensor& chunk, Index first_class) {
    // A team's reductions take as long as some tens of logits for each of its members.
    constexpr unsigned kLogitsEach = 128;
    const auto size = static_cast<unsigned>(chunk.shape[1]);
    const auto members = static_cast<int>(std::bit_floor(size / kLogitsEach));
    return {Elements::of(chunk), chunk.strides[0], static_cast<int>(first_class),
            static_cast<int>(size), std::clamp(members, kSubGroupSize, kGroupSize)};
  }

  [[nodiscard]] Index groups(Index rows) const { return ceil_div(rows, kGroupSize / team_size); }

  // It may lie beyond the last.
  [[nodiscard]] XPUFUSE_DEVICE Index row_of(const WorkGroup& group, const Team& team) const {
    return group.id() * (kGroupSize >> exponent_of(team_size)) + team.id();
  }

  [[nodiscard]] XPUFUSE_DEVICE Elements row(Index index) const {
    return advanced(logits, index * stride);
  }
};

// Each work-item keeps a summary with a top of its own, so that they meet only at the end.
template <class DTypes>
struct FoldRow {
  static constexpr int kLocalFloats = Team::kLocalFloats;
  using Row = Segment<DTypes>;
  TargetRows rows;
  Chunk chunk;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    Team team(group, chunk.team_size, group.local());
    const Index row = chunk.row_of(group, team);
    const bool is_used = row < rows.rows && rows.is_used(row);
    math::LogitSummary own = is_used ? summarize(row, team.member()) : math::LogitSummary{};

    const float largest = team.max(own.largest);
    const float top = -team.max(own.largest == largest ? -own.top : -kInfinity);
    if (own.top != top) own.yield_to(largest, top, rows.shaping);
    // At once: the optimizer of SYCL's CPU device loses `top` across the barriers of the sums.
    const bool writes = is_used && team.member() == 0;
    if (writes) rows.summaries[row] = {largest, top};
    const auto [mass, weighted] = team.sums(std::array{own.others.mass, own.others.weighted});
    const auto [squares, total] = team.sums(std::array{own.others.squares, own.total});
    if (!writes) return;
    rows.summaries[row].total = total;
    rows.summaries[row].others = {mass, weighted, squares};
  }

  // Also keeps the logits of the targets.
  [[nodiscard]] XPUFUSE_DEVICE math::LogitSummary summarize(Index row, int member) const {
    const Elements logits = chunk.row(row);
    for (Index at = member; at < rows.per_row; at += chunk.team_size) {
      const Index entry = row * rows.per_row + at;
      if (!rows.lies_in(entry, chunk.first_class, chunk.size)) continue;
      rows.target_logits[entry] = logits.get(rows.targets[entry] - chunk.first_class);
    }

    // The first member carries on from the chunks before.
    math::LogitSummary own;
    if (member == 0 && chunk.first_class > 0) own = rows.summaries[row];
    const Row segment(logits, {}, chunk.size, chunk.team_size);
    const auto one = [&](float logit, int index) {
      add_one(own, rows.shaping.cap(logit), static_cast<float>(chunk.first_class + index));
    };
    const auto vectors = [&](Row::Batch& batch, int first, int count) {
      add_batch(own, batch, chunk.first_class + first, segment.stride(), count);
    };
    segment.read(member, -kInfinity, vectors, one);
    return own;
  }

  XPUFUSE_DEVICE void add_one(math::LogitSummary& own, float capped, float its_class) const {
    own.total += capped;
    if (capped > own.largest || (capped == own.largest && its_class < own.top)) {
      own.yield_to(capped, its_class, rows.shaping);
    } else {
      own.others.add(rows.shaping.gap(capped, own.base()));
    }
  }

  XPUFUSE_DEVICE void add_batch(math::LogitSummary& own, Row::Batch& batch, int first_class,
                                int stride, int count) const {
    // Cap the logits, but not the padding, and find the largest.
    float most = -kInfinity;
#pragma unroll
    for (int i = 0; i < Row::kLoads; ++i) {
      if (i >= count) continue;
      auto& [a, b, c, d] = batch[i];
      if (rows.shaping.caps()) {
#pragma unroll
        for (float& logit : batch[i]) logit = rows.shaping.cap(logit);
      }
      most = maximum(most, maximum(maximum(a, b), maximum(c, d)));
      own.total += (a + b) + (c + d);
    }

    // A new top leaves the batch.
    if (most > own.largest) {
      int top = -1;
#pragma unroll
      for (int at = 0; at < Row::kLoads * kVectorWidth; ++at) {
        float& logit = batch[at / kVectorWidth][at % kVectorWidth];
        const bool is_top = top < 0 && logit == most;
        top = is_top ? at : top;
        logit = is_top ? -kInfinity : logit;
      }
      const int its_class = first_class + top / kVectorWidth * stride + top % kVectorWidth;
      own.yield_to(most, static_cast<float>(its_class), rows.shaping);
    }

    const float base = own.base();
    math::GapSums<float> sums;
#pragma unroll
    for (const auto& vector : batch) {
#pragma unroll
      for (const float logit : vector) sums.add(rows.shaping.gap(logit, base));
    }
    own.add(sums);
  }
};

// One work-item for each row.
struct FinishRows {
  static constexpr int kLocalFloats = 0;
  TargetRows rows;
  LogProbsWriter out;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    const Index row = group.id() * kGroupSize + group.item();
    if (row < rows.rows) rows.finish(row, out);
  }
};

template <class DTypes>
struct RowGradient {
  static constexpr int kLocalFloats = Team::kLocalFloats;
  TargetRows rows;
  Chunk chunk;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    Team team(group, chunk.team_size, group.local());
    const Index row = chunk.row_of(group, team);
    const bool is_used = row < rows.rows && rows.is_used(row);
    const Index first_entry = row * rows.per_row + team.member();
    const Index last_entry = is_used ? (row + 1) * rows.per_row : 0;
    float arriving = 0;
    for (Index entry = first_entry; entry < last_entry; entry += team.size()) {
      arriving += rows.arriving_at(entry);
    }
    arriving = team.sum(arriving);

    // Every class, as if it were no target.
    if (is_used) {
      write(chunk.row(row), team.member(), rows.gradient(row, arriving));
    } else if (row < rows.rows) {
      for (int at = team.member(); at < chunk.size; at += team.size()) chunk.row(row).set(at, 0);
    }

    // Then the targets. Those of one class all write the same value.
    group.barrier();
    for (Index entry = first_entry; entry < last_entry; entry += team.size()) {
      if (!rows.lies_in(entry, chunk.first_class, chunk.size)) continue;
      chunk.row(row).set(rows.targets[entry] - chunk.first_class, rows.target_gradient(row, entry));
    }
  }

  // Two loops, so that without a cap no logit asks about it.
  XPUFUSE_DEVICE void write(Elements logits, int member, const math::LogitGradient gradient) const {
    const Segment<DTypes> segment(logits, logits, chunk.size, chunk.team_size);
    if (gradient.shaping.caps()) {
      segment.map(member, [=](float logit, int) { return gradient.at(logit); });
      return;
    }
    segment.map(member, [=](float logit, int) {
      const math::LogitShaping& shaping = gradient.shaping;
      return gradient.at_gap(shaping.gap(logit, gradient.largest)) * shaping.factor;
    });
  }
};

// PyTorch's expression has some thirty launches, so that no problem is too small.
Plan plan_log_probs(const Stream& /*stream*/, DType /*dtype*/, Index /*rows*/, Index /*classes*/) {
  return {"fused", nullptr};
}
XPUFUSE_REGISTER(plan_log_probs);

void fold_logits(const Stream& stream, const Distributions& distributions, const Tensor& chunk,
                 Index first_class) {
  const auto rows = TargetRows::of(distributions);
  const auto logits = Chunk::of(chunk, first_class);
  with_dtypes(chunk.dtype, [&]<class DTypes>(DTypes /*which*/) {
    launch(stream, logits.groups(rows.rows), FoldRow<DTypes>{rows, logits});
  });
}
XPUFUSE_REGISTER(fold_logits);

void finish_log_probs(const Stream& stream, const Distributions& distributions,
                      const LogProbs& out) {
  const auto rows = TargetRows::of(distributions);
  launch(stream, ceil_div(rows.rows, kGroupSize), FinishRows{rows, LogProbsWriter::of(out)});
}
XPUFUSE_REGISTER(finish_log_probs);

void log_probs_backward(const Stream& stream, const Distributions& distributions,
                        const LogProbsGrads& arriving, const Tensor& chunk, Index first_class) {
  const auto rows = TargetRows::of(distributions, arriving);
  const auto logits = Chunk::of(chunk, first_class);
  with_dtypes(chunk.dtype, [&]<class DTypes>(DTypes /*which*/) {
    launch(stream, logits.groups(rows.rows), RowGradient<DTypes>{rows, logits});
  });
}
XPUFUSE_REGISTER(log_probs_backward);

}  // namespace
}  // namespace xpufuse::gpu
