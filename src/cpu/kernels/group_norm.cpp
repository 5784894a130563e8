// Each direction is one pass that sums by channel, a little arithmetic per group in double, and one
// pass that applies the result.
#include <cmath>

#include "cpu/kernels/channel_walk.h"
#include "cpu/kernels/operators.h"
#include "math/activations.h"

namespace xpufuse::cpu::XPUFUSE_ISA {
namespace {

struct GroupStats {
  float centre;     // The mean, rounded.
  float remainder;  // What the rounding lost.
  float rstd;
};
static_assert(sizeof(GroupStats) == kGroupNormStats * sizeof(float));

// The problem's sizes, and its parameters as fp32.
struct Groups {
  ChannelLayout layout;
  Index count;     // Over all samples.
  Index channels;  // In each.
  double elements;
  GroupStats* stats;
  Workspace<float> weight;

  Groups(const Stream& stream, const GroupNorm& norm)
      : layout(ChannelLayout::of(norm.x)),
        count(layout.samples * norm.stats.shape[1]),
        channels(layout.channels / norm.stats.shape[1]),
        elements(static_cast<double>(std::max<Index>(1, channels * layout.positions))),
        stats(static_cast<GroupStats*>(norm.stats.data)),
        weight(as_floats(stream, norm.affine.weight, layout.channels, 1)) {}

  [[nodiscard]] Index entries() const { return layout.samples * layout.channels; }

  // Calls visit(sample, channel, entry) for each channel of a group; entry indexes [N, C].
  template <class Visit>
  void for_each_channel(Index group, const Visit& visit) const {
    if (channels == 0) return;
    const Index sample = group * channels / layout.channels;
    for (Index entry = group * channels; entry < (group + 1) * channels; ++entry) {
      visit(sample, entry - sample * layout.channels, entry);
    }
  }

  static Workspace<float> as_floats(const Stream& stream, const Tensor& tensor, Index count,
                                    float if_absent) {
    auto table = make_table(stream, count);
    for (Index i = 0; i < count; i += kLanes) {
      store(&table[i], tensor ? Elements(tensor).load(i, count - i) : splat(if_absent));
    }
    return table;
  }
};

// Before the activation, z = (x - centre) · scale + offset, with each by sample and channel.
struct Normalizer {
  Workspace<float> centre, scale, offset;

