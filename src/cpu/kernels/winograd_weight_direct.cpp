// A cell is the nine taps of one channel in a vector of filters. For each patch of the images, a
// task lists each channel's nonzero values, and multiplies them by the gradient around them.
//
// The magnitudes of a cell's partial sums are a lower bound on its |products|. So a cell that is in
// doubt usually proves Winograd's result accurate early on, and is dropped.
#include "cpu/kernels/winograd_weight_direct.h"

#include <bit>

#include "cpu/parallel.h"

namespace xpufuse::cpu::XPUFUSE_ISA::winograd {
namespace {

// A bit for each of a task's channels.
using ChannelSet = std::uint32_t;
constexpr Index kChannelsPerTask = 32;
constexpr Index kMostVectorsPerTask = 256 / kLanes;

// With its margin, a patch of one vector of the gradient fits in L1.
constexpr Index kPatchPixels = 5632 / std::max<Index>(kLanes, 8);
constexpr Index kMostPatchColumns = 32;
constexpr Index kMargin = kFilterSide - 1;

// Lines are numbered through the samples, with a margin of empty ones after each sample.
struct Patch {
  Index first_line, lines, first_column, columns;

  [[nodiscard]] Index stride() const { return columns + kMargin; }
};

struct Nonzero {
  float value;
  std::int32_t offset;  // In floats, of the first gradient that it meets in the patch.
};

struct Memory {
  std::array<Vec, kPatchPixels> grads;
  std::array<std::array<Nonzero, kPatchPixels + 1>, kChannelsPerTask> nonzeros;
  // By vector of filters, and channel.
  std::array<std::array<Taps, kChannelsPerTask>, kMostVectorsPerTask> sums, missing;
};

XPUFUSE_INLINE Taps sum_products(std::span<const Nonzero> values, const float* grads,
                                 Index stride) {
  Taps sums{};
  for (const auto [value, offset] : values) {
#pragma GCC unroll 9
    for (Index tap = 0; tap < kTaps; ++tap) {
      const float* const line = grads + (kMargin - tap / kFilterSide) * stride * kLanes;
      sums[tap] += value * load(line + offset + (kMargin - tap % kFilterSide) * kLanes);
    }
  }
  return sums;
}

// Returns whether the cell's `missing` magnitudes, if it has any, have all been found.
bool add_to_cell(std::span<const Nonzero> values, const float* grads, Index stride, Taps& sums,
                 Taps* missing) {
  // Less cancels in a short run.
  const std::size_t run = missing != nullptr ? 16 : 128;
  for (std::size_t first = 0; first < values.size(); first += run) {
    const Taps part =
        sum_products(values.subspan(first, std::min(run, values.size() - first)), grads, stride);
#pragma GCC unroll 9
    for (Index tap = 0; tap < kTaps; ++tap) sums[tap] += part[tap];
    if (missing == nullptr) continue;
    Ints most{};
#pragma GCC unroll 9
    for (Index tap = 0; tap < kTaps; ++tap) {
      (*missing)[tap] -= magnitude(part[tap]);
      most = larger(most, cast_bits<Ints>((*missing)[tap]));
    }
    if (lanes_exceeding(cast_bits<Vec>(most), Vec{}) == 0) return true;
  }
  return false;
}

struct Job {
  Tensor x, grad_out, grad_weight;
  Conv2dGeometry::Pair padding;
  const Doubts* doubts;
};

class Task {
 public:
  Task(const Job& job, Index first_filter, Index filters, Index first_channel, Memory& memory)
      : job_(job),
        memory_(memory),
        first_filter_(first_filter),
        filters_(std::min(filters, job.grad_out.shape[1] - first_filter)),
        vectors_(ceil_div(filters_, kLanes)),
        first_channel_(first_channel),
        channels_(std::min(kChannelsPerTask, job.x.shape[1] - first_channel)) {}

  [[nodiscard]] bool run() {
    for (Index vector = 0; vector < vectors_; ++vector) start_cells(vector);
    const Index lines = job_.x.shape[0] * (job_.x.shape[2] + kMargin) - kMargin;
    const Index width = job_.x.shape[3];
    const Index columns = even_block(width, kMostPatchColumns, 1);
    const Index band = kPatchPixels / (columns + kMargin) - kMargin;
    for (Index line = 0; line < lines && active_channels() != 0; line += band) {
      for (Index column = 0; column < width; column += columns) {
        add_patch({line, std::min(band, lines - line), column, std::min(columns, width - column)});
      }
    }
    for (Index vector = 0; vector < vectors_; ++vector) write_cells(vector);
    return lanes_exceeding(cast_bits<Vec>(largest_), splat(std::numeric_limits<float>::max())) == 0;
  }

