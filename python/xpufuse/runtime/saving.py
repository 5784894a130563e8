"""What backward may keep, so that every in-place write that PyTorch allows still trains.

A fused backward pass does not read what PyTorch's reads. Each operator says how they differ:

- An *unread* argument is saved as a stand-in, which autograd does not watch for writes.
- A *borrowed* tensor is one that we read and PyTorch would not have kept. Its owner is free to
  overwrite it, so we keep a copy. A caller that sees the whole program can spare us that by naming
  the few tensors that are *exposed* to a later write.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from torch import Tensor

from xpufuse.runtime import torch_internals
from xpufuse.runtime.backends import Backend
from xpufuse.runtime.eligibility import KERNEL_DTYPES, PLAIN_TYPES
from xpufuse.runtime.gradients import Tensors
from xpufuse.runtime.layout import empty_like, prefers_channels_last
from xpufuse.runtime.plans import caller, prepared


@functools.lru_cache(256)
def exposing(operator: Callable[..., Any], outputs: frozenset[int]) -> Callable[..., Any]:
    """The operator, which now takes its exposed inputs first. Graphs share it, and so its plans.

    Nothing will overwrite its other inputs and outputs before backward.
    """

    def call(inputs: Sequence[Tensor], /, *args: Any, **kwargs: Any) -> Any:
        caller.exposed = inputs, outputs
        try:
            return operator(*args, **kwargs)
        finally:
            caller.exposed = None

    call.__name__ = operator.__name__
    return prepared(call)


def is_exposed_output(position: int) -> bool:
    exposed = caller.exposed
    return exposed is None or position in exposed[1]


def _is_exposed(tensor: Tensor) -> bool:
    exposed = caller.exposed
    return exposed is None or any(
        each is tensor or torch_internals.is_alias_of(tensor, each) for each in exposed[0]
    )


def with_copies(
    backend: Backend | None, values: Iterable[Any], borrowed: Iterable[int]
) -> list[Any]:
    """With a copy of each exposed tensor at those positions. Second derivatives pass through it."""
    values = [*values]
    for position in borrowed:
        tensor = values[position]
        if tensor is not None and _is_exposed(tensor):
            values[position] = _copy_of(backend, tensor)
    return values


def with_copied_outputs(results: Tensors, borrowed: Collection[int]) -> Tensors:
    """Backward has each exposed output at those positions, so the caller gets a copy."""
    return tuple(
        each.clone() if each is not None and at in borrowed and is_exposed_output(at) else each
        for at, each in enumerate(results)
    )


def _copy_of(backend: Backend | None, tensor: Tensor) -> Tensor:
    """Dense, as a kernel would need it anyway, unless it is a constant that was expanded."""
    strides = tensor.stride()
    if 0 in strides and not tensor.requires_grad:
        distinct = tensor[tuple(slice(None if stride else 1) for stride in strides)]
        return distinct.clone().expand_as(tensor)
    if len(strides) < 2 or tensor.dtype not in KERNEL_DTYPES:
        return tensor.clone()
    return empty_like(backend, tensor, prefers_channels_last(tensor)).copy_(tensor)


def with_stand_ins(tensors: Iterable[Tensor | None], unread: Iterable[int]) -> list[Tensor | None]:
    """With only the shape, dtype and device of the tensors at those positions."""
    tensors = [*tensors]
    for position in unread:
        tensor = tensors[position]
        if tensor is None:
            continue
        if position and type(tensor) in PLAIN_TYPES:
            # A parameter lives on anyway. This keeps its strides too, which its gradient follows.
            tensors[position] = tensor.data
        else:
            tensors[position] = tensor.new_empty(()).expand(tensor.shape)
    return tensors