  Normalizer(const Stream& stream, const Groups& groups, const GroupNormAffine& affine)
      : centre(make_table(stream, groups.entries())),
        scale(make_table(stream, groups.entries())),
        offset(Groups::as_floats(stream, affine.shift, groups.entries(), 0)) {
    const auto bias = Groups::as_floats(stream, affine.bias, groups.layout.channels, 0);
    for (Index group = 0; group < groups.count; ++group) {
      const GroupStats stats = groups.stats[group];
      groups.for_each_channel(group, [&](Index /*sample*/, Index channel, Index entry) {
        centre[entry] = stats.centre;
        scale[entry] = stats.rstd * groups.weight[channel];
        offset[entry] += bias[channel] - stats.remainder * scale[entry];
      });
    }
  }
};

// Sums about each group's present centre. Returns false if, for some group, the centre was so far
// from the mean that the variance lost digits; that group's centre has then moved to the mean.
bool measure(const Stream& stream, const Groups& groups, Elements x, float eps) {
  const auto centres = make_table(stream, groups.entries());
  for (Index group = 0; group < groups.count; ++group) {
    std::fill_n(&centres[group * groups.channels], groups.channels, groups.stats[group].centre);
  }
  const ChannelWalk<2> walk(stream, groups.layout,
                            [x, centre = centres.data()](auto at) XPUFUSE_INLINE_LAMBDA {
                              const Vec deviation = at.load(x) - at.by_sample_channel(centre);
                              return std::array{deviation, deviation * deviation};
                            });

  bool settled = true;
  for (Index group = 0; group < groups.count; ++group) {
    double sum = 0;
    double squares = 0;
    groups.for_each_channel(group, [&](Index sample, Index channel, Index /*entry*/) {
      sum += walk.sum(0, sample, channel);
      squares += walk.sum(1, sample, channel);
    });
    const double distance = sum / groups.elements;
    const double variance = std::max(squares / groups.elements - distance * distance, 0.0);
    GroupStats& stats = groups.stats[group];
    const double mean = stats.centre + distance;
    if (distance * distance > variance || std::isinf(variance)) {
      stats.centre = static_cast<float>(mean);
      settled = false;
    }
    stats.remainder = static_cast<float>(mean - stats.centre);
    stats.rstd = static_cast<float>(1 / std::sqrt(variance + eps));
  }
  return settled;
}

void store_sums_over_samples(const Groups& groups, const double* by_entry, const Tensor& out) {
  if (!out) return;
  const Index channels = groups.layout.channels;
  for (Index channel = 0; channel < channels; ++channel) {
    double total = 0;
    for (Index entry = channel; entry < groups.entries(); entry += channels)
      total += by_entry[entry];
    Elements(out).set(channel, total);
  }
}

}  // namespace

void Operators::group_norm_forward(const Stream& stream, const GroupNorm& norm, float eps,
                                   const Tensor& residual, const Tensor& out) {
  const Groups groups(stream, norm);
  const Elements x(norm.x);

  // Most data is centred well enough on zero for one pass.
  std::fill_n(groups.stats, groups.count, GroupStats{});
  if (!measure(stream, groups, x, eps)) measure(stream, groups, x, eps);
  for (GroupStats& stats : std::span(groups.stats, groups.count)) {
    const double mean = double{stats.centre} + stats.remainder;
    stats.centre = static_cast<float>(mean);
    stats.remainder = static_cast<float>(mean - stats.centre);
  }

  const Normalizer normalizer(stream, groups, norm.affine);
  for_each_vector(
      stream, groups.layout,
      [x, centre = normalizer.centre.data(), scale = normalizer.scale.data(),
       offset = normalizer.offset.data(), activation = norm.activation,
       residual = Elements(residual), out = Elements(out)](auto at) XPUFUSE_INLINE_LAMBDA {
        const Vec deviation = at.load(x) - at.by_sample_channel(centre);
        const Vec z = deviation * at.by_sample_channel(scale) + at.by_sample_channel(offset);
        const Vec value = math::Activations::value(activation, z);
        at.store(out, residual ? value + at.load(residual) : value);
      });
}

void Operators::group_norm_backward(const Stream& stream, const GroupNorm& norm,
                                    const Tensor& grad_out, const Tensor& grad_x,
                                    const GroupNormAffine& grad_affine) {
  const Groups groups(stream, norm);
  const Normalizer normalizer(stream, groups, norm.affine);
  const auto deviation_at =
      [x = Elements(norm.x), centre = normalizer.centre.data()](auto at)
          XPUFUSE_INLINE_LAMBDA { return at.load(x) - at.by_sample_channel(centre); };
  const auto grad_z_at = [grad_out = Elements(grad_out), scale = normalizer.scale.data(),
                          offset = normalizer.offset.data(), activation = norm.activation](
                             auto at, Vec deviation) XPUFUSE_INLINE_LAMBDA {
    const Vec z = deviation * at.by_sample_channel(scale) + at.by_sample_channel(offset);
    return math::Activations::backward(activation, z, at.load(grad_out));
  };

  // An fp32 grad_x can hold grad_z between the passes, which spares the second its exponentials.
  const bool keep = grad_x.dtype == DType::float32 && norm.activation != Activation::none;
  const Elements kept = keep ? Elements(grad_x) : Elements();
  const ChannelWalk<2> walk(stream, groups.layout, [=](auto at) XPUFUSE_INLINE_LAMBDA {
    const Vec deviation = deviation_at(at);
    const Vec grad_z = grad_z_at(at, deviation);
    if (kept) at.store(kept, grad_z);
    return std::array{grad_z, grad_z * deviation};
  });

  // grad_x = grad_z · scale + deviation · slope + constant.
  const auto slopes = make_table(stream, groups.entries());
  const auto constants = make_table(stream, groups.entries());
  const Workspace<double> grad_offset(stream, groups.entries());
  const Workspace<double> grad_weight(stream, groups.entries());
  for (Index group = 0; group < groups.count; ++group) {
    const GroupStats stats = groups.stats[group];
    double plain = 0;
    double weighted = 0;
    groups.for_each_channel(group, [&](Index sample, Index channel, Index entry) {
      grad_offset[entry] = walk.sum(0, sample, channel);
      grad_weight[entry] =
          (walk.sum(1, sample, channel) - stats.remainder * grad_offset[entry]) * stats.rstd;
      plain += groups.weight[channel] * grad_offset[entry];
      weighted += groups.weight[channel] * grad_weight[entry];
      if (grad_affine.shift) Elements(grad_affine.shift).set(entry, grad_offset[entry]);
    });
    const double slope = -weighted / groups.elements * stats.rstd * stats.rstd;
    const double constant = -plain / groups.elements * stats.rstd - slope * stats.remainder;
    std::fill_n(&slopes[group * groups.channels], groups.channels, static_cast<float>(slope));
    std::fill_n(&constants[group * groups.channels], groups.channels, static_cast<float>(constant));
  }
  store_sums_over_samples(groups, grad_weight.data(), grad_affine.weight);
  store_sums_over_samples(groups, grad_offset.data(), grad_affine.bias);

  if (!grad_x) return;
  for_each_vector(
      stream, groups.layout,
      [=, scale = normalizer.scale.data(), slope = slopes.data(), constant = constants.data(),
       grad_x = Elements(grad_x)](auto at) XPUFUSE_INLINE_LAMBDA {
        const Vec deviation = deviation_at(at);
        const Vec grad_z = kept ? at.load(kept) : grad_z_at(at, deviation);
        at.store(grad_x,
                 grad_z * at.by_sample_channel(scale) +
                     (deviation * at.by_sample_channel(slope) + at.by_sample_channel(constant)));
      });
}

}  // namespace xpufuse::cpu::XPUFUSE_ISA
