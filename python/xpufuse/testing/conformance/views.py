"""A tensor's shape over awkward memory. What lies between its elements is NaN, to show if read."""

import torch
from torch import Tensor


def transposed(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def sliced(tensor: Tensor) -> Tensor:
    surroundings = tensor.new_full([2 * size + 1 for size in tensor.shape], torch.nan)
    return surroundings[(slice(1, None, 2),) * tensor.dim()].copy_(tensor)


def expanded(tensor: Tensor) -> Tensor:
    return tensor[:1].clone().expand_as(tensor)


def unaligned(tensor: Tensor) -> Tensor:
    surroundings = tensor.new_full([tensor.numel() + 64], torch.nan)
    return surroundings.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


def negated(tensor: Tensor) -> Tensor:
    """Memory that holds the opposite values, as the imaginary part of a conjugate does."""
    return torch._neg_view(-tensor)
