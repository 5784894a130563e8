"""The process that trains in one mode. It does nothing between requests."""

import math
import os
import pickle
import sys
from typing import Any

import torch

import xpufuse
from xpu_bench.core.compare.error import gradient_error
from xpu_bench.core.devices import peak_memory, release_memory
from xpu_bench.core.errors import BenchError, one_line
from xpu_bench.core.modes import Mode
from xpu_bench.core.options import RunOptions, WorkloadOptions
from xpu_bench.core.summary import count_kernels
from xpu_bench.core.trainer import Step, Trainer


class Worker:
    """Each public method is a request that `ModeProcess` can make."""

    def start(self, model: WorkloadOptions, run: RunOptions, mode: Mode) -> list[dict[str, Any]]:
        """Build the model and take its first step. Returns the xpufuse kernels that ran."""
        self._trainer = Trainer(model.load(run), mode)
        self._steps_taken = 0
        with xpufuse.record() as calls:
            self.steps(1)
        if mode.compiled:
            _require_captured_graph()
        if mode.cuda_graph:
            self._trainer.capture(self._trainer.batch(0))
        return count_kernels(calls)

    def steps(self, count: int) -> list[Step]:
        return [self._step() for _ in range(count)]

    def peak_memory(self) -> int:
        """Over a step of its own, as watching the memory would slow a timed one."""
        self._trainer.stop_replaying()  # the allocator sees nothing of a replay
        return peak_memory(self._trainer.device, self._step)

    def gradient_error(self) -> float | None:
        """None if the device has no room for the model in fp64."""
        try:
            return gradient_error(self._trainer, self._trainer.batch(self._steps_taken))
        except torch.OutOfMemoryError:
            return None
        finally:
            release_memory(self._trainer.device)

    def _step(self) -> Step:
        step = self._trainer.step(self._trainer.batch(self._steps_taken))
        if not math.isfinite(step.loss):
            raise BenchError(f"the loss is {step.loss} after {self._steps_taken} steps")
        self._steps_taken += 1
        return step


def _require_captured_graph() -> None:
    from torch._dynamo.utils import counters

    # The environment can turn torch.compile into a function that silently does nothing.
    if not counters["stats"]["unique_graphs"]:
        raise BenchError("torch.compile captured no graph")


def serve() -> None:
    """Answer pickled requests from standard input until the parent closes it."""
    # Replies keep standard output to themselves; whatever a library prints goes to standard error.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    worker = Worker()
    reply: tuple[object, str | None]  # a result, or why there is none
    try:
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            try:
                reply = getattr(worker, method)(*arguments), None
            except Exception as error:  # whatever stops this mode, the others go on
                reply = None, one_line(error)
            pickle.dump(reply, replies)
            replies.flush()
    except (EOFError, BrokenPipeError):
        return


if __name__ == "__main__":
    serve()
