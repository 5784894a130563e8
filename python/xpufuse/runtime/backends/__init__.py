"""Loads each device's native library on first use."""

import os
import threading
import warnings
from collections.abc import Callable
from typing import NamedTuple

from xpufuse.errors import FallbackWarning
from xpufuse.runtime.backends import device_graphs
from xpufuse.runtime.backends.base import Backend, Fields, Plan
from xpufuse.runtime.backends.cpu import CpuBackend
from xpufuse.runtime.backends.cuda import CudaBackend
from xpufuse.runtime.backends.sycl import SyclBackend, SyclOnCpuBackend
from xpufuse.runtime.private_names import warn_if_unsupported
from xpufuse.runtime.recorder import setting, unrecorded
from xpufuse.runtime.torch_internals import UNSUPPORTED

__all__ = [
    "LOADERS",
    "Backend",
    "BackendInfo",
    "Fields",
    "Plan",
    "backend_for",
    "backend_info",
    "empty_cache",
    "measure_fma_peak",
]


def _for_cpu_tensors() -> Backend:
    chosen = os.environ.get("XPUFUSE_BACKEND", "").strip().lower() or "cpu"
    if chosen not in ("cpu", "sycl"):
        raise ValueError(f"XPUFUSE_BACKEND is {chosen!r}, but must be cpu or sycl")
    return SyclOnCpuBackend() if chosen == "sycl" else CpuBackend()


LOADERS: dict[str, Callable[[], Backend]] = {
    "cpu": _for_cpu_tensors,
    "xpu": SyclBackend,
    "cuda": CudaBackend,
}


class _Loaded(dict[str, Backend | str]):
    """By device type: the back end, or why there is none."""

    def __missing__(self, device_type: str) -> Backend | str:
        if UNSUPPORTED:
            return UNSUPPORTED
        if device_type not in LOADERS:
            return self.setdefault(device_type, f"there is no back end for {device_type} devices")
        with _lock, unrecorded():
            try:
                return self.get(device_type) or self.setdefault(device_type, LOADERS[device_type]())
            except ImportError as error:
                reason = f"the native library for {device_type} is unavailable ({error})"
                return self.setdefault(device_type, reason)


loaded = _Loaded()
_warned: set[str] = set()
_lock = threading.Lock()


class BackendInfo(NamedTuple):
    name: str
    available: bool
    detail: str


def backend_info(device_type: str = "cpu") -> BackendInfo:
    """Says what serves a device type, or why nothing does."""
    backend = loaded[device_type]
    if isinstance(backend, str):
        return BackendInfo(device_type, False, backend)
    return BackendInfo(backend.name, True, backend.detail)


def backend_for(device_type: str) -> Backend | str:
    """The back end, or the reason why there is none, of which the first caller is warned."""
    backend = setting(loaded.__getitem__, device_type)
    if UNSUPPORTED:
        warn_if_unsupported()
    elif isinstance(backend, str) and device_type not in _warned and device_type != "meta":
        _warned.add(device_type)
        warnings.warn(f"xpufuse: {backend}; falling back to PyTorch", FallbackWarning, stacklevel=2)
    return backend


def empty_cache() -> None:
    """Returns the memory that is kept for reuse to the system."""
    device_graphs.forget_all()
    for backend in list(loaded.values()):
        if isinstance(backend, Backend):
            backend.empty_cache()


def measure_fma_peak() -> float:
    """The CPU's fp32 FLOP/s on torch's thread count, timed over 0.3 s of multiply-adds."""
    backend = loaded["cpu"]
    if isinstance(backend, str):
        raise RuntimeError(backend)
    cpu = backend if isinstance(backend, CpuBackend) else CpuBackend()
    return cpu.measure_fma_peak()
