// What the tiles say about the errors and the products of Winograd's weight gradient.
#pragma once

#include <span>
#include <vector>

#include "core/workspace.h"
#include "cpu/kernels/winograd_error.h"
#include "cpu/kernels/winograd_tiles.h"

namespace xpufuse::cpu::XPUFUSE_ISA::winograd {

// Of one channel's tiles.
struct ChannelPeaks {
  PeakSums sums;
  bool has_fraction = false;
};

// Adds a spectrum's first `tiles` rows to the peaks of its channels.
void add_peaks(const Spectrum& spectrum, Index tiles, ChannelPeaks* to);

// Of one share of the tiles.
struct Bounds {
  std::vector<ChannelPeaks> grads, inputs;
  Workspace<float> floors;  // [filter][channel]

  Bounds(const Stream& stream, Index filters, Index channels)
      : grads(filters), inputs(channels), floors(stream, filters * channels) {}
};

// Of all the shares together.
class Doubts {
 public:
  explicit Doubts(std::span<const Bounds> shares);

  // As with huge or non-finite values, or whole numbers, whose sums must be exact.
  [[nodiscard]] bool covers_everything() const;

  // A bit for each of a vector's channels in which the floors do not prove the filter accurate.
  [[nodiscard]] unsigned unproved(Index filter, Index channel) const;

  // For a vector of filters in one channel: the sum of |products| that would.
  [[nodiscard]] Vec least_products(Index filter, Index channel) const {
    return load(&grads_.scales[filter]) * (inputs_.scales[channel] / kMostOverProducts);
  }

 private:
  struct Operand {
    std::vector<float> scales;  // Padded with zeros to whole vectors.
    bool has_whole_channel = false;
    bool is_usable = true;

    Operand(std::span<const Bounds> shares, std::vector<ChannelPeaks> Bounds::* peaks);
  };

  std::span<const Bounds> shares_;
  Operand grads_, inputs_;
};

}  // namespace xpufuse::cpu::XPUFUSE_ISA::winograd
