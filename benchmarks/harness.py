"""Times two ways of doing the same work, in alternation, so that noise falls on both."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

SHORTEST_SAMPLE_SECONDS = 2e-3
FEWEST_ROUNDS = 3
FORMATS = {"NHWC": torch.channels_last, "NCHW": torch.contiguous_format}


class Case(NamedTuple):
    name: str
    ours: Callable[[], object]
    theirs: Callable[[], object]


class Timing(NamedTuple):
    ours: float
    theirs: float
    speedup: float


def passes(
    name: str,
    ours: Callable[..., Tensor],
    theirs: Callable[..., Tensor],
    inputs: Sequence[Tensor],
) -> Iterator[Case]:
    """The forward pass alone, then forward and backward with every gradient."""
    yield Case(f"{name}, forward", lambda: ours(*inputs), lambda: theirs(*inputs))

    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    grad = torch.randn_like(ours(*inputs))
    yield Case(
        f"{name}, training",
        lambda: torch.autograd.grad(ours(*leaves), leaves, grad),
        lambda: torch.autograd.grad(theirs(*leaves), leaves, grad),
    )


def measure(case: Case, device: str, seconds: float) -> Timing:
    """Median seconds a call, and the median of each round's own ratio."""
    synchronize = torch.get_device_module(device).synchronize

    def sample(work: Callable[[], object], calls: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        synchronize()
        return (time.perf_counter() - start) / calls

    case.ours(), case.theirs()
    calls = 1 + int(SHORTEST_SAMPLE_SECONDS / sample(case.ours, 1))
    rounds: list[tuple[float, float]] = []
    deadline = time.perf_counter() + seconds
    while len(rounds) < FEWEST_ROUNDS or time.perf_counter() < deadline:
        rounds.append((sample(case.ours, calls), sample(case.theirs, calls)))
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return Timing(ours, theirs, statistics.median(b / a for a, b in rounds))
