"""The made-up arguments of a trial. The caller's may be zeros, not finite, or too large."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from xpufuse.runtime.eligibility import PLAIN_TYPES

Shape = Sequence[int]


class Sampler:
    """Draws tensors like a call's, from a generator of its own.

    Sizes are cut to `longest`. Without a seed it gives only shapes, which take no memory.
    """

    def __init__(self, device: torch.device, longest: int, seed: int | None, trains: bool) -> None:
        self.device, self.longest, self.trains = device, longest, trains
        self.is_positive = False
        self._generator = None if seed is None else torch.Generator(device).manual_seed(seed)

    def size(self, size: int) -> int:
        """It keeps the size's alignment, and equal sizes stay equal."""
        return size if size <= self.longest else self.longest - -size % 8

    def few(self, count: int) -> int:
        """For samples and heads, whose number matters least, and so is cut first."""
        return min(count, max(2, self.longest // 256))

    def like(
        self, tensor: Any, shape: Shape | None = None, scale: float = 1.0, positive: bool = False
    ) -> Any:
        """With its dtype, its order in memory and its broadcast dimensions. None stays None.

        Floats are normal, or from 1/2 to 3/2, times the scale. Booleans are mostly true.
        """
        if tensor is None:
            return None
        shape = [*map(self.size, tensor.shape)] if shape is None else [*shape]
        if self._generator is None:
            return self._outline(shape, tensor.dtype)
        # A tensor with no strides at all only stands for its shape.
        strides = tensor.stride() if any(tensor.stride()) else range(len(shape), 0, -1)
        order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
        stored = [shape[dim] if strides[dim] else min(shape[dim], 1) for dim in order]
        values = torch.empty(stored, dtype=torch.float32, device=self.device)
        if tensor.dtype == torch.bool:
            values.bernoulli_(0.95, generator=self._generator)
        elif not tensor.is_floating_point():
            values.zero_()
        elif positive or self.is_positive:
            values.uniform_(scale / 2, scale * 3 / 2, generator=self._generator)
        else:
            values.normal_(0, scale, generator=self._generator)
        places = [order.index(dim) for dim in range(len(shape))]
        return values.to(tensor.dtype).permute(places).expand(shape).detach()

    def weight(self, tensor: Any, shape: Shape | None = None) -> Any:
        """One whose products with its input are about 1."""
        if tensor is None or tensor.dim() < 2:
            return self.like(tensor, shape)
        shape = [*map(self.size, tensor.shape)] if shape is None else shape
        terms = max(math.prod(shape[1:]), 1)
        return self.like(tensor, shape, 1 / terms if self.is_positive else terms**-0.5)

    def broadcast(self, tensor: Any, shape: Shape) -> Any:
        """One that broadcasts to `shape` as the tensor does to the call's."""
        if tensor is None:
            return None
        pairs = zip(tensor.shape, shape[len(shape) - tensor.dim() :], strict=True)
        return self.like(tensor, [1 if own == 1 else size for own, size in pairs])

    def integers(self, shape: Shape, end: int, dtype: torch.dtype) -> Tensor:
        if self._generator is None:
            return self._outline(shape, dtype)
        end = min(max(end, 1), torch.iinfo(dtype).max + 1)
        return torch.randint(end, shape, generator=self._generator, dtype=dtype, device=self.device)

    def _outline(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        return torch.empty((), dtype=dtype, device=self.device).expand(shape)


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Through tuples and lists."""
    if not isinstance(value, tuple | list) or isinstance(value, torch.Size):
        return function(value)
    return getattr(value, "_make", type(value))([mapped(function, each) for each in value])


def tensors_in(args: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(lambda each: found.append(each) if type(each) in PLAIN_TYPES else None, args)
    return found


def widened(args: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """The same problem, computed in that dtype and on that device."""
    made: dict[int, Tensor] = {}

    def widen(value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in made:
                moved = value.detach().to(device)  # First, since a GPU may have no fp64.
                moved = moved.to(dtype) if moved.is_floating_point() else moved
                made[id(value)] = moved.requires_grad_(value.requires_grad)
            return made[id(value)]
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return dtype
        return device if isinstance(value, torch.device) else value

    return mapped(widen, args)
