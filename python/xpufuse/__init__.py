"""Fused training operators for PyTorch."""

from xpufuse import compatibility  # noqa: F401

# isort: split
from xpufuse import functional, llm, optim, testing
from xpufuse.errors import ArgumentError, FallbackWarning
from xpufuse.optimization import explain, optimize, report, restore
from xpufuse.pickles import unpickle
from xpufuse.recording import Call, record
from xpufuse.runtime.backends import BackendInfo, backend_info, empty_cache, measure_fma_peak
from xpufuse.switches import (
    check_finite,
    force_kernels,
    measure_kernels,
    portable_kernels,
    replay,
    split_fp32,
)

__version__ = "0.1.0"

__all__ = [
    "ArgumentError",
    "BackendInfo",
    "Call",
    "FallbackWarning",
    "backend_info",
    "check_finite",
    "empty_cache",
    "explain",
    "force_kernels",
    "functional",
    "llm",
    "measure_fma_peak",
    "measure_kernels",
    "optim",
    "optimize",
    "portable_kernels",
    "record",
    "replay",
    "report",
    "restore",
    "split_fp32",
    "testing",
    "unpickle",
]
