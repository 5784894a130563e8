"""A tensor's shape over awkward memory. What lies between its elements is NaN, to show if read."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xpufuse.runtime.torch_internals import negated_view


def transposed(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def sliced(tensor: Tensor) -> Tensor:
    surroundings = tensor.new_full([2 * size + 1 for size in tensor.shape], _poison(tensor))
    return surroundings[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Dense, with its dimensions in that order in memory."""
    return torch.empty_permuted(
        tensor.shape, [*order], dtype=tensor.dtype, device=tensor.device
    ).copy_(tensor)


def padded(tensor: Tensor, dim: int, margin: int) -> Tensor:
    """A part of a tensor that is longer in one dimension, as a chunk is."""
    shape = [*tensor.shape]
    shape[dim] += 2 * margin
    surroundings = tensor.new_full(shape, _poison(tensor))
    return surroundings.narrow(dim, margin, tensor.shape[dim]).copy_(tensor)


def expanded(tensor: Tensor) -> Tensor:
    return (tensor[:1] if tensor.dim() else tensor).clone().expand_as(tensor)


def unaligned(tensor: Tensor) -> Tensor:
    surroundings = tensor.new_full([tensor.numel() + 64], _poison(tensor))
    return surroundings.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


def negated(tensor: Tensor) -> Tensor:
    """Memory that holds the opposite values, as the imaginary part of a conjugate does."""
    return negated_view(-tensor) if tensor.is_floating_point() else tensor


def _poison(tensor: Tensor) -> float:
    """For integers, an index that is out of any range."""
    return torch.nan if tensor.is_floating_point() else 2**30
