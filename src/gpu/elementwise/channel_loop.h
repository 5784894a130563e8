// One pass over tensors of one shape and layout, with values by channel and sums by channel.
//
// A Body has:
//   kInputs, inputs   the tensors that it reads; an absent one reads as zeros
//   kSums             how many sums it keeps for each channel
//   activation        if it has one
//   Channel, channel(sample, index)  what it holds in registers for a channel
//   step<Access, Activate>(offset, channels, values, sums)  the work on one vector of each input
//   finish(sample, index, sums)      with sums: a last change to those of one run
#pragma once

#include <algorithm>
#include <initializer_list>

#include "common/workspace.h"
#include "gpu/elements.h"
#include "gpu/elementwise/channel_partition.h"
#include "math/activations.h"

namespace xpufuse::gpu {

// Sums over each run of positions, as [samples, runs, sums, channels].
struct RunSums {
  ChannelPartition partition;
  Workspace<float> memory;
};

template <class Body, class Access>
struct ChannelLoop {
  static constexpr int kWidth = Access::kWidth;
  static constexpr int kSums = Body::kSums;
  static constexpr int kLocalFloats = kSums * kWidth * kGroupSize;
  using Totals = std::array<float, kSums == 0 ? 1 : kSums>;
  static constexpr bool kAhead = kLoadsInFlight > 1;
  // The more inputs, the fewer loads of each fit the registers.
  static constexpr int kLoads = kAhead ? std::max(Access::kLoads * 2 / Body::kInputs, 1) : 1;
  using Sums = std::array<Totals, kWidth>;
  using Channels = std::array<typename Body::Channel, kWidth>;
  using Batch = std::array<std::array<typename Access::Loaded, Body::kInputs>, kLoads>;

  Body body;
  ChannelPartition partition;
  float* run_sums;

  XPUFUSE_DEVICE void operator()(const WorkGroup& group) const {
    // A summing pass goes backwards: it starts on what the kernel before it left in the cache, and
    // ends where the pass after it starts.
    const Index id = kSums > 0 ? partition.groups - 1 - group.id() : group.id();
    ItemSlice slice = partition.of(id, group.item());
    if (kSums > 0 && partition.interleaved) slice.reverse();
    Sums sums{};
    if (slice.steps > 0) run_slice(slice, sums);
    if constexpr (kSums > 0) {
      if (run_sums == nullptr) return;
      if (partition.layout.channels_last) {
        sum_rows(group, slice, sums);
      } else {
        sum_positions(group, slice, sums);
      }
    }
  }

  [[nodiscard]] XPUFUSE_DEVICE Batch fetch(Index offset, Index stride, int steps) const {
    Batch batch{};
#pragma unroll
    for (int input = 0; input < Body::kInputs; ++input) {
      if (body.inputs[input].data == nullptr) continue;
#pragma unroll
      for (int step = 0; step < kLoads; ++step) {
        if (step < steps) {
          batch[step][input] = Access::load(body.inputs[input], offset + step * stride);
        }
      }
    }
    return batch;
  }

  // Where there are registers for it, the next batch loads while this one is worked on.
  template <class Activate>
  XPUFUSE_DEVICE void take_steps(const ItemSlice& slice, Batch next, const Channels& channels,
                                 Sums& sums) const {
    Index offset = slice.offset;
    for (int left = slice.steps; left > 0; left -= kLoads, offset += kLoads * slice.stride) {
      const Batch batch = kAhead ? next : fetch(offset, slice.stride, 1);
      if (kAhead) next = fetch(offset + kLoads * slice.stride, slice.stride, left - kLoads);
#pragma unroll
      for (int step = 0; step < kLoads; ++step) {
        if (step >= left) break;
        std::array<typename Access::Values, Body::kInputs> values{};
#pragma unroll
        for (int input = 0; input < Body::kInputs; ++input) {
          values[input] = Access::convert(body.inputs[input], batch[step][input]);
        }
        body.template step<Access, Activate>(offset + step * slice.stride, channels, values, sums);
      }
    }
  }

  XPUFUSE_DEVICE void run_slice(const ItemSlice& slice, Sums& sums) const {
    const Batch first = fetch(slice.offset, slice.stride, kAhead ? slice.steps : 0);
    const Index spacing = partition.layout.channels_last ? 1 : 0;
    Channels channels{};
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      channels[i] = body.channel(slice.sample, slice.channel + i * spacing);
    }

