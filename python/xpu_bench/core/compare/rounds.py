"""Times the modes in alternating rounds, so that a drifting machine slows them all alike."""

import contextlib
import time
from collections.abc import Iterator

from xpu_bench.core.compare.process import ModeFailedError, ModeProcess
from xpu_bench.core.compare.results import ModeResult
from xpu_bench.core.console import console, progress_bar
from xpu_bench.core.options import CompareOptions, RunOptions, WorkloadOptions

TURN_SECONDS = 0.5
MOST_STEPS_IN_A_TURN = 50


class Rounds:
    def __init__(
        self, model: WorkloadOptions, run: RunOptions, options: CompareOptions, errors: bool
    ) -> None:
        """With `errors`, each mode's gradients are also held against fp64."""
        self._model, self._run, self._options, self._errors = model, run, options, errors
        self._processes: dict[str, ModeProcess] = {}
        self._slowest_warm_step = 0.0
        # One count for every mode, so that all train on the same batches and end at the same loss.
        self._steps_in_a_turn = options.steps

    def measure(self, group: list[ModeResult]) -> None:
        """Fill in the results of modes that fit in memory together."""
        try:
            for result in group:
                console.print(f"Starting {result.mode.name}...")
                self._start(result)
            self._take_turns(group)
            for result in _still_running(group):
                with self._turn(result) as process:
                    result.peak_memory_bytes = process.request("peak_memory")
                    if self._errors:
                        result.gradient_error = process.request("gradient_error")
        finally:
            while self._processes:
                self._processes.popitem()[1].close()

    def _start(self, result: ModeResult) -> None:
        launched = time.perf_counter()
        self._processes[result.mode.name] = ModeProcess()
        with self._turn(result) as process:
            result.kernels = process.request("start", self._model, self._run, result.mode)
            result.startup_seconds = time.perf_counter() - launched
            if steps := process.request("steps", self._options.warmup_steps - 1):
                self._slowest_warm_step = max(self._slowest_warm_step, steps[-1].seconds)

    def _take_turns(self, group: list[ModeResult]) -> None:
        if self._steps_in_a_turn is None:
            fitting = int(TURN_SECONDS / (self._slowest_warm_step or TURN_SECONDS))
            self._steps_in_a_turn = max(1, min(fitting, MOST_STEPS_IN_A_TURN))
        rounds = self._options.rounds
        with progress_bar() as progress:
            bar = progress.add_task("rounds", total=rounds)
            for index in range(rounds):
                # Each round starts with another mode, so that none always has the same place.
                first = index % len(group)
                for result in _still_running(group[first:] + group[:first]):
                    with self._turn(result) as process:
                        steps = process.request("steps", self._steps_in_a_turn)
                        result.rounds.append([step.seconds for step in steps])
                        result.last_loss = steps[-1].loss
                progress.update(bar, advance=1, refresh=True)
                if progress.disable:
                    console.print(f"Round {index + 1} of {rounds} done.")

    @contextlib.contextmanager
    def _turn(self, result: ModeResult) -> Iterator[ModeProcess]:
        """Give one mode the machine. If it fails, note why and let the others go on."""
        process = self._processes[result.mode.name]
        try:
            yield process
            process.wait_until_idle()
        except ModeFailedError as error:
            result.failure = str(error)
            self._processes.pop(result.mode.name).close()


def _still_running(group: list[ModeResult]) -> list[ModeResult]:
    return [result for result in group if result.failure is None]
