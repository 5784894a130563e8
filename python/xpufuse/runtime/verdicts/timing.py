"""Races a kernel against its rival. They take turns, and the best time of each counts."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch

from xpufuse.runtime.verdicts.verdict import Verdict

Run = Callable[[], object]

# A tie goes to our kernel, which mostly saves memory too.
TIE = 1.03
# So clear a result needs only two rounds.
CLEAR = 2.0
FEWEST_ROUNDS, MOST_ROUNDS = 5, 25
ENOUGH_SECONDS, MOST_SECONDS = 0.02, 0.4

_BALLAST_BYTES = 64 << 20
_MOST_BALLAST_PASSES = 200


def race(ours: Run, rival: Run, rivals_name: str, device: torch.device) -> Verdict:
    """Both have run before, so that neither compiles or plans now."""
    clock = clock_for(device)
    own = other = math.inf
    start = time.perf_counter()
    for rounds in range(1, MOST_ROUNDS + 1):
        own, other = min(own, clock(ours)), min(other, clock(rival))
        elapsed = time.perf_counter() - start
        is_clear = max(own, other) > CLEAR * min(own, other)
        is_enough = rounds >= FEWEST_ROUNDS or (rounds >= 2 and is_clear)
        if is_enough and elapsed > ENOUGH_SECONDS:
            break
        if elapsed > MOST_SECONDS and (rounds >= 2 or elapsed > 2 * MOST_SECONDS):
            break
    evidence = f"{own * 1e6:.0f} µs against {other * 1e6:.0f} µs for {rivals_name}"
    return Verdict("ours" if own <= TIE * other else "slower", evidence)


def clock_for(device: torch.device) -> Callable[[Run], float]:
    if device.type == "cpu":
        return host_seconds
    try:
        return _DeviceClock(device)
    except (NotImplementedError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
    # Early XPU builds of torch cannot time events.
    wait = torch.get_device_module(device.type).current_stream(device).synchronize

    def with_waits(run: Run) -> float:
        wait()
        return host_seconds(lambda: (run(), wait()))

    return with_waits


def host_seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


class _DeviceClock:
    """The device's time alone, which is what a replayed graph takes.

    Passes over a large buffer keep the device busy while the host queues the call. They also empty
    its cache, as a model's other layers would.
    """

    def __init__(self, device: torch.device) -> None:
        self._module: Any = torch.get_device_module(device.type)
        self._ballast = torch.zeros(_BALLAST_BYTES // 4, dtype=torch.float32, device=device)
        self._host: dict[Run, float] = {}
        self._pass = min(self._seconds(self._ballast.neg_, 2) for _ in range(2))

    def __call__(self, run: Run) -> float:
        passes = 2 + 2 * self._host.get(run, 1e-3) / max(self._pass, 1e-6)
        return self._seconds(run, int(min(passes, _MOST_BALLAST_PASSES)))

    def _seconds(self, run: Run, passes: int) -> float:
        start, end = (self._module.Event(enable_timing=True) for _ in range(2))
        for _ in range(passes):
            self._ballast.neg_()
        start.record()
        self._host[run] = min(host_seconds(run), self._host.get(run, math.inf))
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3
