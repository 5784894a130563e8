"""A named check, what it runs on, and how a file collects its own."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar
from unittest import SkipTest

import torch

from xpufuse.switches import check_finite, force_kernels, measure_kernels

Body = TypeVar("Body", bound=Callable[..., None])

# Test frameworks already take this one to mean a skip.
Skipped = SkipTest


@dataclass(frozen=True)
class Target:
    device: str
    backend: str  # As record() names it.

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]


@dataclass(frozen=True)
class Check:
    name: str  # As in "tensors/views/linear/transposed".
    body: Callable[..., None]
    arguments: tuple[Any, ...]
    slow: bool  # Takes seconds, and would show the same on every build of a back end's kernels.
    large: bool  # Needs 14 GB.

    def run(self, target: Target) -> None:
        with kernels_only():
            self.body(target, *self.arguments)


@dataclass
class Section:
    name: str
    checks: list[Check] = field(default_factory=list)
    # Rows for the docs' table of what runs: a label, and a large call on tensors from new(*sizes).
    support: dict[str, Callable[[Callable[..., torch.Tensor]], object]] = field(
        default_factory=dict
    )

    def check(
        self, *axes: Mapping[str, Any], slow: bool = False, large: bool = False
    ) -> Callable[[Body], Body]:
        """Adds body(target, *values) for each way to take one named value from every axis."""

        def add(body: Body) -> Body:
            for case in itertools.product(*(axis.items() for axis in axes)):
                name = "/".join([self.name, body.__name__, *(label for label, _ in case)])
                values = tuple(value for _, value in case)
                self.checks.append(Check(name, body, values, slow, large))
            return body

        return add


def named(*values: Any) -> dict[str, Any]:
    """An axis of functions, dtypes or plain values, under their own names."""
    names = (getattr(value, "__name__", str(value)) for value in values)
    labels = (name.removeprefix("torch.").lstrip("_").lower() for name in names)
    return dict(zip(labels, values, strict=True))


def require(condition: object, message: str) -> None:
    """An assertion that `python -O` does not remove."""
    if not condition:
        raise AssertionError(message)


@contextmanager
def kernels_only() -> Iterator[None]:
    """Neither a size threshold nor the fallback may put PyTorch's result in a kernel's place."""
    with (
        force_kernels(),
        measure_kernels(False),
        check_finite(False),
        _repeatable_onednn(),
        exact_cudnn(),
    ):
        yield


@contextmanager
def _repeatable_onednn() -> Iterator[None]:
    """Checks compare runs bit for bit, and on a GPU oneDNN may otherwise sum with atomics."""
    onednn: Any = torch.backends.mkldnn
    before, onednn.deterministic = onednn.deterministic, True
    try:
        yield
    finally:
        onednn.deterministic = before


def exact_cudnn() -> AbstractContextManager[None]:
    """By default cuDNN uses TF32, which would lower the bar, and sums in no fixed order."""
    return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
