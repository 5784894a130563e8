"""What xpufuse really ran in a step."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

import xpufuse
from xpu_bench.core.console import console
from xpufuse.capture.reports.explanation import Observer
from xpufuse.capture.running import graphs_run_by
from xpufuse.recording import Call


@dataclass
class Ran:
    kernels: list[dict[str, Any]] = field(default_factory=list)
    # Only those that reached a kernel: one that every kernel declined ran in PyTorch, unfused.
    patterns: dict[str, int] = field(default_factory=dict)


@contextlib.contextmanager
def watching(model: nn.Module) -> Iterator[Ran]:
    """The result is filled in when the block ends."""
    ran, observer = Ran(), Observer(model)
    with graphs_run_by(observer), xpufuse.record() as calls:
        yield ran
    ran.kernels = count_kernels(calls)
    in_kernels = (
        entry.pattern
        for entry in observer.explanation.fused
        if entry.calls and all(call.implementation != "reference" for call in entry.calls)
    )
    ran.patterns = dict(Counter(in_kernels))


def count_kernels(calls: list[Call]) -> list[dict[str, Any]]:
    counts = Counter((call.operator, call.backend, call.implementation) for call in calls)
    return [
        {"operator": operator, "backend": backend, "implementation": implementation, "calls": count}
        for (operator, backend, implementation), count in sorted(counts.items())
    ]


def print_ran(kernels: list[dict[str, Any]], patterns: dict[str, int]) -> None:
    if kernels:
        fused = ", ".join(f"{pattern} x{count}" for pattern, count in patterns.items())
        console.print(f"Fused:   {fused or 'no pattern reached a kernel'}")
    print_kernels(kernels)


def print_kernels(kernels: list[dict[str, Any]]) -> None:
    for index, kernel in enumerate(kernels):
        console.print(f"{'' if index else 'Kernels:':9}{describe_kernel(kernel)}")


def describe_kernel(kernel: dict[str, Any]) -> str:
    return "{operator}: {backend} {implementation} x{calls}".format(**kernel)
