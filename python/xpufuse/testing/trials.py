"""Tests of the trials, which any back end can run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from xpufuse import functional
from xpufuse.recording import record
from xpufuse.runtime.plans import forget_plans
from xpufuse.runtime.verdicts import judging, ledger, timing
from xpufuse.runtime.verdicts.verdict import Verdict
from xpufuse.switches import force_kernels, measure_kernels
from xpufuse.testing.conformance.check import Target, require
from xpufuse.testing.faults import Fault, inject_fault
from xpufuse.testing.random_cases.families import case_for


@contextmanager
def new_process(cache: Path) -> Iterator[None]:
    """Measures, and knows only the verdicts that are in that folder."""
    forget_plans()
    ledger.budget.renew()
    try:
        with (
            mock.patch.dict(os.environ, XPUFUSE_CACHE_DIR=str(cache)),
            mock.patch.dict(ledger.known, clear=True),
            mock.patch.object(ledger, "DEFAULT_SECONDS", 1e4),
            force_kernels(False),
            measure_kernels(),
        ):
            yield
    finally:
        forget_plans()


@contextmanager
def all_tied() -> Iterator[None]:
    """Every race runs once, and ends in a tie."""

    def clock(run: timing.Run) -> float:
        run()
        return 1e-3

    with mock.patch.multiple(timing, clock_for=lambda _: clock, MOST_ROUNDS=1):
        yield


@contextmanager
def all_offered() -> Iterator[None]:
    """No plan's objection stands in the way of a trial."""

    def review(*given: Any) -> str | None:
        return judging.review(*given[:5], None, given[6])  # type: ignore[call-arg]

    with mock.patch("xpufuse.runtime.choice.review", review):
        yield


def verdicts() -> dict[str, Verdict]:
    return {problem: verdict for (_, problem), verdict in ledger.known.items()}


def check_healthy(target: Target, family: str, seeds: range) -> None:
    """The trials of a family's random cases all end, and find no fault."""
    before = set(verdicts())
    with all_tied(), all_offered():
        for seed in seeds:
            case_for(family, seed).compare(target, 0, nullcontext())
    new = {name: each for name, each in verdicts().items() if name not in before}
    faults = [f"{name}: {each.objection}" for name, each in new.items() if each.objection]
    require(not faults, "\n".join(faults))


def check_spoiled(target: Target, kernel: str, fault: Fault, outcome: str) -> None:
    """A linear layer with that fault goes to the next implementation, though its data are zeros."""
    x, weight = (torch.zeros(256, 256, device=target.device, requires_grad=True) for _ in range(2))
    with (
        inject_fault(kernel, target.device_type, fault),
        measure_kernels(),
        all_offered(),
        record() as calls,
    ):
        functional.linear(x, weight, activation="gelu").sum().backward()
    require(len(calls) <= 2, f"the trial's own calls were heard: {calls}")
    reason = calls[0].declined.get("fused", "it was not declined")
    require(reason.startswith(f"it is {outcome} on this device"), reason)
    require(any("vendor+epilogue" in each for each in verdicts()), "the next had no trial")
