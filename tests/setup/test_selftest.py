import json
from pathlib import Path

import pytest

from xpu_bench.doctor.examination import Examination
from xpu_bench.doctor.findings import Section
from xpu_bench.selftest import command as selftest

# Takes the library's place in the worker, to give it checks that go wrong in every way.
FAULTY_SUITE = """
import os, sys, time, types, unittest

def skip(): raise unittest.SkipTest("not here")
def fail(): assert False, "wrong result"
bodies = {"first": int, "skip": skip, "fail": fail, "crash": os.abort,
          "hang": lambda: time.sleep(1000), "last": int}
checks = [types.SimpleNamespace(name=name, slow=False, large=False, run=lambda _, f=body: f())
          for name, body in bodies.items()]
sys.modules["xpufuse"] = sys.modules["xpufuse.testing.conformance"] = types.SimpleNamespace(
    backend_info=lambda device: types.SimpleNamespace(name=device), checks=lambda: checks,
    Check=object, Skipped=unittest.SkipTest, Target=lambda *arguments: None)
"""


def report():
    return json.loads(Path("xpufuse-selftest.json").read_text())


@pytest.fixture
def ready(monkeypatch):
    """Saves the doctor's import of torch."""
    healthy = Examination(Section("ready"), {"cpu": Section("ready")})
    monkeypatch.setattr(selftest, "examine", lambda *arguments: healthy)


def test_real_checks_and_a_comparison_go_into_one_file(machine, ready, command, monkeypatch):
    monkeypatch.setattr(selftest, "COMPARISONS", {"mlp": "--in-dim 64 --hidden 64 --layers 1"})
    monkeypatch.setattr(selftest, "COMPARISON_FLAGS", "--modes fused --rounds 1 --threads 1")
    status, out, _ = command("selftest", "--device=cpu", "--only=tensors/empty_batch/linear")
    assert (status, report()["status"]) == (0, "passed"), out
    assert {check["outcome"] for check in report()["checks"]} == {"passed"}
    assert report()["comparisons"]["mlp"]["modes"]["fused"]["median_step_seconds"] > 0
    assert [path.name for path in Path().iterdir() if path.is_file()] == ["xpufuse-selftest.json"]


def test_it_carries_on_after_a_crash_and_a_hang(machine, ready, command):
    machine.write(machine.packages / "sitecustomize.py", FAULTY_SUITE)
    status, _, err = command("selftest", "--device=cpu", "--timeout=2")
    assert (status, report()["status"]) == (1, "failed")
    assert "3 of 6 checks failed" in err
    assert {check["name"]: check.get("message") for check in report()["checks"]} == {
        "first": None,
        "skip": "not here",
        "fail": "AssertionError: wrong result",
        "crash": "the process ended with status -6",
        "hang": "no answer within 2 s",
        "last": None,
    }
    assert "comparisons" not in report()


def test_choosing_no_check_is_not_a_pass(machine, ready, command):
    machine.write(machine.packages / "sitecustomize.py", FAULTY_SUITE)
    status, _, err = command("selftest", "--device=cpu", "--only=nothing")
    assert (status, "no check has 'nothing'" in err) == (1, True)


def test_a_broken_gpu_is_reported_and_not_passed_over(machine, command):
    machine.torch_with_gpu(kernel_error="UR error")
    status, _, err = command("selftest")
    assert (status, "xpu back end is not ready" in err) == (1, True)
    assert report()["doctor"]["backends"]["xpu"]["findings"][0]["code"] == "ur-error"


def test_ctrl_c_keeps_the_results_so_far(machine, ready, command, monkeypatch):
    def interrupted(device, only, slow, seconds, keep):
        keep({"name": "first", "outcome": "passed"})
        raise KeyboardInterrupt

    monkeypatch.setattr(selftest, "run_checks", interrupted)
    assert command("selftest", "--device=cpu")[0] == 130
    assert (report()["status"], len(report()["checks"])) == ("interrupted", 1)


def test_an_unwritable_report_is_refused_first(machine, command):
    status, out, err = command("selftest", "--report=missing/report.json")
    assert (status, out, "cannot write there" in err) == (1, "", True)
