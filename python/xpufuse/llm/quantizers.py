"""Rounds a weight to INT8, INT4 or NF4, in a form that GPTQ or bitsandbytes can store exactly."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.llm.weights import QuantizedWeight
from xpufuse.llm.weights_parts import checked_group_size
from xpufuse.ops.arguments import refusal
from xpufuse.ops.quantized.matrix import BITS, NF4_LEVELS

DEFAULT_GROUP_SIZE = 64
NF4_GROUP_SIZES = (32, 64, 128, 256, 512, 1024, 2048, 4096)

# The scales that INT4 tries for each group, as parts of the one that just covers its range.
_INT4_TRIALS = (1.0, 0.97, 0.94, 0.91, 0.88, 1.03)
SMALLEST_SCALE = 2.0**-24  # Of fp16.
# Elements at a time: the passes over them stay in a CPU's cache, and take little of a GPU's memory.
_CPU_CHUNK, _GPU_CHUNK = 1 << 18, 1 << 24


def quantize(
    weight: Tensor, kind: str, group_size: int | None = None, symmetric: bool | None = None
) -> QuantizedWeight:
    """weight is [out, in], and kind "int8", "int4" or "nf4".

    A group is 64 consecutive input features by default, or with -1 a whole row. INT4 is asymmetric
    by default and INT8 symmetric. NF4 is bitsandbytes' rounding, and always symmetric.
    """
    if kind not in BITS:
        raise refusal("quantize", "kind", kind, "be 'int8', 'int4' or 'nf4'")
    if weight.dim() != 2 or weight.numel() == 0 or not weight.is_floating_point() or weight.is_meta:
        raise refusal("quantize", "weight", weight, "be a matrix of floating-point values")
    values = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight.detach()
    group_size = DEFAULT_GROUP_SIZE if group_size is None else group_size
    if kind == "nf4":
        return _quantize_nf4(values, group_size, symmetric)

    rows, features = values.shape
    size = min(checked_group_size(group_size, features), features)
    symmetric = kind == "int8" if symmetric is None else symmetric
    rounding = partial(_round_to_integers, bits=BITS[kind], symmetric=symmetric)
    codes, *tables = (each.view(rows, -1) for each in _by_group(values, size, rounding))
    return QuantizedWeight.from_integers(
        codes[:, :features], *tables, bits=BITS[kind], group_size=group_size, dtype=weight.dtype
    )


def _quantize_nf4(values: Tensor, group_size: int, symmetric: bool | None) -> QuantizedWeight:
    if group_size not in NF4_GROUP_SIZES:
        raise refusal("quantize", "group_size", group_size, f"be one of {NF4_GROUP_SIZES} for nf4")
    if symmetric is False:
        raise ArgumentError("quantize: nf4 has no zero points, so symmetric cannot be False")
    codes, absmax = _by_group(values.reshape(1, -1), group_size, _round_to_nf4)
    codes = codes.flatten()[: values.numel()].view(values.shape)
    return QuantizedWeight.from_nf4(codes, absmax, group_size=group_size, dtype=values.dtype)


def _by_group(
    values: Tensor, size: int, rounding: Callable[[Tensor], tuple[Tensor, ...]]
) -> list[Tensor]:
    """Rounds [groups, size] in fp32, with each row's last group filled by zeros."""
    if padding := -values.shape[1] % size:
        values = F.pad(values, (0, padding))
    at_once = max(1, (_CPU_CHUNK if values.is_cpu else _GPU_CHUNK) // size)
    chunks = [rounding(groups.float()) for groups in values.reshape(-1, size).split(at_once)]
    codes, scales, *zeros = (torch.cat(each) for each in zip(*chunks, strict=True))
    check_finite(scales, values)
    return [codes, scales, *zeros]


def check_finite(scales: Tensor, values: Tensor) -> None:
    if not scales.isfinite().all():
        peak = float(values.abs().max())
        raise ArgumentError(
            f"quantize: weight has the value {peak:g}, for which there is no finite scale"
        )


def _round_to_nf4(groups: Tensor) -> tuple[Tensor, ...]:
    absmax = groups.abs().amax(1, keepdim=True)
    levels = groups.new_tensor(NF4_LEVELS)
    scaled = groups * absmax.clamp(min=torch.finfo(torch.float32).tiny).reciprocal()
    # Counting is several times faster than a binary search for each element.
    counts, above = torch.zeros_like(scaled), torch.empty_like(scaled)
    for boundary in (levels[:-1] + levels[1:]) / 2:
        counts += torch.gt(scaled, boundary, out=above)
    return counts.to(torch.uint8), absmax.flatten()


def _round_to_integers(groups: Tensor, bits: int, symmetric: bool) -> tuple[Tensor, ...]:
    """Codes, fp16 scales and zero points."""
    top, middle = (1 << bits) - 1, 1 << (bits - 1)
    low = groups.amin(1, keepdim=True).clamp(max=0)
    high = groups.amax(1, keepdim=True).clamp(min=0)
    # GPTQ stores a zero point less one, so the lowest code lies a step below 0 at least.
    covering = torch.maximum((high - low) / top, high / (top - 1))
    if symmetric:
        covering = torch.maximum(-low / middle, high / (middle - 1))

    def grid(part: Tensor | float) -> tuple[Tensor, Tensor]:
        scales = (covering * part).clamp(min=SMALLEST_SCALE).half().float()
        centred = ((top - (high + low) / scales) / 2).round().clamp(1, top)
        return scales, torch.full_like(scales, middle) if symmetric else centred

    def levels(steps: Tensor, zeros: Tensor) -> Tensor:
        return steps.round().clamp_min_(-zeros).clamp_max_(top - zeros)

    def error(part: float) -> Tensor:
        scales, zeros = grid(part)
        steps = groups / scales
        misses = levels(steps, zeros).sub_(steps)
        norms: Tensor = torch.linalg.vector_norm(misses, dim=1, keepdim=True)
        return norms * scales

    best: Tensor | float = 1.0
    if bits == 4:
        errors = torch.cat([error(part) for part in _INT4_TRIALS], 1)
        best = groups.new_tensor(_INT4_TRIALS)[errors.argmin(1, keepdim=True)]
    scales, zeros = grid(best)
    codes = levels(groups / scales, zeros).add_(zeros)
    return codes.to(torch.uint8), scales.half(), zeros.to(torch.uint8)
