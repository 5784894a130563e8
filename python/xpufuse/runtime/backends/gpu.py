"""What the GPU back ends share: a native stream for each of PyTorch's, with its memory."""

import functools
from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from xpufuse.runtime import torch_internals
from xpufuse.runtime.backends.base import Backend, Plan
from xpufuse.runtime.recorder import setting
from xpufuse.switches import switches

SPLIT_KERNELS = "split", "split_tiles"


def without_split_if_off(plan: Plan) -> Plan:
    is_off = plan[0] in SPLIT_KERNELS and not switches.split_fp32
    return (None, "split_fp32 is off") if is_off else plan


class GpuBackend(Backend):
    def __init__(self, kernels: Any) -> None:
        super().__init__(kernels)
        self._streams: dict[tuple[object, ...], object] = {}

    def current_queue(self, device: torch.device) -> int:
        """The address of PyTorch's current stream or queue on that device."""
        return setting(torch_internals.raw_stream_reader(device.type), device.index)

    def stream_settings(self) -> tuple[bool, ...]:
        """Those that a native stream is made with."""
        return (switches.portable_kernels,)

    def settings_in_verdicts(self, operator: str) -> list[str]:
        return ["portable"] * switches.portable_kernels

    @abstractmethod
    def make_stream(self, device_index: int, queue: int, allocate: object) -> object:
        """A native stream. `allocate(bytes)` gives it a tensor as workspace."""

    def review(self, operator: str, plan: Plan) -> Plan:
        return without_split_if_off(plan)

    def stream(self, tensor: Tensor) -> object:
        place = tensor.get_device(), self.current_queue(tensor.device)
        key = *place, *self.stream_settings()
        if key not in self._streams:
            workspace = functools.partial(torch.empty, dtype=torch.uint8, device=tensor.device)
            self._streams[key] = self.make_stream(*place, workspace)
        return self._streams[key]
