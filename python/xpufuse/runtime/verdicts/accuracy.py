"""Whether a trial's results are wrong. The bars leave room for any healthy order of summing."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# How many times PyTorch's own error ours may have: in all, and in its worst element.
IN_ALL, IN_WORST = 4, 8
# The relative error that fp32 may have in any case. Winograd's transforms take half of it.
FP32_FLOOR = 1e-5
# Beside PyTorch's own fp32 result, which may come from TF32.
FP32_AGREEMENT = 3e-3
# A result this far below the largest is what is left when terms cancel.
_CANCELLED = 1e-6
_SAMPLED_ELEMENTS = 1 << 14


class Result(NamedTuple):
    name: str
    ours: Tensor
    stock: Tensor
    truth: Tensor
    # At a kink or a pole, a rounding may change a few elements by any amount.
    is_steady: bool = True


class Inconclusive(Exception):
    """The message says why."""


def find_fault(results: Sequence[Result], floor: float) -> str | None:
    """`floor` is the relative error that is allowed however accurate PyTorch is."""
    results = [each for each in results if each.truth.numel()]
    measures = [_measure(each) for each in results]
    if results and not any(each.finite for each in measures):
        raise Inconclusive("PyTorch's own results are not finite")
    largest = max((each.peak for each in measures), default=0.0)
    for result, measure in zip(results, measures, strict=True):
        typical, peak = measure.typical, measure.peak
        if peak <= _CANCELLED * largest:
            typical = peak = largest
        # Each kink that is crossed adds to every sum that it is part of.
        share = floor if result.is_steady else min(30 * floor, 0.1)
        tests = [("error", measure.errors, IN_ALL, typical)]
        if result.is_steady:
            tests.append(("worst error", measure.worst, IN_WORST, peak))
        for what, (ours, stock), times, size in tests:
            allowed = max(times * stock, share * size)
            if not ours <= allowed:
                ours, allowed = ours / (size or 1), allowed / (size or 1)
                return f"the relative {what} of {result.name} is {ours:.2g}, over {allowed:.2g}"
    return None


class _Measure(NamedTuple):
    finite: bool
    typical: float
    peak: float
    errors: tuple[float, float]  # Ours and PyTorch's.
    worst: tuple[float, float]


def _measure(result: Result) -> _Measure:
    """Of the elements that are finite in PyTorch."""
    wide = torch.promote_types(result.truth.dtype, torch.float32)
    truth = result.truth.detach().to(wide)
    ours, stock = (each.detach().to(truth.device).to(wide) for each in (result.ours, result.stock))
    sizes = [truth, ours.reshape(truth.shape) - truth, stock - truth]
    if not result.is_steady:
        step = truth.numel() // _SAMPLED_ELEMENTS | 1
        sizes = [each.flatten()[::step].cpu() for each in sizes]
    peaks = _peaks(sizes)
    finite = True
    if not peaks[2] < torch.inf:
        unknown = ~sizes[2].isfinite()
        sizes, finite = [each.masked_fill(unknown, 0) for each in sizes], not unknown.all()
        peaks = _peaks(sizes)
    if result.is_steady:
        norms = torch.stack([torch.linalg.vector_norm(each) for each in sizes])
        typical = (norms / truth.numel() ** 0.5).tolist()
    else:
        magnitudes = torch.stack(sizes).abs().nan_to_num(torch.inf)
        typical = magnitudes.quantile(0.9, 1, interpolation="lower").tolist()
        # Most of the elements may be zeros.
        typical[0] = typical[0] or peaks[0]
    return _Measure(finite, typical[0], peaks[0], (typical[1], typical[2]), (peaks[1], peaks[2]))


def _peaks(tensors: Sequence[Tensor]) -> list[float]:
    return torch.stack([torch.maximum(each.amax(), -each.amin()) for each in tensors]).tolist()
