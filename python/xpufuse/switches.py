"""Settings for the whole process. Each applies when called, and a `with` block undoes it."""

import os
from contextlib import ExitStack
from dataclasses import dataclass


@dataclass(slots=True)
class Switches:
    check_finite: bool = False
    force_kernels: bool = False
    measure_all: bool = os.environ.get("XPUFUSE_MEASURE") == "1"
    measure_none: bool = os.environ.get("XPUFUSE_MEASURE") == "0"
    split_fp32: bool = os.environ.get("XPUFUSE_SPLIT_FP32") != "0"
    portable_kernels: bool = os.environ.get("XPUFUSE_PORTABLE_KERNELS") == "1"
    replay: bool = os.environ.get("XPUFUSE_REPLAY") != "0"


switches = Switches()


def check_finite(enabled: bool = True) -> ExitStack:
    """Checks each kernel's results, at the cost of a pass over them and a wait for the device.

    When one is not finite and PyTorch's is, it warns, uses PyTorch's, and retires that kernel.
    """
    return _set("check_finite", enabled)


def force_kernels(enabled: bool = True) -> ExitStack:
    """Makes kernels take even the problems that they would decline as faster in PyTorch."""
    return _set("force_kernels", enabled)


def measure_kernels(enabled: bool | None = True) -> ExitStack:
    """Lets a kernel run only where a trial on this device finds it right and not slower.

    With None, which is the default, that holds only on hardware that we have not measured.
    """
    undo = _set("measure_all", bool(enabled))
    undo.enter_context(_set("measure_none", not (enabled or enabled is None)))
    return undo


def split_fp32(enabled: bool = True) -> ExitStack:
    """On a GPU's matrix units, makes fp32 products from fp16 ones. Off, they are PyTorch's own."""
    return _set("split_fp32", enabled)


def portable_kernels(enabled: bool = True) -> ExitStack:
    """Prefers the matrix kernels that all GPUs share to Hopper's own and to oneDNN's."""
    return _set("portable_kernels", enabled)


def replay(enabled: bool = True) -> ExitStack:
    """On GPUs, replays the calls that repeat as device graphs. Off, each kernel is launched."""
    return _set("replay", enabled)


def _set(name: str, enabled: bool) -> ExitStack:
    undo = ExitStack()
    undo.callback(setattr, switches, name, getattr(switches, name))
    setattr(switches, name, enabled)
    return undo
