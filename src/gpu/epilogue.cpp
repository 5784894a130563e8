#include "gpu/activate.h"
#include "gpu/channel_walk.h"
#include "gpu/column_sums.h"
#include "gpu/operators.h"

namespace xpufuse::gpu {
namespace {

struct EpilogueForward {
  static constexpr int kInputs = 2;  // z, residual
  static constexpr int kSums = 0;
  using Channel = float;
  std::array<void*, kInputs> inputs;
  Elements bias;
  Activation activation;
  void* pre_activation;
  void* out;

  [[nodiscard]] XPUFUSE_DEVICE Channel channel(Index /*sample*/, Index index) const {
    return bias.get_or(index, 0);
  }

  template <class Access, class Channels, class Inputs, class Sums>
  XPUFUSE_DEVICE void step(const Access& access, Index offset, const Channels& biases,
                           Inputs& values, Sums& /*sums*/) const {
    auto& [z, residual] = values;
#pragma unroll
    for (int i = 0; i < Access::kWidth; ++i) z[i] += biases[i];
    if (pre_activation != nullptr) access.store(pre_activation, offset, z);
    activate(activation, z);
#pragma unroll
    for (int i = 0; i < Access::kWidth; ++i) z[i] += residual[i];
    access.store(out, offset, z);
  }
};

struct EpilogueBackward {
  static constexpr int kInputs = 2;  // grad_out, pre_activation
  static constexpr int kSums = 1;
  struct Channel {};
  std::array<void*, kInputs> inputs;
  Activation activation;
  void* grad_z;

  [[nodiscard]] static XPUFUSE_DEVICE Channel channel(Index /*sample*/, Index /*index*/) {
    return {};
  }

  template <class Access, class Channels, class Inputs, class Sums>
  XPUFUSE_DEVICE void step(const Access& access, Index offset, const Channels& /*channels*/,
                           Inputs& values, Sums& sums) const {
    auto& [grad, pre_activation] = values;
    activate_backward(activation, pre_activation, grad);
    if (grad_z != nullptr) access.store(grad_z, offset, grad);
#pragma unroll
    for (int i = 0; i < Access::kWidth; ++i) sums[i][0] += grad[i];
  }

  static XPUFUSE_DEVICE void finish(Index /*sample*/, Index /*index*/,
                                    std::array<float, kSums>& /*sums*/) {}
};

}  // namespace

void Operators::epilogue_forward(const Stream& stream, const Tensor& z, const Epilogue& epilogue,
                                 const Tensor& out) {
  const EpilogueForward body{{z.data, epilogue.residual.data},
                             Elements::of(epilogue.bias),
                             epilogue.activation,
                             epilogue.pre_activation.data,
                             out.data};
  walk_channels(stream, ChannelLayout::of(z).samples_merged(), body,
                {body.pre_activation, body.out});
}

void Operators::epilogue_backward(const Stream& stream, const EpilogueGrad& grad,
                                  const Tensor& grad_z) {
  const auto layout = ChannelLayout::of(grad.grad_out).samples_merged();
  void* pre_activation = grad.activation == Activation::none ? nullptr : grad.pre_activation.data;
  const EpilogueBackward body{{grad.grad_out.data, pre_activation}, grad.activation, grad_z.data};
  const RunSums sums = walk_channels(stream, layout, body, {grad_z.data}, bool(grad.grad_bias));
  sum_columns(stream, layout.channels,
              {ColumnSum{sums.memory.data(), 1, layout.samples * sums.strands.runs, layout.channels,
                         Elements::of(grad.grad_bias)}});
}

}  // namespace xpufuse::gpu
