#include "common/norm.h"
#include "cpu/device/backend.h"
#include "cpu/norm/group_norm.h"
#include "math/activations.h"

namespace xpufuse::cpu::XPUFUSE_ISA {
namespace {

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

void norm_backward(const Stream& stream, const Norm& norm, const Tensor& grad_out,
                   const NormGrads& grads, const Tensor& second_grad_out) {
  const Tensor& grad_x = grads.x;
  const Groups groups(stream, norm);
  const Normalizer normalizer(stream, groups, norm.affine);
  const auto deviation_at =
      [x = Elements(norm.x), centre = normalizer.centre.data()](auto at)
          XPUFUSE_INLINE_LAMBDA { return at.load(x) - at.by_sample_channel(centre); };
  const Elements out(norm.activation == Activation::none ? norm.skip : Tensor{});
  const auto grad_z_at = [out, first = Elements(grad_out), second = Elements(second_grad_out),
                          map = normalizer.map(norm.skip), activation = norm.activation](
                             auto at, Vec deviation) XPUFUSE_INLINE_LAMBDA {
    const Vec grad = second ? at.load(first) + at.load(second) : at.load(first);
    if (out) return math::Relu::backward(at.load(out), grad);
    return math::Activations::backward(activation, map(at, deviation), grad);
  };

  // grad_z is a skip's gradient. An fp32 grad_x can also hold it between the passes, which spares
  // the second its exponentials; ReLU is cheaper than the writing.
  const bool costly =
      norm.activation != Activation::none && norm.activation != activation_named("relu");
  const Elements kept(grads.skip || !costly || grad_x.dtype != DType::float32 ? grads.skip
                                                                              : grad_x);
  const ChannelLoop<2> reduction(stream, groups.layout, [=](auto at) XPUFUSE_INLINE_LAMBDA {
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
      grad_offset[entry] = reduction.sum(0, sample, channel);
      grad_weight[entry] =
          (reduction.sum(1, sample, channel) - stats.remainder * grad_offset[entry]) * stats.rstd;
      plain += groups.weight[channel] * grad_offset[entry];
      weighted += groups.weight[channel] * grad_weight[entry];
      if (grads.affine.shift) Elements(grads.affine.shift).set(entry, grad_offset[entry]);
    });
    const double slope = -weighted / groups.elements * stats.rstd * stats.rstd;
    const double constant = -plain / groups.elements * stats.rstd - slope * stats.remainder;
    groups.fill(group, slopes.data(), slope);
    groups.fill(group, constants.data(), constant);
  }
  store_sums_over_samples(groups, grad_weight.data(), grads.affine.weight);
  store_sums_over_samples(groups, grad_offset.data(), grads.affine.bias);

  if (!grad_x) return;
  for_each_vector(
      stream, groups.layout,
      [=, scale = normalizer.scale.data(), slope = slopes.data(), constant = constants.data(),
       measures = norm.measures, grad_x = Elements(grad_x)](auto at) XPUFUSE_INLINE_LAMBDA {
        const Vec deviation = deviation_at(at);
        const Vec grad_z = kept ? at.load(kept) : grad_z_at(at, deviation);
        const Vec through_stats =
            deviation * at.by_sample_channel(slope) + at.by_sample_channel(constant);
        at.store(grad_x, grad_z * at.by_sample_channel(scale) + (measures ? through_stats : Vec{}));
      });
}
XPUFUSE_REGISTER(norm_backward);

}  // namespace
}  // namespace xpufuse::cpu::XPUFUSE_ISA
