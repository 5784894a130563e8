"""However a save ends, its folder holds the old checkpoint or the new one, whole."""

import errno
import itertools
import multiprocessing
import os
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from tiny_models import prompt, tiny

from xpufuse import llm
from xpufuse.llm.checkpoints import files
from xpufuse.llm.checkpoints.replacing import files_in, replace_files

SIZES = {"single": "1GB", "few shards": "60kB", "many shards": "30kB"}
USERS = {"README.md": b"mine", "adapter_model.safetensors": b"too", "runs/config.json": b"{}"}
NO_LINKS = "link", "symlink"
OPERATIONS = "mkdir", "rmdir", "unlink", "rename", "replace", "link", "symlink", "fsync", "chmod"


def contents(folder):
    found = (each for each in folder.rglob("*") if each.is_file())
    return {str(each.relative_to(folder)): each.read_bytes() for each in found}


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def logits(model):
    return model(**{name: each.to(model.device) for name, each in prompt().items()}).logits


@pytest.fixture(autouse=True)
def _without_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture(scope="module")
def models():
    """Their configurations differ in a way that no tensor shows."""
    return [
        llm.optimize(tiny(rms_norm_eps=eps).cpu(), weights="int4", head=None) for eps in (1e-6, 0.1)
    ]


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(SIZES, 2)))
def test_a_save_leaves_nothing_of_the_old_checkpoint(first, second, models, tmp_path):
    old, new = models
    folder, fresh = tmp_path / "folder", tmp_path / "fresh"
    llm.save(old, folder, max_shard_size=SIZES[first])
    fill(folder, USERS | {"quantize_config.json": b'{"bits": 8}'})
    for each in (folder, fresh):
        llm.save(new, each, max_shard_size=SIZES[second])
    assert contents(folder) == contents(fresh) | USERS
    assert not any(each.is_symlink() for each in folder.iterdir())
    assert torch.equal(logits(llm.load(folder)), logits(new))


def test_a_full_disk_leaves_the_old_checkpoint(models, tmp_path):
    old, new = models
    llm.save(old, tmp_path)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises((OSError, SafetensorError), match="too large"):
            llm.save(new, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before
    assert not hasattr(new.config, "quantization_config")


def test_a_model_is_saved_over_its_own_folder_however_that_is_named(models, tmp_path, monkeypatch):
    folder, link = tmp_path / "folder", tmp_path / "link"
    llm.save(models[0], folder)
    link.symlink_to(folder)
    (folder / "config.json").chmod(0o600)
    monkeypatch.chdir(folder)
    for name in (".", link):
        model = llm.load(name)
        model.model.norm.weight.data.mul_(2)
        expected = logits(model)
        model.save_pretrained(name)
        assert torch.equal(logits(model), expected)
        assert torch.equal(logits(llm.load(".")), expected)
    assert link.is_symlink()
    assert (folder / "config.json").stat().st_mode & 0o777 == 0o600


def test_a_save_during_a_load_is_noticed(models, tmp_path, monkeypatch):
    llm.save(models[0], tmp_path)
    read = files.read_tensors
    monkeypatch.setattr(files, "read_tensors", lambda at: llm.save(models[1], at) or read(at))
    with pytest.raises(llm.CheckpointError, match="saved over while"):
        llm.load(tmp_path)


def _before_each_operation(patch, action, unsupported=()):
    def watched(name, operation):
        def call(*args, **kwargs):
            if name in unsupported:
                raise OSError(errno.EPERM, "Operation not permitted")
            action()
            return operation(*args, **kwargs)

        return call

    for name in OPERATIONS:
        patch.setattr(os, name, watched(name, getattr(os, name)))


@pytest.mark.parametrize("unsupported", [(), NO_LINKS])
def test_every_moment_of_a_save_loads(unsupported, models, tmp_path, monkeypatch):
    llm.save(models[0], tmp_path)
    expected, found, states = [logits(each) for each in models], [], []

    def load():
        state = [(each.name, each.exists()) for each in sorted(files_in(tmp_path).iterdir())]
        if state not in states:
            states.append(state)
            loaded = logits(llm.load(tmp_path))
            found.append([torch.equal(loaded, each) for each in expected].index(True))

    _before_each_operation(monkeypatch, load, unsupported)
    llm.save(models[1], tmp_path, max_shard_size=SIZES["few shards"])
    assert found == sorted(found)
    assert set(found) == {0, 1}


OLD = {"config": b"old", "single": b"old weights", "linked": b"old blob"}
NEW = {"config": b"new", "shard": b"new weights", "linked": b"new blob"}


def _replace(folder, new):
    replace_files(folder, lambda into: fill(into, new), lambda _: {*OLD, *NEW})


def _seen(folder):
    paths = {name: files_in(folder) / name for name in OLD | NEW}
    return {name: path.read_bytes() for name, path in paths.items() if path.exists()}


def _raise(error):
    raise error


FAULTS = {
    "kill -9": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "full disk": lambda: _raise(OSError(errno.ENOSPC, "No space left on device")),
    "Ctrl-C": lambda: _raise(KeyboardInterrupt()),
}


def _completes(folder, moment, fault, unsupported):
    """Whether the replacement ends before the fault is due."""

    def run():
        counter = itertools.count()
        with pytest.MonkeyPatch.context() as patch:
            _before_each_operation(
                patch, lambda: next(counter) == moment and FAULTS[fault](), unsupported
            )
            try:
                _replace(folder, NEW)
            except (OSError, KeyboardInterrupt):
                return False
        return next(counter) <= moment

    if fault != "kill -9":
        return run()
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return child.exitcode == 0


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("fault", "unsupported"),
    [
        pytest.param("kill -9", (), marks=pytest.mark.slow),
        pytest.param("kill -9", NO_LINKS, marks=pytest.mark.stress),
        *(("full disk", each) for each in ((), ("link",), NO_LINKS)),
        ("Ctrl-C", ()),
    ],
)
def test_a_fault_at_any_operation_leaves_one_set_whole(fault, unsupported, tmp_path):
    folder, blob, outcomes = tmp_path / "folder", tmp_path / "blob", []
    blob.write_bytes(OLD["linked"])
    for moment in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        fill(folder, USERS | OLD)
        (folder / "linked").unlink()
        (folder / "linked").symlink_to(Path("..", "blob"))
        is_done = _completes(folder, moment, fault, unsupported)
        outcomes.append([OLD, NEW].index(_seen(folder)))
        assert "symlink" in unsupported or files_in(folder) == folder  # For any other reader too.
        # The next save tidies up, even if it fails.
        with pytest.raises(ZeroDivisionError):
            replace_files(folder, lambda _: 1 / 0, list)
        assert contents(folder) == USERS | [OLD, NEW][outcomes[-1]]
        assert len([*folder.iterdir()]) == len(USERS | OLD)
        if is_done:
            break
    assert set(outcomes) == {0, 1}
    assert blob.read_bytes() == OLD["linked"]


def test_new_files_are_on_the_disk_before_a_reader_finds_them(tmp_path, monkeypatch):
    fill(tmp_path, OLD)
    synced = {}
    monkeypatch.setattr(
        os, "fsync", lambda each: synced.update({os.fstat(each).st_ino: _seen(tmp_path)})
    )
    _replace(tmp_path, NEW)
    assert all(synced[(tmp_path / name).stat().st_ino] == OLD for name in NEW)
    assert synced[tmp_path.stat().st_ino] == NEW


def test_writers_take_turns(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda files: _replace(tmp_path, files), [OLD, NEW] * 10))
    assert contents(tmp_path) in (OLD, NEW)
