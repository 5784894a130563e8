"""The Intel GPU back end: SYCL kernels and oneDNN, on PyTorch's own queues."""

import importlib.metadata
import os
import warnings
from typing import Any

import torch

from xpufuse.runtime.backends import sycl_library
from xpufuse.runtime.backends.base import Hardware
from xpufuse.runtime.backends.gpu import GpuBackend
from xpufuse.runtime.recorder import setting

# The driver runs the first GPU's binaries on the others. Each is a major and a minor IP version.
_ALSO_RUN_ON = {
    (12, 55): [(12, 56), (12, 57)],
    (12, 70): [(12, 71)],
    (20, 1): [(20, 2), (20, 4)],
    (30, 0): [(30, 1), (30, 3)],
}


def is_precompiled(architecture: int) -> bool:
    """Whether the library has binaries for the device that SYCL gives this number."""
    # The top byte is zero for an Intel GPU, whose IP version lies above the bottom byte.
    family, major, minor = architecture >> 56, architecture >> 30 & 0x3FF, architecture >> 22 & 0xFF
    served = []
    for versions in sycl_library.chosen_build().gpus.values():
        for version in versions:
            built = int(version.split(".")[0]), int(version.split(".")[1])
            served += [built, *_ALSO_RUN_ON.get(built, [])]
    return family == 0 and (major, minor) in served


class SyclBackend(GpuBackend):
    name = "sycl"
    detail = "SYCL kernels"
    uses_onednn = True
    blocking = False

    def __init__(self) -> None:
        super().__init__(sycl_library.load())
        self._seen_devices: set[int] = set()

    def make_stream(self, device_index: int, queue: int, allocate: object) -> object:
        if device_index not in self._seen_devices:
            self._seen_devices.add(device_index)
            name, architecture = self.kernels.device_of(queue)
            if not is_precompiled(architecture):
                message = f"xpufuse has no binaries for {name}, so its first calls compile kernels"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        allocator = self.kernels.Allocator(allocate)
        return self.kernels.make_stream(queue, allocator, *self.stream_settings(), self.blocking)

    def stream_settings(self) -> tuple[bool, ...]:
        return *super().stream_settings(), *setting(_onednn_switches)

    def identify(self, device_index: int) -> Hardware:
        gpu: Any = torch.xpu.get_device_properties(device_index)
        # oneDNN is installed apart from torch and from us, and its kernels get verdicts too.
        onednn = [each.version for each in importlib.metadata.distributions(name="onednn")]
        driver = ", oneDNN ".join([gpu.driver_version, *onednn[:1]])
        return Hardware(f"{gpu.name}, {gpu.max_compute_units} units", driver, False)

    def settings_in_verdicts(self, operator: str) -> list[str]:
        is_repeatable, allows_tf32 = setting(_onednn_switches)
        own = ["repeatable"] * is_repeatable + ["TF32"] * allows_tf32
        return super().settings_in_verdicts(operator) + own


class SyclOnCpuBackend(SyclBackend):
    """The same back end for CPU tensors, on SYCL's CPU device: a test of it that needs no GPU."""

    # PyTorch's CPU operators know nothing of the queue.
    blocking = True

    def __init__(self) -> None:
        try:
            super().__init__()
            self._queue: int = self.kernels.cpu_queue()
        except ImportError as error:
            # It was asked for by name, so falling back would hide that nothing is being tested.
            raise RuntimeError(f"XPUFUSE_BACKEND is sycl, which did not load: {error}") from error
        except RuntimeError as error:
            raise RuntimeError(
                "XPUFUSE_BACKEND=sycl needs SYCL's CPU device: install intel-opencl-rt, and set "
                f"OCL_ICD_FILENAMES to the path of its libintelocl.so ({error})"
            ) from error
        self._process = os.getpid()
        self.detail = f"{self.detail}, on {self.kernels.device_of(self._queue)[0]}"

    def identify(self, device_index: int) -> Hardware:
        return Hardware(self.detail, os.environ.get("OCL_ICD_FILENAMES", ""), False)

    def current_queue(self, device: torch.device) -> int:
        # The runtime's threads are gone there, so a call would hang.
        if setting(os.getpid) != self._process:
            raise RuntimeError("SYCL cannot run in a forked process; use the 'spawn' start method")
        return self._queue


def _onednn_switches() -> tuple[bool, bool]:
    """Whether PyTorch asks its own oneDNN for determinism, and whether it allows TF32."""
    onednn: Any = torch.backends.mkldnn
    deterministic = torch.are_deterministic_algorithms_enabled() or onednn.deterministic
    # Early versions of torch have no such switch.
    return bool(deterministic), bool(getattr(onednn, "allow_tf32", False))
