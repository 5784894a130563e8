#include "cpu/loss/log_probs.h"

#include <algorithm>
#include <cstring>

#include "common/shapes.h"
#include "cpu/device/backend.h"
#include "cpu/device/parallel.h"
#include "cpu/loss/cross_entropy_row.h"

namespace xpufuse::cpu::XPUFUSE_ISA {
namespace {

// Short enough for L1, and for sums in fp32.
constexpr Index kBlock = 1024;

void fold_block(const math::LogitShaping shaping, const Elements logits, Index first_class,
                Index size, math::LogitSummary& summary) {
  // Cap the logits, and find the largest. A NaN is passed over here, but the sums keep it.
  std::array<Vec, kBlock / kLanes> capped;
  const Index vectors = ceil_div(size, kLanes);
  const Vec lowest = splat(-math::kInfinity);
  Vec most = lowest;
  Vec total{};
  for (Index vector = 0; vector < vectors; ++vector) {
    const Index left = size - vector * kLanes;
    logits.prefetch_beyond(vector * kLanes);
    const Vec values = shaping.cap(logits.load(vector * kLanes, left));
    capped[vector] = left < kLanes ? keep_first(left, values, lowest) : values;
    total += left < kLanes ? keep_first(left, values) : values;
    most = math::larger(most, capped[vector]);
  }
  summary.total += sum_lanes(total);

  // A new top leaves the block.
  const float largest = max_lanes(most);
  for (Index at = 0; at < size && largest > summary.largest; ++at) {
    Vec& values = capped[at / kLanes];
    if (values[at % kLanes] != largest) continue;
    summary.yield_to(largest, static_cast<float>(first_class + at), shaping);
    values[at % kLanes] = -math::kInfinity;
  }

  const float base = summary.base();
  math::GapSums<Vec> sums;
  for (Index vector = 0; vector < vectors; ++vector) sums.add(shaping.gap(capped[vector], base));
  summary.add({sum_lanes(sums.mass), sum_lanes(sums.weighted), sum_lanes(sums.squares)});
}

}  // namespace

std::vector<Index> used_rows(std::string_view operator_name, const Distributions& distributions) {
  const Labels labels{distributions.targets, distributions.ignore_index};
  std::vector<Index> rows = labelled_rows(operator_name, labels, distributions.classes);
  for (Index& entry : rows) entry /= distributions.target_logits.shape[1];
  rows.erase(std::ranges::unique(rows).begin(), rows.end());
  return rows;
}

void ChunkRow::fold(const TargetRows& rows) const {
  math::LogitSummary summary = first_class == 0 ? math::LogitSummary{} : rows.summaries[row];
  for (Index at = 0; at < size; at += kBlock) {
    fold_block(rows.shaping, logits + at, first_class + at, std::min(kBlock, size - at), summary);
  }
  rows.summaries[row] = summary;
  for (Index entry = row * rows.per_row; entry < (row + 1) * rows.per_row; ++entry) {
    if (!rows.lies_in(entry, first_class, size)) continue;
    rows.target_logits[entry] = logits.load(rows.targets[entry] - first_class, 1)[0];
  }
}

void ChunkRow::turn_into_gradient(const TargetRows& rows) const {
  const Index first_entry = row * rows.per_row;
  const Index last_entry = first_entry + rows.per_row;
  double arriving = 0;
  for (Index entry = first_entry; entry < last_entry; ++entry) arriving += rows.arriving_at(entry);

  const math::LogitGradient gradient = rows.gradient(row, static_cast<float>(arriving));
  const Elements values = logits;
  for (Index at = 0, left = size; left > 0; at += kLanes, left -= kLanes) {
    values.prefetch_beyond(at);
    values.store(at, gradient.at(values.load(at, left)), left);
  }
  for (Index entry = first_entry; entry < last_entry; ++entry) {
    if (!rows.lies_in(entry, first_class, size)) continue;
    values.set(rows.targets[entry] - first_class, rows.target_gradient(row, entry));
  }
}

namespace {

template <class Work>
void for_each_row(const Stream& stream, const Tensor& chunk, Index first_class, const Work& work) {
  const Index size = chunk.shape[1];
  parallel_ranges(stream.threads, chunk.shape[0], loss_rows_at_once(size),
                  [&](Index row, Index last, int) {
                    for (; row < last; ++row) {
                      work(ChunkRow{row, Elements(chunk.data, chunk.dtype) + row * chunk.strides[0],
                                    first_class, size});
                    }
                  });
}

// PyTorch's expression has some thirty steps, so that no problem is too small.
Plan plan_log_probs(const Stream& /*stream*/, DType /*dtype*/, Index /*rows*/, Index /*classes*/) {
  return {"fused", nullptr};
}
XPUFUSE_REGISTER(plan_log_probs);

void fold_logits(const Stream& stream, const Distributions& distributions, const Tensor& chunk,
                 Index first_class) {
  if (first_class == 0) used_rows("fold_logits", distributions);
  const auto rows = TargetRows::of(distributions);
  for_each_row(stream, chunk, first_class, [&](const ChunkRow& its) {
    if (rows.is_used(its.row)) its.fold(rows);
  });
}
XPUFUSE_REGISTER(fold_logits);

void finish_log_probs(const Stream& /*stream*/, const Distributions& distributions,
                      const LogProbs& out) {
  const auto rows = TargetRows::of(distributions);
  const auto writer = LogProbsWriter::of(out);
  for (Index row = 0; row < rows.rows; ++row) rows.finish(row, writer);
}
XPUFUSE_REGISTER(finish_log_probs);

void log_probs_backward(const Stream& stream, const Distributions& distributions,
                        const LogProbsGrads& arriving, const Tensor& chunk, Index first_class) {
  const auto rows = TargetRows::of(distributions, arriving);
  for_each_row(stream, chunk, first_class, [&](const ChunkRow& its) {
    if (rows.is_used(its.row)) {
      its.turn_into_gradient(rows);
    } else {
      std::memset(its.logits.address(0), 0, its.size * size_of(chunk.dtype));
    }
  });
}
XPUFUSE_REGISTER(log_probs_backward);

}  // namespace
}  // namespace xpufuse::cpu::XPUFUSE_ISA
