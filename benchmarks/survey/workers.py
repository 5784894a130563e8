"""Runs cases in other processes, so that one that crashes or hangs takes no other with it."""

import faulthandler
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from queue import SimpleQueue

import torch

from benchmarks.survey.case import Case, Outcome, run_case

MOST_SECONDS = 900


def run_in_workers(
    rows: Sequence[Sequence[Case]], device: str, jobs: int
) -> Iterator[tuple[Case, Outcome]]:
    """As they finish. A row's first case is the one without checkpointing."""
    waiting = iter(rows)
    finished: SimpleQueue[tuple[Case, Outcome]] = SimpleQueue()

    def serve() -> None:
        worker = _worker()
        for row in waiting:
            plain = None
            for case in row:
                outcome = Outcome()
                try:
                    outcome = worker.submit(_run, case, device, plain).result()
                except Exception as error:
                    outcome.fail("crashes", repr(error))
                    worker.shutdown()
                    worker = _worker()
                finished.put((case, outcome))
                plain = plain or outcome
        worker.shutdown()

    threads = [threading.Thread(target=serve, daemon=True) for _ in range(jobs)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(sum(map(len, rows))):
            yield finished.get()
        for thread in threads:
            thread.join()
    finally:
        for child in multiprocessing.active_children():
            child.kill()


def _worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare)


def _prepare() -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.enable()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or the profiler announces every start.
    torch.set_num_threads(1)


def _run(case: Case, device: str, plain: Outcome | None) -> Outcome:
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
    outcome = run_case(case, device, plain)
    faulthandler.cancel_dump_traceback_later()
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:  # After an illegal access, a GPU refuses this process everything.
        print(f"{case}: {outcome.failures}", flush=True)
        os._exit(1)
    torch.compiler.reset()
    return outcome
