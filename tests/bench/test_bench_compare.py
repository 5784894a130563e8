import signal
import time

import psutil
import pytest
import torch
from PIL import Image

import xpufuse
from xpu_bench.core.compare import command, rounds
from xpu_bench.core.compare.machine import Machine
from xpu_bench.core.compare.process import ModeFailedError, ModeProcess
from xpu_bench.core.devices import peak_memory
from xpu_bench.core.trainer import Step
from xpufuse.testing import inject_fault

COMPARE = (
    "compare mlp --device cpu --threads 1 --in-dim 24 --hidden 32 --layers 3 --out-dim 5 "
    "--batch-size 16 --json report.json"
)


@pytest.fixture
def scripted(monkeypatch):
    """Stands in for the workers, with step times that the test chooses."""

    class ScriptedProcess:
        seconds = {"eager": 0.4, "tuned": 0.2, "compiled": 0.3, "fused": 0.1}  # noqa: RUF012
        turns = []  # noqa: RUF012

        def request(self, method, *arguments):
            if method == "start":
                self.mode = arguments[-1].name
            if self.mode not in self.seconds:
                raise ModeFailedError("no [compiler]")
            if method == "steps":
                self.turns.append(self.mode)
                return [Step(1.0, self.seconds[self.mode])] * arguments[0]
            return {"start": [], "peak_memory": 10**9}[method]

        def wait_until_idle(self):
            pass

        def close(self):
            pass

    monkeypatch.setattr(rounds, "ModeProcess", ScriptedProcess)
    monkeypatch.setattr(command, "measure_machine", lambda *_: Machine(1e6, "a test's", 1e6))
    return ScriptedProcess


def test_real_processes_end_to_end(bench, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    children = psutil.Process().children()
    outcome = bench(f"{COMPARE} --modes tuned,compiled,fused --rounds 2 --steps 3 --plot out.png")
    assert outcome.status == 0
    assert psutil.Process().children() == children

    tuned, compiled, fused = outcome.report["modes"].values()
    assert compiled["failure"] and "cannot run" in outcome.out
    assert fused["kernels"] and not tuned["kernels"]
    assert fused["last_loss"] == pytest.approx(tuned["last_loss"], rel=1e-4)
    for mode in (tuned, fused):
        assert [len(steps) for steps in mode["rounds"]] == [3, 3]
        assert mode["peak_memory_bytes"] > 10**7
    assert [check["passed"] for check in outcome.report["gradients"]["fused"]] == [True] * 8
    with Image.open("out.png") as plot:
        assert plot.format == "PNG"


def test_the_ratio_is_to_the_fastest_stock_mode(bench, scripted):
    outcome = bench(COMPARE)
    report = outcome.report
    assert "2.00x the speed of the fastest stock mode (tuned)" in outcome.out
    assert report["modes"]["eager"]["speedup"] == pytest.approx(0.5)
    cost = report["cost"]
    assert report["modes"]["fused"]["share_of_peak"] == pytest.approx(cost["flops"] / 0.1 / 1e6)
    work = cost["flops"] + cost["optimizer_traffic_bytes"]
    assert report["limit_seconds"] == pytest.approx(work / 1e6)


def test_modes_alternate(bench, scripted):
    bench(f"{COMPARE} --modes eager,fused --rounds 3")
    assert scripted.turns[2:] == ["eager", "fused", "fused", "eager", "eager", "fused"]


def test_modes_that_do_not_fit_together_run_in_groups(bench, scripted, monkeypatch):
    monkeypatch.setattr(command, "available_memory", lambda device: 2.5 * command.PROCESS_BYTES)
    outcome = bench(COMPARE)
    assert outcome.report["groups"] == [["fused", "tuned"], ["eager", "compiled"]]
    assert "2 of the 4 modes at a time" in outcome.out
    assert (
        len({str(list(map(len, mode["rounds"]))) for mode in outcome.report["modes"].values()}) == 1
    )


def test_a_peer_that_cannot_run_is_shown_as_such(bench, scripted):
    del scripted.seconds["tuned"]
    outcome = bench(COMPARE)
    assert outcome.status == 0
    assert "tuned could not run: no [compiler]" in outcome.out
    assert outcome.report["fastest_stock"] == "compiled"


def test_the_fused_mode_failing_is_an_error(bench, scripted):
    del scripted.seconds["fused"]
    assert "the fused mode could not run" in bench(COMPARE).error_line


def test_wrong_gradients_mean_no_speedup(bench, scripted):
    with xpufuse.force_kernels(), inject_fault("linear"):
        outcome = bench(COMPARE)
    assert "gradients disagree" in outcome.error_line
    assert "speed" not in outcome.out
    assert scripted.turns == []
    assert outcome.report["status"] == "failed"
    assert outcome.report["modes"]["fused"]["speedup"] is None


def test_a_killed_worker_is_reported():
    process = ModeProcess()
    process._child.kill()
    with pytest.raises(ModeFailedError, match="lack of memory"):
        process.request("steps", 1)
    process.close()


def test_peak_memory_sees_the_work_and_not_what_came_before():
    def hold(megabytes):
        block = torch.ones(megabytes << 20, dtype=torch.uint8)
        time.sleep(0.2)
        return block.numel()

    cpu = torch.device("cpu")
    large, small = (peak_memory(cpu, lambda size=size: hold(size)) for size in (300, 100))
    assert large - small == pytest.approx(200 << 20, rel=0.2)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_keeps_the_finished_rounds(bench_until_ctrl_c, how):
    outcome = bench_until_ctrl_c(f"{COMPARE} --modes eager --rounds 100000", "Round 2 of", how)
    assert outcome.status == 130
    assert "Traceback" not in outcome.err
    assert "Step ms" in outcome.out
    assert outcome.report["status"] == "interrupted"
    assert len(outcome.report["modes"]["eager"]["rounds"]) >= 2
