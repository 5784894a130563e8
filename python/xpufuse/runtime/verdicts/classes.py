"""Names a call's class of problem. All the calls of a class share one verdict."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

_LARGEST_EXACT = 8
_ALIGNMENT = 8


def bucket(size: int) -> int:
    """The power of two at or above it."""
    return 1 << (size - 1).bit_length() if size > 0 else size


def describe_arguments(args: Any, left_out: Collection[str] = ()) -> str:
    """Of a named tuple."""
    pairs = zip(args._fields, args, strict=True)
    return " ".join(
        name if value is True else f"{name}={describe(value, left_out)}"
        for name, value in pairs
        if name not in left_out and value is not None and value is not False
    )


def describe(value: Any, left_out: Collection[str] = ()) -> str:
    if isinstance(value, Tensor):
        return _describe_tensor(value)
    if isinstance(value, torch.Size):
        return "x".join(str(bucket(size)) for size in value)
    if hasattr(value, "_fields"):
        return f"({describe_arguments(value, left_out)})"
    if isinstance(value, tuple | list):
        return f"({','.join(map(describe, value))})"
    if isinstance(value, float):  # Only these two can spare a kernel any work.
        return "0" if value == 0 else "1" if value == 1 else "*"
    if isinstance(value, int):
        return str(bucket(value) if value > _LARGEST_EXACT else value)
    if isinstance(value, torch.device):
        return value.type
    return str(value).removeprefix("torch.")


def _describe_tensor(tensor: Tensor) -> str:
    if fields := getattr(tensor, "signature_fields", None):
        return describe([getattr(tensor, name) for name in fields])
    sizes = [str(bucket(size)) for size in tensor.shape]
    if not sizes:
        return describe(tensor.dtype)
    # Only the dimension that is dense in memory, since a copy or a compiler may change the rest.
    dense = (at for at, size in enumerate(tensor.shape) if size > 1 and tensor.stride(at) == 1)
    inner = next(dense, len(sizes) - 1)
    sizes[inner] += "'" * (inner != len(sizes) - 1)
    if tensor.is_floating_point() and tensor.shape[inner] % _ALIGNMENT:
        sizes[inner] += "~"
    return f"{describe(tensor.dtype)}[{'x'.join(sizes)}]"
