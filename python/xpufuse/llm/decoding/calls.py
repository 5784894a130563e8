"""Splits a call's arguments into those that a recording takes, and those it is made for."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from xpufuse.runtime.autocast import autocast_dtype
from xpufuse.runtime.backends import Backend
from xpufuse.runtime.torch_internals import FakeTensor
from xpufuse.runtime.verdicts.ledger import is_measuring
from xpufuse.switches import switches

# A mask is [batch, heads, queries, keys], and there are more keys at every step.
MASK_RANK = 4

_CONSTANTS = frozenset({type(None), bool, int, float, str})
_TOKEN_DIMS = {1: 0, 2: 1, 3: 1, MASK_RANK: 2}  # By rank.

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Unrecognised(Exception):
    """The module, or this call of it, does something that a recording would not repeat."""


def describe(values: Iterable[Any], tokens: int, inputs: list[Any]) -> tuple[object, ...]:
    """All that a recording may assume of the values. Tensors and caches are added to `inputs`."""
    facts: list[object] = []
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is FakeTensor:
            if value.is_neg():
                raise Unrecognised("it is given a lazily negated tensor")
            inputs.append(value)
            facts.append((open_shape(value.shape, tokens), value.dtype, value.device))
        elif kind in _CONSTANTS:
            facts.append((kind, value))
        elif kind is tuple:
            facts.append(describe(value, tokens, inputs))
        elif hasattr(kind, "update") and hasattr(kind, "get_seq_length"):
            inputs.append(value)
            facts.append(kind)
        else:
            raise Unrecognised(f"it is given a {kind.__name__}")
    return tuple(facts)


def settings_for(x: Tensor, backend: Backend) -> tuple[object, ...]:
    """All those on which the choice of kernels, or their arithmetic, depends."""
    return (
        backend.stream(x),
        autocast_dtype(x),
        torch.get_default_dtype(),
        switches.force_kernels,
        is_measuring(backend, x),
        len(backend.retired),
        backend.review("linear", ("split", None)),  # Which shows TF32 and split_fp32.
    )


def open_shape(shape: Sequence[int], tokens: int) -> tuple[int | str, ...]:
    """With names for the number of keys, and for that of the call's tokens if it has several."""
    sizes: list[int | str] = [*shape]
    if tokens > 1 and (dim := _TOKEN_DIMS.get(len(sizes))) is not None and sizes[dim] == tokens:
        sizes[dim] = "tokens"
    if len(sizes) == MASK_RANK:
        sizes[-1] = "keys"
    return tuple(sizes)


def is_mask(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() == MASK_RANK


def map_inputs(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies the function to what `describe` would add to its inputs, in the same order."""
    if type(value) is tuple:
        return tuple(map_inputs(function, each) for each in value)
    return value if type(value) in _CONSTANTS else function(value)
