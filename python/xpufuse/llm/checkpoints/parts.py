"""A layer's tensors in a checkpoint, and the integers that are packed in them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xpufuse.errors import ArgumentError

FLOATS = torch.float16, torch.bfloat16, torch.float32
WORD_BITS = 32
_LARGEST_SIZE = 2**31 - 1


class CheckpointError(ArgumentError):
    """A checkpoint is truncated, inconsistent, or of a kind that cannot be read or written."""


@contextmanager
def errors_from(where: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise CheckpointError(f"{where}: {error}") from error.__cause__


@contextmanager
def blamed_on(culprit: str) -> Iterator[None]:
    """Around a library that meets a bad value with any kind of exception."""
    try:
        yield
    except (CheckpointError, ImportError, MemoryError):
        raise
    except Exception as error:
        raise CheckpointError(f"{culprit}: {type(error).__name__}: {error}") from error


@dataclass
class StoredLayer:
    name: str
    out_features: int
    in_features: int
    tensors: dict[str, Tensor]  # The whole checkpoint's.

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.tensors

    def take(self, part: str, shape: Sequence[int] | None, *dtypes: torch.dtype) -> Tensor:
        """Removes it from the checkpoint. Floating-point values must be finite."""
        if not self.has(part):
            raise self.error(part, "is missing")
        tensor = self.tensors.pop(f"{self.name}.{part}")
        if shape is not None and tensor.shape != tuple(shape):
            raise self.error(
                part,
                f"is {list(tensor.shape)}, but the configuration makes it {list(shape)} for a "
                f"layer with {self.in_features} inputs and {self.out_features} outputs",
            )
        if tensor.dtype not in dtypes:
            raise self.error(part, f"is {tensor.dtype}, not {' or '.join(map(str, dtypes))}")
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise self.error(part, "has a value that is not finite")
        return tensor

    def take_groups(self, config: dict[str, Any], bits: int) -> tuple[int, Tensor, Tensor]:
        """The group size, scales and packed zero points, which GPTQ and AWQ store alike."""
        size = config.get("group_size", 128)
        if type(size) is not int or not (is_size(size) or size == -1):
            raise CheckpointError(f"its quantization has group_size {size!r}, not -1 or a size")
        groups, rows = 1 if size == -1 else divided_up(self.in_features, size), self.out_features
        zeros = self.take("qzeros", (groups, divided_up(rows * bits, WORD_BITS)), torch.int32)
        return size, self.take("scales", (groups, rows), *FLOATS).t(), zeros

    def error(self, part: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.name}.{part} {problem}")


def setting(config: dict[str, object], name: str, allowed: Sequence[object]) -> object:
    """The first of the allowed values is the default."""
    value = config.get(name)
    value = allowed[0] if value is None else value.lower() if isinstance(value, str) else value
    if value not in allowed:
        choices = " and ".join(map(repr, allowed))
        raise CheckpointError(f"its quantization has {name} {value!r}, and we read only {choices}")
    return value


def is_size(value: object) -> bool:
    return type(value) is int and 0 < value <= _LARGEST_SIZE


def divided_up(count: int, size: int) -> int:
    return -(-count // size)


def unpack(words: Tensor, bits: int) -> Tensor:
    """Each word of the last dimension as its fields, from the lowest bits up."""
    octets = reinterpreted(words, torch.uint8)
    return octets if bits == 8 else torch.stack((octets & 15, octets >> 4), -1).flatten(-2)


def pack(fields: Tensor, bits: int) -> Tensor:
    """The inverse, into int32."""
    if fields.shape[-1] % (WORD_BITS // bits):
        raise CheckpointError(f"a size of {fields.shape[-1]} does not fill whole 32-bit words")
    octets = fields if bits == 8 else fields[..., ::2] | fields[..., 1::2] << 4
    return reinterpreted(octets, torch.int32)


def reinterpreted(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Each row's bytes as another type."""
    return matrix.contiguous().flatten().view(dtype).view(len(matrix), -1)
