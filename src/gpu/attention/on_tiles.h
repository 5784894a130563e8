// Attention on the matrix tiles, for the problems of which takes_tiles() is true.
#pragma once

#include "xpufuse/attention.h"

namespace xpufuse {

void attention_forward_on_tiles(const Stream& stream, const Attention& attention, const Tensor& out,
                                const Tensor& stats);

void attention_backward_on_tiles(const Stream& stream, const Attention& attention,
                                 const Tensor& out, const Tensor& stats, const Tensor& grad_out,
                                 const AttentionGrads& grads);

}  // namespace xpufuse
