"""Checks and conversions that every operator's arguments go through."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.ops.activations import ACTIVATIONS
from xpufuse.runtime.eligibility import KERNEL_DTYPES
from xpufuse.runtime.operator import A
from xpufuse.runtime.recorder import deciding


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)} on {value.device}"
    return repr(list(value) if isinstance(value, torch.Size) else value)


def refusal(
    operator: str, name: str, value: object, must: str, /, **others: object
) -> ArgumentError:
    """As in "softmax: dim is 4 but must be a dimension of x (x is [2, 3])"."""
    context = ", ".join(f"{other} is {describe(each)}" for other, each in others.items())
    problem = f"{operator}: {name} is {describe(value)} but must {must}"
    return ArgumentError(f"{problem} ({context})" if others else problem)


def replaced(args: A, **changes: Any) -> A:
    """As a named tuple's _replace(), which Dynamo cannot trace in torch 2.5."""
    kind: Any = type(args)
    changed: A = kind(*[changes.get(name, args[at]) for at, name in enumerate(kind._fields)])
    return changed


def as_float(number: float) -> float:
    """Unlike float(), this does not tie a plan to the value."""
    return number if isinstance(number, float) else float(number)


def padded(shape: Sequence[int], rank: int) -> tuple[int, ...]:
    return *[1] * (rank - len(shape)), *shape


def broadcast(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    """The shape of their sum, if any. torch.broadcast_shapes would import the compiler."""
    pairs = [*zip(padded(first, len(second)), padded(second, len(first)), strict=True)]
    if any(ours != theirs and ours != 1 and theirs != 1 for ours, theirs in pairs):
        return None
    return tuple([theirs if ours == 1 else ours for ours, theirs in pairs])


def activation_name(operator: str, activation: str | None) -> str:
    if activation is None:
        return "none"
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        known = ", ".join(repr(name) for name in ACTIVATIONS if name != "none")
        raise refusal(operator, "activation", activation, f"be None, {known}")
    return activation


@deciding
def check_matches(
    operator: str,
    name: str,
    tensor: Tensor | None,
    x: Tensor,
    shape: Sequence[int] | None = None,
    dtypes: Collection[torch.dtype] | None = None,
    x_name: str = "x",
) -> None:
    """Requires x's device, x's dtype or one of `dtypes`, and `shape` if there is one."""
    if tensor is None:
        return
    if tensor.device != x.device or tensor.dtype not in (dtypes or (x.dtype,)):
        other = f"{x_name} is {describe(x)}"
        raise ArgumentError(f"{operator}: {name} is {describe(tensor)} but {other}")
    if shape is not None and tensor.shape != shape:
        raise refusal(operator, name, tensor.shape, f"be {list(shape)}", **{x_name: x.shape})


@deciding
def check_floating(
    operator: str, x: Tensor, shape: Sequence[int] | None = None, /, **tensors: Tensor | None
) -> None:
    """As check_matches() of each tensor, for any floating-point dtype."""
    for name, tensor in tensors.items():
        if tensor is not None:
            if not tensor.is_floating_point():
                raise refusal(operator, name, tensor, "be floating-point")
            check_matches(operator, name, tensor, x, shape, (tensor.dtype,))


def object_to_dtype(operator: str, dtype: torch.dtype) -> str | None:
    """Why no kernel writes an output of this dtype, which must be a floating-point one."""
    if not dtype.is_floating_point:
        raise refusal(operator, "dtype", dtype, "be floating-point")
    return None if dtype in KERNEL_DTYPES else f"there are no kernels for {dtype}"


def check_addable(
    operator: str, name: str, tensor: Tensor, x: Tensor, shape: Sequence[int]
) -> None:
    if tensor.dim() > 0:  # A scalar may be on any device.
        check_matches(operator, name, tensor, x, None, (tensor.dtype,))
    if broadcast(tensor.shape, shape) is None:
        raise ArgumentError(
            f"{operator}: {name} is {list(tensor.shape)} but the output is {list(shape)}"
        )
