"""Loading the back end, and what a user sees when that or a kernel fails."""

import multiprocessing
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

import xpufuse
from xpufuse.functional import linear
from xpufuse.runtime import backends, torch_internals
from xpufuse.runtime.backends.sycl import SyclBackend, SyclOnCpuBackend
from xpufuse.runtime.backends.sycl_library import chosen_build

RUNTIME = re.compile(r"/lib(sycl|dnnl|ur_|tbb|svml|imf|intlc|OpenCL)[^/]*$")
ONE_CALL = """
import torch
from xpufuse.functional import linear
linear(torch.ones(2, 3), torch.ones(4, 3), activation="relu")
"""


def last_error(**variables):
    child = subprocess.run(
        [sys.executable, "-c", ONE_CALL], env=os.environ | variables, capture_output=True, text=True
    )
    assert child.returncode == 1, child.stderr
    return child.stderr.rpartition("\nRuntimeError: ")[2]


def test_runs_on_the_runtime_of_the_wheels():
    assert "LD_LIBRARY_PATH" not in os.environ
    assert xpufuse.backend_info()[:2] == ("sycl", True)
    mapped = {each.path for each in psutil.Process().memory_maps() if RUNTIME.search(each.path)}
    assert {Path(path).parent for path in mapped} == {Path(sys.prefix, "lib").resolve()}


def test_prefers_the_runtime_of_its_own_environment(tmp_path):
    """Even to the folders that it was built with, which still exist."""
    module = chosen_build().folder / "libxpufuse_onednn.so"
    moved = tmp_path / module.relative_to(sys.prefix)
    shutil.copytree(module.parent, moved.parent)
    for library in Path(sys.prefix, "lib").glob("lib*.so*"):
        (tmp_path / "lib" / library.name).symlink_to(library)
    listing = subprocess.check_output(["ldd", moved], text=True)
    found = [path for path in re.findall(r"=> (\S+)", listing) if RUNTIME.search(path)]
    assert {"libsycl", "libdnnl", "libtbb"} <= {Path(path).name.split(".")[0] for path in found}
    assert all(path.startswith(str(tmp_path)) for path in found), listing


def test_a_sycl_error_names_the_operator():
    error = last_error(SYCL_PROGRAM_COMPILE_OPTIONS="-no-such-option", SYCL_CACHE_PERSISTENT="0")
    assert error.startswith("linear_forward: epilogue_forward: SYCL failed: ")


def test_a_missing_device_is_named_with_its_fix():
    assert "needs SYCL's CPU device" in last_error(ONEAPI_DEVICE_SELECTOR="level_zero:gpu")


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.delitem(backends.loaded, "cpu", raising=False)
    monkeypatch.setenv("XPUFUSE_BACKEND", "opencl")
    with pytest.raises(ValueError, match="XPUFUSE_BACKEND is 'opencl'"):
        linear(torch.ones(2, 3), torch.ones(4, 3))


def test_running_out_of_workspace_is_pytorchs_own_error(monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError("no room")

    class Starved(SyclOnCpuBackend):
        def make_stream(self, device_index, queue, allocate):
            return super().make_stream(device_index, queue, refuse)

    monkeypatch.setitem(backends.loaded, "cpu", Starved())
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        linear(torch.ones(4, 12)[:, ::2], torch.ones(4, 6))


def test_the_first_call_says_that_it_compiles(monkeypatch):
    monkeypatch.setitem(backends.loaded, "cpu", SyclOnCpuBackend())
    with pytest.warns(RuntimeWarning, match="first calls compile kernels") as caught:
        for _ in range(2):
            linear(torch.ones(2, 3), torch.ones(4, 3))
    assert len(caught) == 1


def test_a_forked_process_is_refused_rather_than_hung():
    def child():
        with pytest.raises(RuntimeError, match="spawn"):
            linear(torch.ones(2, 3), torch.ones(4, 3))

    assert xpufuse.backend_info().available
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 0


def test_takes_the_queue_of_the_tensors_device(monkeypatch):
    backend, asked = SyclBackend(), []

    def raw_stream(index):
        asked.append(index)
        return backend.kernels.cpu_queue()

    monkeypatch.setitem(torch_internals._RAW_STREAMS, "xpu", raw_stream)
    streams = [
        backend.stream(SimpleNamespace(get_device=lambda i=i: i, device=torch.device("xpu", i)))
        for i in (1, 0, 1)
    ]
    assert asked == [1, 0, 1]
    assert streams[0] is streams[2] is not streams[1]
