import json
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from xpu_bench.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def report(self):
        """The results, of a run that was given `--json report.json`."""
        return json.loads(Path("report.json").read_text())

    @property
    def error_line(self):
        """The message of a run that failed in the way that it should."""
        assert self.status == 1
        (line,) = self.err.splitlines()
        assert line.startswith("error: ")
        return line


@pytest.fixture(autouse=True)
def _clean_surroundings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("USE_MYOPS", raising=False)
    # Tiny models gain nothing from threads, and crawl when those have to share cores.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def bench(capsys):
    """Runs a command line in this process."""

    def run(command):
        with pytest.raises(SystemExit) as stopped:
            main(shlex.split(command))
        return Outcome(stopped.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def bench_until_ctrl_c():
    """Runs a command line in a process of its own, and interrupts it when it prints `cue`."""

    def run(command, cue, how=signal.SIGINT):
        with subprocess.Popen(
            [sys.executable, "-u", "-m", "xpu_bench.cli", *shlex.split(command)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            # A shell's background jobs inherit an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as child:
            try:
                assert any(cue in line for line in child.stdout), child.stderr.read()
                child.send_signal(how)
                # The workers share standard error, so this also waits for them to end.
                out, err = child.communicate(timeout=60)
            finally:
                child.kill()
        return Outcome(child.returncode, out, err)

    return run
