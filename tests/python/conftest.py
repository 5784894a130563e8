import os
import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import xpufuse
from xpufuse import _cpu
from xpufuse.runtime import backends
from xpufuse.runtime.backends.cpu import CpuBackend
from xpufuse.runtime.plans import forget_plans
from xpufuse.testing.conformance import Target


class Build(NamedTuple):
    """One build of a back end's kernels."""

    name: str
    target: Target
    load: Callable[[], backends.Backend]
    # Tests that are marked slow or large run only on the best build of each back end.
    best: bool


# To test another back end, add it here.
BUILDS = [
    Build(name, Target("cpu", "cpu"), partial(CpuBackend, name), best=rank == 0)
    for rank, name in enumerate(_cpu.instruction_sets())
]


def pytest_generate_tests(metafunc):
    if "target" in metafunc.fixturenames:
        once = any(map(metafunc.definition.get_closest_marker, ("slow", "large")))
        builds = [build for build in BUILDS if build.best or not once]
        metafunc.parametrize("target", builds, indirect=True, ids=lambda build: build.name)


def pytest_collection_modifyitems(items):
    """For a quicker run, the narrower builds get a fixed share of the conformance checks."""
    stride = int(os.environ.get("NARROW_EVERY_NTH_CHECK", "1"))

    def is_kept(item):
        given = item.callspec.params if getattr(item, "originalname", "") == "test_quick" else {}
        if "target" not in given or given["target"].best:
            return True
        return zlib.crc32(item.name.encode()) % stride == 0

    items[:] = filter(is_kept, items)


@pytest.fixture
def target(request, monkeypatch):
    """Makes each build in turn serve its device, with its kernels taking all that they can."""
    build = request.param
    monkeypatch.setitem(backends.loaded, build.target.device_type, build.load())
    with xpufuse.force_kernels():
        yield build.target


@pytest.fixture
def cpu(monkeypatch):
    """A fresh CPU back end, so that a kernel that one test retires is back for the next."""
    monkeypatch.setitem(backends.loaded, "cpu", CpuBackend())
    with xpufuse.force_kernels():
        yield Target("cpu", "cpu")


@pytest.fixture
def unloaded(monkeypatch):
    """The library as it is before its first call."""
    monkeypatch.setattr(backends, "_warned", set())
    forget_plans()
    monkeypatch.delenv("XPUFUSE_CPU_ISA", raising=False)
    with mock.patch.dict(backends.loaded, clear=True):
        yield


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
