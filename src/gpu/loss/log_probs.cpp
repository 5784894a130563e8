// One work-group for each row of a chunk of logits.
#include "common/log_probs.h"

#include "gpu/device/backend.h"
#include "gpu/device/team.h"
#include "gpu/loss/segments.h"

namespace xpufuse::gpu {
namespace {

using math::kInfinity;

struct Chunk {
  Elements logits;
  Index stride;
  int first_class, size;

  static Chunk of(const Tensor& chunk, Index first_class) {
    return {Elements::of(chunk), chunk.strides[0], static_cast<int>(first_class),
            static_cast<int>(chunk.shape[1])};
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
    const Index row = group.id();
    if (!rows.is_used(row)) return;
    const Elements logits = chunk.row(row);
    for (Index at = group.item(); at < rows.per_row; at += kGroupSize) {
      const Index entry = row * rows.per_row + at;
      if (!rows.lies_in(entry, chunk.first_class, chunk.size)) continue;
      rows.target_logits[entry] = logits.get(rows.targets[entry] - chunk.first_class);
    }

    // The first work-item carries on from the chunks before.
    math::LogitSummary own;
    if (group.item() == 0 && chunk.first_class > 0) own = rows.summaries[row];
    const auto one = [&](float logit, int index) {
      add_one(own, rows.shaping.cap(logit), static_cast<float>(chunk.first_class + index));
    };
    const auto vectors = [&](Row::Batch& batch, int first, int count) {
      add_batch(own, batch, chunk.first_class + first, count);
    };
    Row(logits, {}, chunk.size).read(group.item(), -kInfinity, vectors, one);

    Team team(group, kGroupSize, group.local());
    const float largest = team.max(own.largest);
    const float top = -team.max(own.largest == largest ? -own.top : -kInfinity);
    if (own.top != top) own.yield_to(largest, top, rows.shaping);
    const auto [mass, weighted] = team.sums(std::array{own.others.mass, own.others.weighted});
    const auto [squares, total] = team.sums(std::array{own.others.squares, own.total});
    if (group.item() == 0) rows.summaries[row] = {largest, top, total, {mass, weighted, squares}};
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
                                int count) const {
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
        top = is_top ? at / kVectorWidth * Row::kStride + at % kVectorWidth : top;
        logit = is_top ? -kInfinity : logit;
      }
      own.yield_to(most, static_cast<float>(first_class + top), rows.shaping);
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
    const Index row = group.id();
    const Elements logits = chunk.row(row);
    if (!rows.is_used(row)) {
      for (int index = group.item(); index < chunk.size; index += kGroupSize) logits.set(index, 0);
      return;
    }

    // Every class, as if it were no target.
    const Index first_entry = row * rows.per_row + group.item();
    const Index last_entry = (row + 1) * rows.per_row;
    float arriving = 0;
    for (Index entry = first_entry; entry < last_entry; entry += kGroupSize) {
      arriving += rows.arriving_at(entry);
    }
    Team team(group, kGroupSize, group.local());
    const math::LogitGradient gradient = rows.gradient(row, team.sum(arriving));
    Segment<DTypes>(logits, logits, chunk.size).map(group.item(), [gradient](float logit, int) {
      return gradient.at(gradient.shaping.cap(logit));
    });

    // Then the targets. Those of one class all write the same value.
    group.barrier();
    for (Index entry = first_entry; entry < last_entry; entry += kGroupSize) {
      if (!rows.lies_in(entry, chunk.first_class, chunk.size)) continue;
      logits.set(rows.targets[entry] - chunk.first_class, rows.target_gradient(row, entry));
    }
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
  with_dtypes(chunk.dtype, [&]<class DTypes>(DTypes /*which*/) {
    launch(stream, rows.rows, FoldRow<DTypes>{rows, Chunk::of(chunk, first_class)});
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
  with_dtypes(chunk.dtype, [&]<class DTypes>(DTypes /*which*/) {
    launch(stream, rows.rows, RowGradient<DTypes>{rows, Chunk::of(chunk, first_class)});
  });
}
XPUFUSE_REGISTER(log_probs_backward);

}  // namespace
}  // namespace xpufuse::gpu