 private:
  [[nodiscard]] ChannelSet active_channels() const {
    ChannelSet any = 0;
    for (Index vector = 0; vector < vectors_; ++vector) any |= active_[vector];
    return any;
  }

  void start_cells(Index vector) {
    const Index filter = first_filter_ + vector * kLanes;
    const Doubts* const doubts = job_.doubts;
    ChannelSet& cells = active_[vector];
    cells = doubts != nullptr ? 0 : ~ChannelSet{0} >> (kChannelsPerTask - channels_);
    for (Index lane = 0; doubts != nullptr && lane < filters_in(vector); ++lane) {
      for (Index channel = 0; channel < channels_; channel += kLanes) {
        cells |= doubts->unproved(filter + lane, first_channel_ + channel) << channel;
      }
    }
    for (ChannelSet rest = cells; rest != 0; rest &= rest - 1) {
      const int channel = std::countr_zero(rest);
      memory_.sums[vector][channel] = {};
      if (doubts == nullptr) continue;
      memory_.missing[vector][channel].fill(
          doubts->least_products(filter, first_channel_ + channel));
    }
  }

  [[nodiscard]] Index filters_in(Index vector) const {
    return std::min(kLanes, filters_ - vector * kLanes);
  }

  void add_patch(const Patch& patch) {
    const auto counts = list_nonzeros(patch, active_channels());
    const auto* const grads = reinterpret_cast<const float*>(memory_.grads.data());
    for (Index vector = 0; vector < vectors_; ++vector) {
      if (active_[vector] != 0) copy_grads(patch, vector);
      for (ChannelSet rest = active_[vector]; rest != 0; rest &= rest - 1) {
        const int channel = std::countr_zero(rest);
        if (add_to_cell({memory_.nonzeros[channel].data(), counts[channel]}, grads, patch.stride(),
                        memory_.sums[vector][channel],
                        job_.doubts != nullptr ? &memory_.missing[vector][channel] : nullptr)) {
          active_[vector] &= ~(ChannelSet{1} << channel);
        }
      }
    }
  }

  std::array<std::size_t, kChannelsPerTask> list_nonzeros(const Patch& patch, ChannelSet wanted) {
    const auto [samples, channels, height, width, unused] = job_.x.shape;
    std::array<std::size_t, kChannelsPerTask> counts{};
    // A line at a time, in fp32: [column][channel].
    alignas(64) std::array<float, kMostPatchColumns * kChannelsPerTask> staged;
    for (Index line = 0; line < patch.lines; ++line) {
      const auto [sample, y] = std::div(patch.first_line + line, height + kMargin);
      if (y >= height) continue;
      const Index start = ((sample * height + y) * width + patch.first_column) * channels;
      const Elements pixels = Elements(job_.x) + (start + first_channel_);
      for (Index column = 0; column < patch.columns; ++column) {
        for (Index at = 0; at < channels_; at += kLanes) {
          __builtin_prefetch(pixels.address((column + width) * channels + at), 0, 2);
          store(&staged[column * kChannelsPerTask + at],
                noted(pixels.load(column * channels + at, channels_ - at)));
        }
      }
      for (ChannelSet rest = wanted; rest != 0; rest &= rest - 1) {
        const int channel = std::countr_zero(rest);
        std::size_t count = counts[channel];
        for (Index column = 0; column < patch.columns; ++column) {
          const float value = staged[column * kChannelsPerTask + channel];
          const auto offset = static_cast<std::int32_t>((line * patch.stride() + column) * kLanes);
          memory_.nonzeros[channel][count] = {value, offset};
          count += cast_bits<std::uint32_t>(value) << 1 != 0 ? 1 : 0;
        }
        counts[channel] = count;
      }
    }
    return counts;
  }

