// One pass over tensors of one shape and layout, with values by channel and sums by channel.
//
// A Body has:
//   kInputs, inputs   the tensors that it reads; an absent one reads as zeros
//   kSums             how many sums it keeps for each channel
//   Channel, channel(sample, index)  what it holds in registers for a channel
//   step(access, offset, channels, values, sums)  the work on one vector of each input
//   finish(sample, index, sums)      with sums: a last change to those of one work-item
#pragma once

#include <algorithm>
#include <initializer_list>

#include "core/workspace.h"
#include "gpu/elements.h"
#include "gpu/strands.h"

namespace xpufuse::gpu {

// Sums over each run of positions, as [samples, runs, sums, channels].
struct RunSums {
  Strands strands;
  Workspace<float> memory;
};

template <class Body, class Access>
struct ChannelWalk {
  static constexpr int kWidth = Access::kWidth;
  static constexpr int kSums = Body::kSums;
  static constexpr int kLocalFloats = kSums * kWidth * kGroupSize;
  static constexpr int kAhead = kWidth == 1 ? 1 : kLoadsInFlight;
  using Sums = std::array<std::array<float, kSums + (kSums == 0)>, kWidth>;

  Body body;
  Access access;
  Strands strands;
  float* run_sums;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    // A summing pass goes backwards: it starts on what the kernel before it left in the cache, and
    // ends where the pass after it starts.
    const Index id = kSums > 0 ? strands.groups - 1 - group.id() : group.id();
    const Strand strand = strands.of(id, group.item());
    Sums sums{};
    if (strand.steps > 0) walk(strand, sums);
    if constexpr (kSums > 0) {
      if (run_sums == nullptr) return;
      if (strands.layout.channels_last) {
        sum_rows(group, strand, sums);
      } else {
        sum_positions(group, strand, sums);
      }
    }
  }

  XPUFUSE_DEVICE void walk(const Strand& strand, Sums& sums) const {
    const int spacing = strands.layout.channels_last ? 1 : 0;
    std::array<typename Body::Channel, kWidth> channels{};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      channels[i] = body.channel(strand.sample, strand.channel + i * spacing);
    }

    Index offset = strand.offset;
    for (int left = strand.steps; left > 0; left -= kAhead, offset += kAhead * strand.stride) {
      std::array<std::array<typename Access::Loaded, Body::kInputs>, kAhead> loaded{};
#pragma unroll
      for (int step = 0; step < kAhead; ++step) {
#pragma unroll
        for (int input = 0; input < Body::kInputs; ++input) {
          if (step < left && body.inputs[input] != nullptr) {
            loaded[step][input] = access.load(body.inputs[input], offset + step * strand.stride);
          }
        }
      }
#pragma unroll
      for (int step = 0; step < kAhead; ++step) {
        if (step >= left) break;
        std::array<typename Access::Values, Body::kInputs> values{};
#pragma unroll
        for (int input = 0; input < Body::kInputs; ++input) {
          values[input] = access.convert(loaded[step][input]);
        }
        body.step(access, offset + step * strand.stride, channels, values, sums);
      }
    }

    if constexpr (kSums > 0) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        body.finish(strand.sample, strand.channel + i * spacing, sums[i]);
      }
    }
  }

  [[nodiscard]] XPUFUSE_DEVICE float* results(const Strand& strand, int sum) const {
    const Index line = (strand.sample * strands.runs + strand.run) * kSums + sum;
    return run_sums + line * strands.layout.channels + strand.channel;
  }

  // The work-items of a column share their channels, and share out the sums to finish.
  XPUFUSE_DEVICE void sum_rows(const WorkGroup& group, const Strand& strand,
                               const Sums& sums) const {
#pragma unroll
    for (int each = 0; each < kSums * kWidth; ++each) {
      group.local()[each * kGroupSize + group.item()] = sums[each % kWidth][each / kWidth];
    }
    group.barrier();
    if (!strand.exists) return;
    for (int each = group.item() / strands.columns; each < kSums * kWidth; each += strands.rows) {
      const float* column = group.local() + each * kGroupSize + group.item() % strands.columns;
      float total = 0;
      for (int row = 0; row < strands.rows; ++row) total += column[row * strands.columns];
      results(strand, each / kWidth)[each % kWidth] = total;
    }
  }

  XPUFUSE_DEVICE void sum_positions(const WorkGroup& group, const Strand& strand,
                                    const Sums& sums) const {
#pragma unroll
    for (int sum = 0; sum < kSums; ++sum) {
      float total = 0;
#pragma unroll
      for (int i = 0; i < kWidth; ++i) total += sums[i][sum];
      total = group.sub_group_sum(total);
      if (group.lane() == 0) group.local()[group.sub_group() * kSums + sum] = total;
    }
    group.barrier();
    const int sum = group.item() % Strands::kPlanarItems;
    if (!strand.exists || sum >= kSums) return;
    float total = 0;
    for (int each = 0; each < Strands::kPlanarItems / group.lanes(); ++each) {
      total += group.local()[(group.sub_group() + each) * kSums + sum];
    }
    *results(strand, sum) = total;
  }
};

// `outputs` are the tensors that the body writes.
template <class Body>
RunSums walk_channels(const Stream& stream, const ChannelLayout& layout, const Body& body,
                      std::initializer_list<void*> outputs, bool keep_sums = Body::kSums > 0) {
  const auto aligned = [&](const void* data) { return is_vector_aligned(data, layout.dtype); };
  const bool vectors =
      (layout.channels_last ? layout.channels : layout.positions) % kVectorWidth == 0 &&
      std::all_of(body.inputs.begin(), body.inputs.end(), aligned) &&
      std::all_of(outputs.begin(), outputs.end(), aligned);

  // Short strands balance the load. Long ones leave fewer sums to add up afterwards.
  RunSums result{{layout, vectors ? kVectorWidth : 1, resident_groups(stream), keep_sums ? 32 : 16},
                 {}};
  const Strands& strands = result.strands;
  if (keep_sums) {
    result.memory = {stream, layout.samples * strands.runs * Body::kSums * layout.channels};
  }
  with_access(layout.dtype, vectors, [&]<class Access>(Access access) {
    launch(stream, strands.groups,
           ChannelWalk<Body, Access>{body, access, strands, result.memory.data()});
  });
  return result;
}

}  // namespace xpufuse::gpu
