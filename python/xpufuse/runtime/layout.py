"""The two dense layouts that kernels take: contiguous, and channels-last."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from xpufuse.runtime.backends import Backend

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def prefers_channels_last(tensor: Tensor) -> bool:
    """Whether PyTorch would give this tensor's results that layout, ambiguous strides included."""
    shape, strides = tensor.shape, tensor.stride()
    if tensor.ndim not in _CHANNELS_LAST or strides[1] == 0 or 0 in shape:
        return False
    reach = strides[1] * shape[1]
    for dim in range(len(shape) - 1, 1, -1):
        if strides[dim] < reach:
            return False
        reach = strides[dim] * shape[dim]
    if strides[0] < reach or reach == strides[1]:  # noqa: SIM103 (only a branch resolves a SymBool)
        return False
    return True


def is_dense(tensor: Tensor, channels_last: bool = False) -> bool:
    return tensor.is_contiguous(memory_format=_format(tensor, channels_last))


def dense(tensor: Tensor, channels_last: bool = False) -> Tensor:
    return tensor.contiguous(memory_format=_format(tensor, channels_last))


def dense_or_none(tensor: Tensor | None, channels_last: bool = False) -> Tensor | None:
    return None if tensor is None else dense(tensor, channels_last)


def _format(tensor: Tensor, channels_last: bool) -> torch.memory_format:
    return _CHANNELS_LAST[tensor.ndim] if channels_last else torch.contiguous_format


def dense_strides(
    shape: Sequence[int], channels_last: bool, order: Sequence[int] | None = None
) -> tuple[int, ...]:
    """They may follow a memory_order(), with dense rows."""
    rank = len(shape)
    dims = (0, *range(2, rank), 1) if channels_last else range(rank)
    strides, stride = [1] * rank, 1
    for dim in reversed(dims if order is None else (*order, rank - 1)):
        strides[dim] = stride
        stride *= shape[dim] or 1
    return tuple(strides)


def empty(
    backend: Backend | None,
    like: Tensor,
    shape: Sequence[int],
    channels_last: bool = False,
    dtype: torch.dtype | None = None,
    order: Sequence[int] | None = None,
) -> Tensor:
    """An uninitialised tensor on the device of `like`, and by default of its dtype."""
    like = like if dtype is None or dtype == like.dtype else like.new_empty(0, dtype=dtype)
    strides = dense_strides(shape, channels_last, order)
    if backend is None:
        return like.new_empty_strided(shape, strides)
    return backend.empty(like, shape, strides)


def empty_like(
    backend: Backend | None,
    tensor: Tensor,
    channels_last: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return empty(backend, tensor, tensor.shape, channels_last, dtype)


def rows(tensor: Tensor) -> Tensor:
    """As a matrix, with all dimensions but the last merged."""
    shape = [*tensor.shape]
    return tensor if len(shape) == 2 else tensor.reshape(math.prod(shape[:-1]), shape[-1])


def rows_or_none(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else rows(tensor)


def can_merge(tensor: Tensor, dims: int) -> bool:
    """Whether that many leading dimensions can be viewed as one."""
    if dims < 2 or tensor.is_contiguous():
        return True
    shape, strides = tensor.shape, tensor.stride()
    long = [dim for dim in range(dims) if shape[dim] != 1]
    return all(strides[outer] == strides[inner] * shape[inner] for outer, inner in pairwise(long))


def as_if_dense(tensor: Tensor, channels_last: bool) -> Tensor:
    """For a plan: laid out as dense(tensor) would be, but with nothing copied."""
    return tensor if is_dense(tensor, channels_last) else empty_like(None, tensor, channels_last)


def dense_rows(tensor: Tensor) -> Tensor:
    """With no gaps along the last dimension."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    return len(shape) <= len(target) and all(
        shape[dim] == 1 or shape[dim] == target[dim] for dim in range(-len(shape), 0)
    )


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions before the last, from the longest stride to the shortest."""
    strides = tensor.stride()
    # By insertion, since Dynamo cannot sort symbolic strides. An expanded dimension stays in place.
    order = [*range(len(strides) - 1)]
    for last in range(1, len(order)):
        for at in range(last, 0, -1):
            if not 0 < strides[order[at - 1]] < strides[order[at]]:
                break
            order[at - 1], order[at] = order[at], order[at - 1]
    return tuple(order)
