import functools
import importlib
import itertools
import json
import os
import shlex
import signal
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import typer

from xpu_bench.cli import main
from xpu_bench.compare import command
from xpu_bench.compare.machine import Machine
from xpu_bench.compare.results import Start
from xpu_bench.core.kernels import Ran
from xpu_bench.core.trainer import Timing
from xpu_bench.core.workers import team
from xpu_bench.core.workers.process import WorkerFailedError
from xpufuse.runtime.collector import paused_collector

FACTORY = """
import torch
from torch import nn

def factory(batch_size):
    model = nn.Sequential({layers})
    inputs, labels = torch.randn(batch_size, 6), torch.arange(batch_size) % 3
    {change}
    return model, inputs, labels, nn.CrossEntropyLoss()
"""
module_numbers = itertools.count()
# Typer builds every command anew for each command line, which takes longer than most tests.
built_once = functools.cache(typer.main.get_command)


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
    monkeypatch.setattr(sys, "path", [*sys.path])  # `module:factory` adds to it
    # Tiny models gain nothing from threads, and crawl when those have to share cores.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    yield
    signal.signal(signal.SIGINT, handler)
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def without_collector(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(
        "import atexit, gc; gc.disable(); atexit.register(gc.freeze)"
    )
    return folder


@pytest.fixture(autouse=True)
def _collect_no_garbage(without_collector, monkeypatch):
    """Python's collector takes a third of the time of importing and tracing, in children too."""
    monkeypatch.setenv("PYTHONPATH", str(without_collector), prepend=os.pathsep)
    with paused_collector():
        yield


@pytest.fixture
def bench(capsys, monkeypatch):
    """Runs a command line in this process."""
    monkeypatch.setattr(typer.main, "get_command", built_once)

    def run(command):
        with pytest.raises(SystemExit) as stopped:
            main(shlex.split(command))
        return Outcome(stopped.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def scripted(monkeypatch):
    """Stands in for the workers, with step times that the test chooses."""

    class ScriptedProcess:
        seconds = {"eager": 0.4, "tuned": 0.2, "compiled": 0.3, "fused": 0.1}  # noqa: RUF012
        seconds["step_in_backward"] = 0.05
        turns = []  # noqa: RUF012
        counts = []  # noqa: RUF012
        events = []  # noqa: RUF012
        busy = None

        def __init__(self, module):
            pass

        def send(self, method, model, run, mode, lock_path):
            self.mode = mode.name
            self.events.append("launched")

        def receive(self):
            if self.mode not in self.seconds:
                raise WorkerFailedError("no [compiler]")
            self.events.append("started")
            return Start(12.3, 20.0)

        def request(self, method, *arguments):
            self.events.append(method)
            seconds = self.seconds[self.mode]
            if method == "warm_up":
                return [seconds] * arguments[0]
            if method == "steps":
                self.turns.append(self.mode)
                self.counts.append(arguments[0])
                return Timing([1.0] * arguments[0], seconds, seconds)
            return {"peak_memory": 10**9, "busy_seconds": self.busy, "watch": Ran()}[method]

        def wait_until_idle(self):
            pass

        def close(self):
            pass

    monkeypatch.setattr(command, "host_can_start", lambda count: False)
    monkeypatch.setattr(team, "WorkerProcess", ScriptedProcess)
    monkeypatch.setattr(command, "measure_machine", lambda *_: Machine(1e6, "a test's", 1e6))
    monkeypatch.setattr(command, "release_memory", lambda device: None)
    return ScriptedProcess


@pytest.fixture
def local(monkeypatch):
    """Runs the workers of `generate` in this process."""
    from xpu_bench.generate.worker import Worker  # needs transformers

    class LocalProcess:
        turns = []  # noqa: RUF012
        faults = {}  # noqa: RUF012

        def __init__(self, module):
            self.worker = Worker()

        def send(self, method, options, row, prompt):
            self.row, self.receive = row, lambda: self.worker.start(options, row, prompt)

        def request(self, method, *arguments):
            if method == "generate":
                self.turns.append(self.row)
                if fault := self.faults.get((self.row, self.turns.count(self.row))):
                    raise fault
            return getattr(self.worker, method)(*arguments)

        def wait_until_idle(self):
            pass

        def close(self):
            pass

    monkeypatch.setattr(team, "WorkerProcess", LocalProcess)
    monkeypatch.setattr("xpu_bench.generate.worker.release_memory", lambda device: None)
    return LocalProcess


@pytest.fixture
def config_folder():
    def write(config):
        Path("tiny").mkdir()
        Path("tiny/config.json").write_text(json.dumps(config))
        return "tiny"

    return write


@pytest.fixture
def own_model():
    """Writes a factory of a network from 6 features to 3 classes, and returns its name."""

    def write(layers, change=""):
        module = f"own_model_{next(module_numbers)}"
        Path(f"{module}.py").write_text(FACTORY.format(layers=layers, change=change))
        importlib.invalidate_caches()
        return f"{module}:factory"

    return write


@pytest.fixture
def tiny_llama(config_folder):
    """A folder with no weights, whose tokenizer knows the words w0 to w29."""
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "attention_dropout": 0.1}
    folder = config_folder({"model_type": "llama", "initializer_range": 0.2, **sizes, **heads})
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(30)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.fixture
def words():
    path = Path("words.txt")
    path.write_text(" ".join(f"w{n % 30}" for n in range(100)))
    return path
