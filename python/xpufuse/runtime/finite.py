"""The fallback for a kernel whose result is not finite."""

import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from xpufuse.errors import FallbackWarning
from xpufuse.runtime.backends import Backend
from xpufuse.switches import switches

Results = TypeVar("Results", bound=Sequence[Tensor | None])

RETIRED = "it produced non-finite values earlier"


def checked(
    backend: Backend,
    operator: str,
    kernel: str,
    ours: Results,
    reference: Callable[[], Results],
    count: int | None = None,
) -> Results:
    """Our results, or the reference's if one of the first `count` is finite only there."""
    if not switches.check_finite or all(map(_is_finite, ours[:count])):
        return ours
    theirs = reference()
    pairs = zip(ours[:count], theirs[:count], strict=True)
    if all(_is_finite(own) or not _is_finite(other) for own, other in pairs):
        return ours
    backend.retired |= {(operator, kernel)}
    warnings.warn(
        f"xpufuse: {operator} ({kernel} on {backend.name}) produced non-finite values; "
        "falling back to PyTorch",
        FallbackWarning,
        stacklevel=2,
    )
    return theirs


def _is_finite(tensor: Tensor | None) -> bool:
    if tensor is None or tensor.numel() == 0:
        return True
    # The extremes carry any NaN or infinity, and need no temporary of the tensor's size.
    return bool(tensor.amin().isfinite() & tensor.amax().isfinite())
