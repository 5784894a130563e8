"""The GPU back ends without a GPU: they make their real plans, and can run nothing."""

import ctypes
import os
import subprocess
from pathlib import Path

import torch
from torch.utils._pytree import tree_map_only

from xpufuse import _cpu
from xpufuse.runtime.backends import Backend

ROOT = Path(__file__).parents[2]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
COMPILE = (
    f"{os.environ.get('CXX', 'c++')} -std=c++20 -w -fPIC -fvisibility=hidden -ffunction-sections "
    "-Iinclude -Isrc -Itests/docs -include planned/platform.h "
    '-DXPUFUSE_GPU_PLATFORM="planned/platform.h"'
).split()


def gpu_backends(folder):
    shared = folder / "shared.o"
    _compile("gpu", "-c", "-o", shared)
    intel, nvidia = (_load(name, shared, folder / f"{name}.so") for name in ("sycl", "cuda"))
    return {
        "Intel GPU": Planned(intel, 0),
        "NVIDIA Hopper": Planned(nvidia, 90),
        "Other NVIDIA": Planned(nvidia, 80),
    }


class Planned(Backend):
    """The CPU module's functions, on a stream that leads to a GPU's plans."""

    name = detail = "planned"

    def __init__(self, library, architecture):
        super().__init__(_cpu)
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
        capsule = signature(("PyCapsule_New", ctypes.pythonapi))
        self._stream = _cpu.stream_in(
            capsule(library.planned_stream(architecture), b"xpufuse.Stream", None)
        )

    def stream(self, tensor):
        return self._stream

    def why_not(self, tensor, *kernels):
        """Only the sources with plans were compiled."""

    def plan(self, *problem, **named):
        # The bindings cannot read a meta tensor.
        problem, named = tree_map_only(torch.Tensor, _on_cpu, (problem, named))
        return super().plan(*problem, **named)


def _on_cpu(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)


def _load(backend, shared, path):
    # It has the code of src/common and src/runtime.
    (runtime,) = Path(_cpu.__file__).parent.glob("libxpufuse_cpu.*")
    others = "tests/docs/planned/stream.cpp", shared, runtime
    _compile(backend, *others, "-shared", "-Wl,--gc-sections", "-o", path)
    library = ctypes.CDLL(str(path))
    library.planned_stream.restype = ctypes.c_void_p
    return library


def _compile(folder, *arguments):
    """The folder's sources that have a plan, as one file, which takes a fraction of the time."""
    unity = "".join(
        f'#include "{source}"\n'
        for source in sorted((ROOT / "src" / folder).rglob("*.cpp"))
        if "XPUFUSE_REGISTER(plan_" in source.read_text("utf-8")
    )
    command = [*COMPILE, "-xc++", "-", "-xnone", *arguments]
    subprocess.run(command, input=unity, text=True, cwd=ROOT, check=True)
