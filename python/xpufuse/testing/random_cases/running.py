"""Runs one case, says what computed it, and judges it."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple

import torch

from xpufuse.recording import Call, record
from xpufuse.runtime.backends import backend_for
from xpufuse.runtime.backends.cpu import CpuBackend
from xpufuse.runtime.torch_internals import set_deterministic
from xpufuse.testing.conformance.check import Target, kernels_only, require
from xpufuse.testing.conformance.harness import floor_for
from xpufuse.testing.conformance.tolerance import Results
from xpufuse.testing.random_cases.case import Case
from xpufuse.testing.random_cases.dice import Dice
from xpufuse.testing.random_cases.families import case_for
from xpufuse.testing.random_cases.judging import draws_for, judge

# Our kernels alone, ours with PyTorch's product or some of its steps, or PyTorch alone.
Way = Literal["kernels", "mixed", "reference"]


class Outcome(NamedTuple):
    way: Way
    pooled: bool


def run_case(family: str, seed: int, target: Target) -> Outcome:
    """Whatever it raises has a note that describes the case, and says how to run it again."""
    threads = Dice(~seed).pick(1, 1, 2, 2, 3, 4, 7, 16, 33, 64)
    try:
        return run(case_for(family, seed), target, threads)
    except Exception as error:
        error.add_note(f"To run it again: {_command(family, seed, target)}")
        raise


def run(case: Case, target: Target, threads: int = 1) -> Outcome:
    calls: list[Call] = []

    def compare(draw: int) -> Results:
        return case.compare(target, draw, _watching(target, threads, calls))

    try:
        with kernels_only(), _threads(1):
            first = compare(0)
            draws = draws_for([exact.numel() for _, _, exact in first.values()])
            others = map(compare, range(1, draws))
            judge([first, *others], case.nearby_errors(target), floor_for(calls))
            return Outcome(_way(target, calls), pooled=draws > 1)
    except Exception as error:
        ran = "; ".join(dict.fromkeys(map(str, calls)))
        error.add_note(f"On {threads} threads: {case}\nRan {ran}")
        raise


def run_family(name: str, target: Target, count: int) -> None:
    """A few cases of one family, of which PyTorch must not have done most."""
    # With the same seeds, all families would have the same thread counts and the same large cases.
    first = zlib.crc32(name.encode()) % 100
    ways = [run_case(name, seed, target).way for seed in range(first, first + count)]
    require(2 * ways.count("reference") < count, f"the cases ran as {', '.join(ways)}")


def _way(target: Target, calls: Sequence[Call]) -> Way:
    require(calls, "no call was recorded")
    others = {call.backend for call in calls} - {target.backend, "torch"}
    require(not others, f"expected {target.backend} but ran {others}")
    if all(call.backend == "torch" for call in calls):
        return "reference"
    borrowed = ("vendor", "dequantized", "reference")
    return "mixed" if any(call.implementation.startswith(borrowed) for call in calls) else "kernels"


@contextmanager
def _watching(target: Target, threads: int, calls: list[Call]) -> Iterator[None]:
    with _stale_memory(target), _threads(threads), record() as seen:
        yield
    calls += seen


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _stale_memory(target: Target) -> Iterator[None]:
    """Fresh tensors and the CPU's workspace hold NaN, which shows if they are read."""
    if isinstance(backend := backend_for(target.device_type), CpuBackend):
        backend.empty(torch.empty(0), (1 << 19,), (1,)).fill_(torch.nan)
    before = torch.are_deterministic_algorithms_enabled()
    # On a GPU, this mode would refuse some of PyTorch's operators.
    set_deterministic(before or target.device_type == "cpu")
    try:
        yield
    finally:
        set_deterministic(before)


def _command(family: str, seed: int, target: Target) -> str:
    backend = backend_for(target.device_type)
    setting = f"XPUFUSE_CPU_ISA={backend.detail} " if isinstance(backend, CpuBackend) else ""
    if target == Target("cpu", "sycl"):
        setting = "XPUFUSE_BACKEND=sycl "
    options = f"--device {target.device} --family {family} --first {seed} --count 1"
    return f"{setting}python -m {__package__} {options}"
