"""Adds a change to a quantized weight, which keeps its format.

The old values lie exactly on their levels. So rounding to nearest would take away any change of
under half a step, as a fine-tuning's mostly is. Here each value goes to one of the two levels
around it at random, with the odds that make it right on average. A scale grows only if its group's
values no longer fit.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.llm.quantizers import SMALLEST_SCALE, check_finite
from xpufuse.llm.weights import QuantizedWeight
from xpufuse.ops.quantized.matrix import BITS, NF4_LEVELS

# Of a step. A value that is this near to a level is on it, but for fp32's rounding.
_SLACK = 2.0**-14


def requantize(weight: QuantizedWeight, change: Tensor) -> QuantizedWeight:
    """The same arguments give the same result, and PyTorch's own generators are left alone."""
    values = weight.dequantize(torch.float32) + change
    check_finite(values, values)
    values = (values.t() if weight.transposed else values).contiguous()
    generator = torch.Generator(values.device).manual_seed(abs(weight.checksum()))
    dither = torch.empty_like(values).uniform_(_SLACK, 1 - _SLACK, generator=generator)
    result = (_to_nf4 if weight.kind == "nf4" else _to_integers)(weight, values, dither)
    return result.changed(Tensor.detach, weight.dtype, weight.transposed)


def _to_nf4(weight: QuantizedWeight, values: Tensor, dither: Tensor) -> QuantizedWeight:
    size, old = weight.group_size, weight.nf4()[1]
    blocks = F.pad(values.flatten(), (0, -values.numel() % size)).view(-1, size)
    absmax = torch.maximum(old.float().abs(), blocks.abs().amax(1)).to(old.dtype)
    check_finite(absmax, values)
    units = absmax.float().clamp(min=torch.finfo(torch.float32).tiny)
    scaled = (blocks / units[:, None]).flatten()[: values.numel()].view_as(values)
    levels = values.new_tensor(NF4_LEVELS)
    below = torch.bucketize(scaled, levels[1:-1], out_int32=True)
    goes_up = (scaled - levels[below]) / levels.diff()[below] > dither
    return QuantizedWeight.from_nf4(below + goes_up, absmax, group_size=size)


def _to_integers(weight: QuantizedWeight, values: Tensor, dither: Tensor) -> QuantizedWeight:
    _, old, zeros, g_idx = weight.integers()
    bits, groups, zeros = BITS[weight.kind], g_idx.long().expand_as(values), zeros.float()
    top = (1 << bits) - 1

    # Each group's range, in old steps. Some tools write negative scales.
    units = old.float().masked_fill(old == 0, SMALLEST_SCALE)
    steps = values / units.gather(1, groups)
    low = (-zeros).scatter_reduce(1, groups, steps, "amin")
    high = (top - zeros).scatter_reduce(1, groups, steps, "amax")

    fits = high - low <= top + 2 * _SLACK
    if not weight.symmetric:
        zeros = zeros.where(fits, (top * low / (low - high)).round().clamp(1, top - 1))
    stretch = torch.maximum(-low / zeros, high / (top - zeros)).masked_fill(fits, 1)
    scales = (units * stretch).to(old.dtype)
    check_finite(scales, values)

    steps = (values / scales.float().gather(1, groups) + dither).floor()
    codes = (steps + zeros.gather(1, groups)).clamp(0, top).to(torch.uint8)
    return QuantizedWeight.from_integers(
        codes, scales, zeros.to(torch.uint8), bits=bits, group_size=weight.group_size, g_idx=g_idx
    )