    if constexpr (requires { body.activation; }) {
      math::Activations::visit(body.activation, [&]<class Activate>(Activate /*which*/) {
        this->template take_steps<Activate>(slice, first, channels, sums);
      });
    } else {
      take_steps<math::Identity>(slice, first, channels, sums);
    }
  }

  // Finishing earlier would keep what it reads in registers throughout the loop.
  XPUFUSE_DEVICE void finish(const ItemSlice& slice, Index channel, Totals& totals) const {
    body.finish(slice.sample, channel, totals);
    const Index line = (slice.sample * partition.runs + slice.run) * kSums;
#pragma unroll
    for (int sum = 0; sum < kSums; ++sum) {
      run_sums[(line + sum) * partition.layout.channels + channel] = totals[sum];
    }
  }

  // The work-items of a column share their channels, and share out the sums to finish.
  XPUFUSE_DEVICE void sum_rows(const WorkGroup& group, const ItemSlice& slice,
                               const Sums& sums) const {
#pragma unroll
    for (int each = 0; each < kSums * kWidth; ++each) {
      group.local()[each * kGroupSize + group.item()] = sums[each % kWidth][each / kWidth];
    }
    group.barrier();
    static_assert(kGroupSize / ChannelPartition::kMostColumns >= kWidth, "a row for each channel");
    const int i = group.item() / partition.columns;
    if (!slice.exists || i >= kWidth) return;
    const float* column = &group.local()[i * kGroupSize + group.item() % partition.columns];
    Totals totals{};
    for (int row = 0; row < partition.rows; ++row) {
#pragma unroll
      for (int sum = 0; sum < kSums; ++sum) {
        totals[sum] += column[sum * kWidth * kGroupSize + row * partition.columns];
      }
    }
    finish(slice, slice.channel + i, totals);
  }

  XPUFUSE_DEVICE void sum_positions(const WorkGroup& group, const ItemSlice& slice,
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
    if (!slice.exists || group.item() % ChannelPartition::kPlanarItems != 0) return;
    Totals totals{};
    for (int each = 0; each < ChannelPartition::kPlanarItems / group.lanes(); ++each) {
#pragma unroll
      for (int sum = 0; sum < kSums; ++sum) {
        totals[sum] += group.local()[(group.sub_group() + each) * kSums + sum];
      }
    }
    finish(slice, slice.channel, totals);
  }
};

// `outputs` are the tensors that the body writes.
template <class Body>
RunSums loop_over_channels(const Stream& stream, const ChannelLayout& layout, const Body& body,
                           std::initializer_list<Elements> outputs,
                           bool keep_sums = Body::kSums > 0) {
  const auto every_tensor = [&](const auto& holds) {
    const auto passes = [&](Elements each) { return each.data == nullptr || holds(each); };
    return std::ranges::all_of(body.inputs, passes) && std::ranges::all_of(outputs, passes);
  };
  const bool vectors =
      (layout.channels_last ? layout.channels : layout.positions) % kVectorWidth == 0 &&
      every_tensor([](Elements each) { return each.is_vector_aligned(); });
  const bool one_dtype = every_tensor([&](Elements each) { return each.dtype == layout.dtype; });

  constexpr bool kCostly = sizeof(typename Body::Channel) > sizeof(float) || Body::kSums > 1;
  RunSums result{{layout, vectors ? kVectorWidth : 1, resident_groups(stream), kCostly}, {}};
  const ChannelPartition& partition = result.partition;
  if (keep_sums) {
    result.memory = {stream, layout.samples * partition.runs * Body::kSums * layout.channels};
  }
  const auto run = [&]<class Access>(Access /*which*/) {
    launch(stream, partition.groups,
           ChannelLoop<Body, Access>{body, partition, result.memory.data()});
  };
  if (!vectors) {
    run(ScalarAccess{});
  } else if (one_dtype && layout.dtype == DType::bfloat16) {
    run(VectorAccess<OnlyDType<DType::bfloat16>>{});
  } else if (one_dtype && layout.dtype == DType::float16) {
    run(VectorAccess<OnlyDType<DType::float16>>{});
  } else {
    run(VectorAccess<AnyDType>{});
  }
  return result;
}

}  // namespace xpufuse::gpu
