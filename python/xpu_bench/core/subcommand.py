"""Runs another `xpu-bench` command in a process of its own, which this one outlives."""

import contextlib
import json
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from xpu_bench.core.child import PYTHON, Child, describe_ending
from xpu_bench.core.console import console

SECONDS_TO_SAVE = 15


@dataclass
class Outcome:
    exit_status: int | None = None  # None if it was stopped
    interrupted: bool = False
    lines: list[str] = field(default_factory=list)
    results: dict[str, Any] | None = None  # what it wrote for --json

    @property
    def error(self) -> str | None:
        if self.interrupted or self.exit_status == 0:
            return None
        if self.exit_status is None:
            return "it took longer than --timeout"
        for line in reversed(self.lines):
            if line.startswith("error: "):
                return line.removeprefix("error: ")
        # Python ends with 1 after a traceback, whose last line names the error.
        last_words = self.lines[-1:] if self.exit_status == 1 else []
        return ": ".join([describe_ending(self.exit_status), *last_words])


def run_subcommand(arguments: Sequence[str], seconds: float | None) -> Outcome:
    """Shows its output as it comes. After Ctrl-C or `seconds`, it may save its results so far."""
    outcome = Outcome()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results.json")
        command = [*PYTHON, "-m", "xpu_bench.cli", *arguments, "--json", str(path)]
        child = Child(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        # In a thread, as a process that is stuck in a driver would hold the pipe open.
        relay = threading.Thread(target=_relay, args=(child.stdout, path, outcome), daemon=True)
        with contextlib.closing(child):
            try:
                relay.start()
                outcome.exit_status = child.wait(seconds)
            except (KeyboardInterrupt, subprocess.TimeoutExpired) as reason:
                outcome.interrupted = isinstance(reason, KeyboardInterrupt)
                child.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(SECONDS_TO_SAVE)
        relay.join(1)
        if path.exists():
            outcome.results = json.loads(path.read_bytes())
    return outcome


def _relay(output: IO[bytes], results: Path, outcome: Outcome) -> None:
    with output:
        for raw in output:
            line = raw.decode(errors="replace").rstrip()
            if line != f"Wrote {results}":
                outcome.lines.append(line)
                console.print(line)
