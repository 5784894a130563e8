"""Finds the verdict on a class of problem: in memory, on disk, or by holding its trial.

A verdict never changes within a process, so plans, device graphs and a checkpoint's two passes all
find the same one.
"""

import os
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from xpufuse.errors import FallbackWarning
from xpufuse.runtime.backends import Backend, device_graphs, loaded
from xpufuse.runtime.backends.base import Hardware
from xpufuse.runtime.recorder import setting
from xpufuse.runtime.verdicts import in_trial
from xpufuse.runtime.verdicts.store import Store
from xpufuse.runtime.verdicts.verdict import Verdict
from xpufuse.switches import switches

# Its argument says whether to time the kernel, or only to check it on a small problem.
Trial = Callable[[bool], Verdict]

# The rest of a step's 10 s is for the trial that is under way by then, and for the optimizer's.
DEFAULT_SECONDS = 7.0
# Without an optimizer of ours, a step is taken to be over after this long with no new class.
QUIET_SECONDS = 30.0

DETERMINISTIC = Verdict("unmeasured", "nothing is timed under deterministic algorithms")
CAPTURING = Verdict("unmeasured", "nothing is timed while a device graph is captured")
PART = Verdict("unmeasured", "it is part of another kernel's trial")
LATE = Verdict("unmeasured", "the step's time for trials was spent")
_OUT_OF_TIME = (
    "xpufuse: there was no time to try every kernel on this device, so PyTorch runs in place of "
    "the rest. Run once with XPUFUSE_MEASURE_SECONDS=600 to try them all"
)


class Budget:
    """The time that the present step has spent on trials."""

    def __init__(self) -> None:
        self.spent = self.total = self._latest = 0.0

    @property
    def allowance(self) -> float:
        given = os.environ.get("XPUFUSE_MEASURE_SECONDS") or DEFAULT_SECONDS
        try:
            return float(given)
        except ValueError:
            raise ValueError(f"XPUFUSE_MEASURE_SECONDS is {given!r}, not a number") from None

    def has_time(self) -> bool:
        now = time.monotonic()
        if now - self._latest > QUIET_SECONDS:
            self.renew()
        self._latest = now
        return self.spent < self.allowance

    def charge(self, start: float) -> None:
        self._latest = time.monotonic()
        self.spent += self._latest - start
        self.total += self._latest - start

    def renew(self) -> None:
        self.spent = 0.0


budget = Budget()
known: dict[tuple[Hardware, str], Verdict] = {}
# One trial at a time, or they would disturb each other's timings.
_lock = threading.Lock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def is_measuring(backend: Backend, like: Tensor) -> bool:
    """Whether kernels need a verdict on that tensor's device."""
    if switches.force_kernels or switches.measure_none:
        return False
    return switches.measure_all or not backend.hardware(like).is_measured


def is_capturing(like: Tensor) -> bool:
    """A plan that is made in a capture holds only in one."""
    return not like.is_cpu and device_graphs.is_capturing() and setting(device_graphs.is_capturing)


def find(backend: Backend, like: Tensor, problem: str) -> Verdict | None:
    """One that needs no trial."""
    hardware = backend.hardware(like)
    if verdict := known.get((hardware, problem)):
        return verdict
    stored = Store(backend.name, hardware).read(problem)
    if stored is None or (stored.outcome == "unmeasured" and stored.allowance < budget.allowance):
        return None
    return known.setdefault((hardware, problem), stored)


def verdict_on(
    backend: Backend,
    like: Tensor,
    problem: str,
    trial: Trial,
    has_rival: bool = True,
    is_brief: bool = False,
) -> Verdict:
    """Without a usable rival, a kernel that cannot be timed is still checked, and runs if right.

    A brief trial is held even when the step's time is spent.
    """
    if is_deterministic := setting(torch.are_deterministic_algorithms_enabled):
        # Not even a stored timing counts, so the results do not depend on what the cache holds.
        if has_rival:
            return DETERMINISTIC
        problem += ", untimed"
    if verdict := find(backend, like, problem):
        return verdict
    hardware, is_part = backend.hardware(like), in_trial.get()
    if is_part and has_rival and setting(in_trial.get):
        return PART
    if is_capturing(like):
        if not has_rival:
            return Verdict("ours", "nothing else can run in a capture")
        return known.setdefault((hardware, problem), CAPTURING)

    # The trial of an operator that is part of another's is within that one's lock and time.
    with ExitStack() as stack:
        if not is_part:
            stack.enter_context(_lock)
        if verdict := find(backend, like, problem):
            return verdict
        store = Store(backend.name, hardware)
        reopened, is_timed = store.read(problem), is_part or is_brief or budget.has_time()
        if not is_part:
            stack.callback(budget.charge, time.monotonic())
        verdict = LATE
        if is_timed or not has_rival:
            verdict = _apart(trial, is_timed and not is_deterministic, like.device)
            backend.empty_cache()
        if reopened and reopened.outcome != "unmeasured":
            reopened = None  # Another process has just written it.
        is_late = verdict is LATE
        verdict = store.settle(problem, verdict._replace(allowance=budget.allowance), reopened)
        verdict = known.setdefault((hardware, problem), verdict)
    if is_late and verdict.outcome == "unmeasured":
        # Python shows this once.
        warnings.warn(_OUT_OF_TIME, FallbackWarning, stacklevel=1)
    return verdict


def summarize(device_type: str) -> dict[str, Any]:
    """What is on disk for the current device of a type that has a back end, as plain data."""
    backend, like = loaded[device_type], torch.empty(1, device=device_type)
    assert isinstance(backend, Backend)
    store = Store(backend.name, backend.hardware(like))
    classes = [{"problem": problem, **verdict._asdict()} for problem, verdict in store.entries()]
    folder = store.folder and str(store.folder)
    return {"measuring": is_measuring(backend, like), "folder": folder, "classes": classes}


def _apart(trial: Trial, is_timed: bool, device: torch.device) -> Verdict:
    """On a new thread, which has none of the caller's modes, hooks, autocast or profiler.

    A lasting thread would keep a second OpenMP team, for which the first would spin less.
    """
    module: Any = torch.get_device_module(device.type)
    stream = None if device.type == "cpu" else module.current_stream(device)

    def run() -> Verdict:
        in_trial.set(True)
        with ExitStack() as stack:
            if stream is not None:
                stack.enter_context(module.device(device))
                stack.enter_context(module.stream(stream))
                stream.synchronize()  # Which also gives this thread the device's context.
            # Autograd's own thread for the device may be the one that is waiting for us.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            return trial(is_timed)

    try:
        with ThreadPoolExecutor(1, "xpufuse-trial") as pool:
            return pool.submit(run).result()
    except Exception as error:
        message = str(error).strip().partition("\n")[0][:200]
        return Verdict("unmeasured", f"its trial raised {type(error).__name__}: {message}")
