"""Moves values into and out of a recording's memory, so that no caller ever holds any of it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from xpufuse.runtime.backends.device_graphs import unowned
from xpufuse.runtime.torch_internals import multiply_each

# From this many tensors on, one launch for them all is quicker.
FEWEST_IN_A_BATCH = 3
# That launch gives this many elements to one block, so a single long tensor would hold it up.
BATCH_CHUNK = 2**16
# Copying a larger gradient takes the device longer than the host takes to call its layer.
LARGE_GRADIENT_BYTES = 32 * 2**20


def distinct(tensor: Tensor) -> Tensor:
    """Without the repeats of an expanded dimension."""
    strides = tensor.stride()
    if 0 not in strides:
        return tensor
    sizes = zip(tensor.shape, strides, strict=True)
    return tensor.as_strided([size if stride else min(size, 1) for size, stride in sizes], strides)


def empty_as(tensor: Tensor) -> Tensor:
    """With the very same strides, on which the choice of kernels may depend."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


class Inlet:
    """Fills a recording's tensors from others that are laid out like them."""

    def __init__(self, targets: dict[int, Tensor]) -> None:
        """By the position of each one's source."""
        self._targets = [
            (at, distinct(each), 0 in each.stride()) for at, each in targets.items() if each.numel()
        ]

    def fill(self, sources: Sequence[Any]) -> None:
        for at, target, is_expanded in self._targets:
            target.copy_(distinct(sources[at]) if is_expanded else sources[at])


class Outlet:
    """Copies a recording's results to fresh tensors. What is not a tensor is the same each time."""

    def __init__(self, results: Sequence[Any]) -> None:
        self._results = list(results)
        self._dense: list[int] = []
        self._strided: list[int] = []
        by_dtype: dict[torch.dtype, list[int]] = defaultdict(list)
        for at, each in enumerate(results):
            if isinstance(each, Tensor):
                dense = by_dtype[each.dtype] if each.is_floating_point() else self._dense
                is_dense = torch.empty_like(each, device="meta").stride() == each.stride()
                (dense if is_dense else self._strided).append(at)
        self._batches = []
        for dtype, positions in by_dtype.items():
            if len(long := [at for at in positions if results[at].numel() > BATCH_CHUNK]) == 1:
                positions.remove(*long)
                self._dense += long
            if len(positions) >= FEWEST_IN_A_BATCH and dtype.itemsize > 1:
                self._batches.append((positions, [results[at] for at in positions]))
            else:
                self._dense += positions

    def drain(self) -> list[Any]:
        results = self._results.copy()
        for positions, tensors in self._batches:
            for at, copy in zip(positions, multiply_each(tensors, 1), strict=True):
                results[at] = copy
        for at in self._dense:
            results[at] = results[at].clone()
        for at in self._strided:
            source, results[at] = results[at], empty_as(results[at])
            distinct(results[at]).copy_(distinct(source))
        return results


class Destinations(TorchFunctionMode):
    """Ordinary tensors, which our operators are given in place of new ones of the same layout.

    A gradient that is made in one needs no copy. Its recording serves while the allocator gives
    each step's tensors the same addresses, as it soon does.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._unclaimed = list(tensors)
        self._positions = {_place(each): at for at, each in enumerate(tensors)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.new_empty_strided and not kwargs:
            like, shape, strides = args
            for at, each in enumerate(self._unclaimed):
                if _place(each)[1:] == (like.dtype, (*shape,), (*strides,)):
                    return unowned(self._unclaimed.pop(at))
        return func(*args, **(kwargs or {}))

    def position_or_alias(self, result: Tensor) -> int | Tensor:
        return self._positions.pop(_place(result), unowned(result))


def _place(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, (*tensor.shape,), tensor.stride()
