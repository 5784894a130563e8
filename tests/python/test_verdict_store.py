"""Verdicts on disk."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import xpufuse
from xpu_bench.doctor import display, probe
from xpufuse.runtime.backends.base import Hardware
from xpufuse.runtime.verdicts import ledger, store
from xpufuse.runtime.verdicts.store import Store
from xpufuse.runtime.verdicts.verdict import Verdict
from xpufuse.testing import faults, trials

CARD = Hardware("a card", "1.0", False)
OURS, SLOWER = Verdict("ours", "a tie"), Verdict("slower", "by far")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XPUFUSE_CACHE_DIR", str(tmp_path))


def norm():
    with xpufuse.record() as calls:
        xpufuse.functional.rms_norm(torch.ones(8, 64), (64,))
    return calls[0]


def test_a_later_run_and_the_doctor_find_the_verdict(tmp_path, monkeypatch, capsys):
    with trials.new_process(tmp_path), faults.inject_fault("row_norm"), xpufuse.measure_kernels():
        first = norm()
    monkeypatch.setattr(ledger, "_apart", None)
    with trials.new_process(tmp_path):
        assert norm() == first
        display.print_verdicts(**probe.read_verdicts("cpu")["verdicts"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "verdicts: 1 wrong" in shown
    assert "wrong: rms_norm: fused, inference" in shown
    assert "x=float32[8x64]" in shown


def test_the_first_writer_wins():
    def settle(rank):
        return Store("cpu", CARD).settle("a class", Verdict("ours", f"rank {rank}"))

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(settle, range(8)))) == 1
    assert len([*Store("cpu", CARD).folder.iterdir()]) == 1


def test_another_set_up_has_verdicts_of_its_own(monkeypatch):
    folders = {Store("cpu", CARD).folder}
    folders |= {Store("cpu", CARD._replace(**{x: "other"})).folder for x in ("name", "driver")}
    assert store._build("cpu")
    changes = (torch, "__version__", "0"), (store, "REVISION", "0"), (store, "_build", lambda _: [])
    for change in changes:
        monkeypatch.setattr(*change)
        folders.add(Store("cpu", CARD).folder)
    assert len(folders) == 6


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b"\xff\xfe\x00",
        b"[" * 5000,
        b"[1]",
        json.dumps(dict(problem="a class", outcome=[], evidence="", allowance=0.0)).encode(),
        json.dumps(dict(problem="another", **OURS._asdict())).encode(),
    ],
    ids=["empty", "bytes", "deep", "list", "outcome", "problem"],
)
def test_a_damaged_file_is_replaced(damage):
    kept = Store("cpu", CARD)
    kept.settle("a class", OURS)
    (path,) = kept.folder.iterdir()
    path.write_bytes(damage)
    assert kept.read("a class") is None
    assert kept.settle("a class", SLOWER) == SLOWER
    assert kept.entries() == [("a class", SLOWER)]


def test_a_folder_that_cannot_be_written_does_no_harm(tmp_path):
    (tmp_path / "a file").touch()
    with trials.new_process(tmp_path / "a file"), trials.all_tied():
        assert norm().implementation == "fused"


def test_a_file_system_without_links_keeps_the_first(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    assert [Store("cpu", CARD).settle("a class", each) for each in (OURS, SLOWER)] == [OURS, OURS]


def test_without_a_home_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.delenv("XPUFUSE_CACHE_DIR")
    monkeypatch.setattr(torch.hub, "get_dir", lambda: "~/.cache/torch/hub")
    monkeypatch.chdir(tmp_path)
    assert Store("cpu", CARD).settle("a class", OURS) == OURS
    assert not [*tmp_path.iterdir()]
