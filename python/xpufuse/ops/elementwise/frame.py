"""A chain's value as its kernel sees it, [samples, channels, positions], and what operands fit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from xpufuse.ops.arguments import padded
from xpufuse.ops.elementwise.steps import Steps
from xpufuse.runtime.eligibility import why_not_eager
from xpufuse.runtime.layout import broadcasts_to, dense_strides, is_dense, prefers_channels_last

# Rows shorter than this would leave most of each vector empty.
SHORTEST_ROW = 8


class Frame(NamedTuple):
    shape: Sequence[int]
    channels_last: bool
    # A letter for each dimension: n for samples, c for channels, and p for the positions, along
    # which a broadcast operand does not vary.
    roles: str
    dtype: torch.dtype
    device: torch.device

    def empty_booleans(self) -> Tensor:
        strides = dense_strides(self.shape, self.channels_last)
        return torch.empty_strided(self.shape, strides, dtype=torch.bool, device=self.device)

    def outline_of_booleans(self) -> Tensor:
        """With the layout of empty_booleans(), and no memory."""
        return self._replace(device=torch.device("meta")).empty_booleans()

    def sizes(self) -> list[int]:
        """How many samples, channels and positions there are."""
        dims = [*zip(self.shape, self.roles, strict=True)]
        return [math.prod(size for size, its in dims if its == role) for role in "ncp"]

    def view(self, tensor: Tensor) -> Tensor:
        channels_last = self.channels_last or self.roles.endswith("c")
        return tensor.as_strided(self.sizes(), dense_strides(self.sizes(), channels_last))

    def table(self, operand: Tensor) -> Tensor:
        """A fitted operand that is broadcast, as [1 or samples, channels]."""
        return operand.contiguous().view(-1, self.sizes()[1])

    def fitted(self, operand: Tensor) -> Tensor | None:
        """The operand with the value's shape or a table's, if a kernel can read it."""
        is_alike = operand.dtype == self.dtype and operand.device == self.device
        if why_not_eager((operand,)) or not (is_alike and broadcasts_to(operand.shape, self.shape)):
            return None
        shape = self._fitted_shape(operand.shape)
        if shape is None:
            return None
        operand = operand if shape == operand.shape else operand.expand(shape)
        return operand if shape != self.shape or is_dense(operand, self.channels_last) else None

    def _fitted_shape(self, operand: Sequence[int]) -> Sequence[int] | None:
        sizes, roles = padded(operand, len(self.shape)), self.roles
        if sizes == self.shape:
            return sizes
        varying = {role for role, size in zip(roles, sizes, strict=True) if size > 1} | {"c"}
        if "p" in varying:
            return None
        table = tuple(size if roles[dim] in varying else 1 for dim, size in enumerate(self.shape))
        # Leading ones would only cost a view.
        return operand if table == sizes else table


def frame_for(value: Tensor, steps: Steps) -> Frame | None:
    """The frame that suits the first broadcast operand. None if the value is not dense."""
    shape, channels_last = value.shape, prefers_channels_last(value)
    if not is_dense(value, channels_last):
        return None
    roles = "p" * len(shape)
    for step in steps:
        other = step[-1]
        if isinstance(other, Tensor) and not other.is_nested and 1 < other.numel() < value.numel():
            roles = "nc" + roles[2:] if channels_last else _roles(shape, other.shape)
            break
    return Frame(shape, channels_last, roles, value.dtype, value.device)


def _roles(shape: Sequence[int], operand: Sequence[int]) -> str:
    """For a contiguous value: the positions are the last run of dimensions that are broadcast."""
    rank, sizes = len(shape), padded(operand, len(shape))
    if not broadcasts_to(operand, shape):
        return "p" * rank
    start = end = max(dim for dim in range(rank) if sizes[dim] != shape[dim]) + 1
    while start > 0 and sizes[start - 1] == 1:
        start -= 1
    if math.prod(shape[end:]) > 1:
        start = max(start, min(end - 1, 1))  # A later operand may vary with the sample.
        roles, row = "n" * start + "p" * (end - start) + "c" * (rank - end), shape[end:]
    else:
        first = start
        while first > 0 and sizes[first - 1] == shape[first - 1]:
            first -= 1
        roles, row = "n" * first + "c" * (start - first) + "p" * (rank - start), shape[start:]
    return roles if math.prod(row) >= SHORTEST_ROW else "p" * rank
