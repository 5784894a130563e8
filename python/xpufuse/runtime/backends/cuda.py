"""The NVIDIA back end, on PyTorch's current stream."""

import ctypes
import importlib
import os
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from xpufuse.errors import FallbackWarning
from xpufuse.runtime import torch_internals
from xpufuse.runtime.backends.base import Hardware, Plan
from xpufuse.runtime.backends.gpu import SPLIT_KERNELS, GpuBackend, without_split_if_off
from xpufuse.runtime.recorder import setting, unrecorded

TF32_FASTER = "TF32 is allowed, and faster"


class CudaBackend(GpuBackend):
    name = "cuda"

    def __init__(self) -> None:
        if torch.version.cuda is None or not torch.cuda.is_available():
            raise ImportError("this PyTorch sees no NVIDIA GPU")
        super().__init__(importlib.import_module("xpufuse._cuda"))
        # By index, for each card that has had a tensor: why the kernels cannot run there, or None.
        self._refusals: dict[int, str | None] = {}
        self._asking = threading.Lock()
        self.detail = torch.cuda.get_device_name(self._find_card())

    def _find_card(self) -> int:
        """One that is new enough, the current one if it is. This makes no context."""
        errors = []
        for index in (torch.cuda.current_device(), *range(torch.cuda.device_count())):
            try:
                self.kernels.check_device(index)
            except RuntimeError as error:  # Such as a driver that is older than the toolkit.
                errors.append(error)
            else:
                return index
        raise ImportError(str(errors[0])) from errors[0]

    def why_not(self, tensor: Tensor, *kernels: str) -> str | None:
        index = tensor.get_device()
        if index not in self._refusals:
            self._ask_card(index)
        return self._refusals[index] or super().why_not(tensor, *kernels)

    def _ask_card(self, index: int) -> None:
        with self._asking, unrecorded():
            if index in self._refusals:
                return
            try:
                self.make_stream(index, 0, bytearray)
            except RuntimeError as error:
                self._refusals[index] = str(error)
            else:
                self._refusals[index] = None
        if reason := self._refusals[index]:
            message = f"xpufuse: {reason}; falling back to PyTorch on that device"
            warnings.warn(message, FallbackWarning, stacklevel=2)

    def make_stream(self, device_index: int, queue: int, allocate: object) -> object:
        return self.kernels.Allocator(allocate, device_index, queue).make_stream(
            *self.stream_settings()
        )

    def identify(self, device_index: int) -> Hardware:
        card = torch.cuda.get_device_properties(device_index)
        name = f"{card.name}, {card.multi_processor_count} cores"
        return Hardware(name, _driver_version(), card.major == 9)

    def settings_in_verdicts(self, operator: str) -> list[str]:
        return super().settings_in_verdicts(operator) + ["TF32"] * _allows_tf32(operator)

    def shares_conv_with_vendor(self, plan: Plan, filters: Sequence[int]) -> bool:
        """Where TF32 is allowed, cuDNN wins two of the passes, and the split product the third."""
        # With few channels a tile is mostly padding, and one tap does not repay the splitting.
        pays = min(filters[:2]) >= 32 and max(filters[2:]) > 1
        return pays and self.review("conv", plan)[1] is TF32_FASTER

    def review(self, operator: str, plan: Plan) -> Plan:
        kernel, objection = without_split_if_off(plan)
        if kernel in SPLIT_KERNELS and not objection and _allows_tf32(operator):
            return kernel, TF32_FASTER
        return kernel, objection


def _driver_version() -> str:
    """PyTorch does not say, but the library that comes with the driver does."""
    version = ctypes.create_string_buffer(80)
    with suppress(OSError, AttributeError):
        nvml = ctypes.CDLL("nvml.dll" if os.name == "nt" else "libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            nvml.nvmlSystemGetDriverVersion(version, len(version))
            nvml.nvmlShutdown()
    return version.value.decode()


def _allows_tf32(operator: str) -> bool:
    return setting(torch_internals.tf32_reader(operator.startswith("conv"))) in ("tf32", True)