  // With zeros for what lies outside.
  void copy_grads(const Patch& patch, Index vector) {
    const auto [samples, filters, height, width, unused] = job_.grad_out.shape;
    const Elements grads = Elements(job_.grad_out) + (first_filter_ + vector * kLanes);
    const Index count = filters_in(vector);
    const Index left = patch.first_column + job_.padding[1] - kMargin;
    Vec* to = memory_.grads.data();
    Ints largest{};
    for (Index line = 0; line < patch.lines + kMargin; ++line) {
      const auto [sample, row] = std::div(patch.first_line + line, job_.x.shape[2] + kMargin);
      const Index y = row + job_.padding[0] - kMargin;
      const Index end = y >= 0 && y < height ? width : 0;
      for (Index x = left; x < left + patch.stride(); ++x, ++to) {
        const Index at = ((sample * height + y) * width + x) * filters;
        *to = x >= 0 && x < end ? grads.load(at, count) : Vec{};
        largest = larger(largest, magnitude_bits(*to));
      }
    }
    noted(cast_bits<Vec>(largest));
  }

  XPUFUSE_INLINE Vec noted(Vec values) {
    largest_ = larger(largest_, magnitude_bits(values));
    return values;
  }

  // Transposes the cells that are still active into the filters' runs of memory.
  void write_cells(Index vector) const {
    const ChannelSet cells = active_[vector];
    const bool channels_last = job_.grad_weight.is_channels_last();
    const Index channels = job_.x.shape[1];
    const Index runs = channels_last ? kTaps : 1;
    const Index length = channels_ * kTaps / runs;
    const Elements filters =
        Elements(job_.grad_weight) +
        ((first_filter_ + vector * kLanes) * kTaps * channels + first_channel_ * kTaps / runs);
    for (Index run = 0; run < runs && cells != 0; ++run) {
      for (Index at = 0; at < length; at += kLanes) {
        Square square{};
        Ints replaced{};
        for (Index i = 0; i < std::min(kLanes, length - at); ++i) {
          const Index channel = channels_last ? at + i : (at + i) / kTaps;
          if ((cells >> channel & 1) == 0) continue;
          square[i] = memory_.sums[vector][channel][channels_last ? run : (at + i) % kTaps];
          replaced |= first_lanes(i + 1) & ~first_lanes(i);
        }
        transpose(square);
        for (Index lane = 0; lane < filters_in(vector); ++lane) {
          const Elements to = filters + ((lane * kTaps + run) * channels + at);
          const Vec kept = job_.doubts != nullptr ? to.load(0, length - at) : Vec{};
          to.store(0, replaced != 0 ? square[lane] : kept, length - at);
        }
      }
    }
  }

  const Job& job_;
  Memory& memory_;
  Index first_filter_, filters_, vectors_, first_channel_, channels_;
  std::array<ChannelSet, kMostVectorsPerTask> active_{};
  Ints largest_{};  // Of all that was read.
};

}  // namespace

bool is_sparse(const Tensor& x) {
  constexpr Index kProbes = 512;
  constexpr double kMostNonzero = 0.3;
  // Vectors at the golden ratio's multiples, which fall evenly on channels and pixels.
  const Index vectors = x.numel() / kLanes;
  if (vectors == 0) return false;
  Ints nonzero{};
  for (Index probe = 0; probe < kProbes; ++probe) {
    const std::uint32_t fraction = static_cast<std::uint32_t>(probe) * 0x9E3779B9U;
    const auto vector = static_cast<Index>(fraction * 0x1p-32 * static_cast<double>(vectors));
    nonzero -= Elements(x).load(vector * kLanes) != 0;
  }
  return sum_lanes(__builtin_convertvector(nonzero, Vec)) < kMostNonzero * kProbes * kLanes;
}

bool sum_directly(const Stream& stream, const Tensor& x, const Tensor& grad_out,
                  Conv2dGeometry::Pair padding, const Doubts* doubts, const Tensor& grad_weight) {
  const Job job{x, grad_out, grad_weight, padding, doubts};
  const Index filters = grad_out.shape[1];
  const Index across = ceil_div(x.shape[1], kChannelsPerTask);
  const Index share = even_block(ceil_div(filters, ceil_div(stream.threads, across)),
                                 kMostVectorsPerTask * kLanes, kLanes);
  const Workspace<Memory> memory(stream, stream.threads);
  std::atomic<bool> finite = true;
  parallel_for(stream.threads, ceil_div(filters, share) * across, [&](Index index, int thread) {
    Task task(job, index / across * share, share, index % across * kChannelsPerTask,
              memory[thread]);
    if (finite && !task.run()) finite = false;
  });
  return finite;
}

}  // namespace xpufuse::cpu::XPUFUSE_ISA::winograd
