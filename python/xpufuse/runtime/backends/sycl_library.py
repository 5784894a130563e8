"""Chooses the build of the Intel back end that suits torch's SYCL runtime, and loads it.

Each year's runtime has an ABI of its own. Within a year, a library runs on the release that
compiled it and on later ones. Any other build would get a queue of a runtime that it does not know.
"""

import ctypes
import importlib
import importlib.metadata
import importlib.util
import json
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

MODULE = "xpufuse._sycl"
Release = tuple[int, int]  # Of oneAPI, as in (2025, 3).


class Build(NamedTuple):
    folder: Path
    compiler: str
    gpus: dict[str, list[str]]  # The IP versions of each precompiled GPU.

    @property
    def library(self) -> Path:
        return self.folder / "libxpufuse_sycl.so"

    def runs_on(self, runtime: Release) -> bool:
        year, update = _release_of(self.compiler)
        return year == runtime[0] and update <= runtime[1]


def installed_builds() -> list[Build]:
    """With the oldest first."""
    module = importlib.util.find_spec(MODULE)
    if module is None or module.origin is None:
        return []
    paths = sorted(Path(module.origin).parent.glob("sycl-*/build.json"))
    return [Build(path.parent, **json.loads(path.read_text())) for path in paths]


def chosen_build() -> Build:
    """Raises ImportError if none suits."""
    if not (builds := installed_builds()):
        # A back end that failed to build has a stand-in, which says why.
        importlib.import_module(MODULE)
        raise ImportError(f"{MODULE} has no library beside it")
    if (runtime := _runtime_release()) is None:
        return builds[-1]
    if build := next((each for each in builds if each.runs_on(runtime)), None):
        return build
    built = " and ".join("{}.{}".format(*_release_of(each.compiler)) for each in builds)
    raise ImportError(
        f"no SYCL library fits torch {torch.__version__}: its runtime is oneAPI "
        f"{runtime[0]}.{runtime[1]}, and this xpufuse was built for {built}; "
        "install a torch of that release, or build xpufuse with `make xpu`"
    )


def load() -> ModuleType:
    library = chosen_build().library
    try:
        # The module asks for a library of this name, and the system then gives it this one.
        ctypes.CDLL(str(library))
    except OSError as error:
        raise ImportError(str(error)) from error
    return importlib.import_module(MODULE)


def _runtime_release() -> Release | None:
    if torch.__version__.startswith("2.5."):
        raise ImportError(
            "torch 2.5 drives Intel GPUs through libsycl-preview, whose queues no other SYCL "
            "runtime can use; upgrade torch"
        )
    if compiler := torch.version.xpu:  # As in "20250302".
        return int(compiler[:4]), int(compiler[4:6])
    # This torch has no queues, and SYCL's CPU device runs on whichever runtime is there.
    try:
        return _release_of(importlib.metadata.version("intel-sycl-rt"))
    except importlib.metadata.PackageNotFoundError:
        return None


def _release_of(version: str) -> Release:
    year, update = version.split(".")[:2]
    return int(year), int(update)
