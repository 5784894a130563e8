"""The CPU back end: SIMD kernels on torch's OpenMP threads, and a pool for large tensors."""

import functools
import importlib
import math
import os
import platform
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import torch
from torch import Tensor

from xpufuse.runtime import torch_internals
from xpufuse.runtime.backends.base import Backend, Hardware
from xpufuse.runtime.recorder import each_time, setting

# Below this the C library reuses memory by itself.
SMALLEST_POOLED_BYTES = 256 * 1024


class CpuBackend(Backend):
    name = "cpu"
    own_product_dtypes = (torch.float32,)

    def __init__(self, instruction_set: str | None = None) -> None:
        super().__init__(importlib.import_module("xpufuse._cpu"))
        runnable = self.kernels.instruction_sets()
        chosen = instruction_set or os.environ.get("XPUFUSE_CPU_ISA", "").strip().lower()
        if chosen and chosen not in runnable:
            raise ValueError(
                f"XPUFUSE_CPU_ISA is {chosen!r}, but this processor runs {', '.join(runnable)}"
            )
        self.detail = chosen or runnable[0]
        with torch_internals.unobserved():
            can_lend = self.kernels.can_lend(torch.empty(123, device="cpu"))
        self.smallest_pooled = SMALLEST_POOLED_BYTES if can_lend else math.inf
        self._lend = each_time(self.kernels.lend)
        self._stream_of = functools.cache(
            lambda threads: self.kernels.make_stream(threads, self.detail)
        )

    def stream(self, tensor: Tensor) -> object:
        return self._stream_of(setting(torch.get_num_threads))

    def identify(self, device_index: int) -> Hardware:
        facts = _processor_facts()
        parts = (facts.get(each, "") for each in ("model name", "CPU implementer", "CPU part"))
        name = " ".join(filter(None, parts)) or platform.processor() or platform.machine()
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        has_amx = "amx_tile" in facts.get("flags", "") or torch_internals.has_amx()
        return Hardware(f"{name}, {self.detail}", "", is_x86 and not has_amx)

    def settings_in_verdicts(self, operator: str) -> list[str]:
        return [f"{setting(torch.get_num_threads)} threads"]

    def empty(self, like: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        size = math.prod(shape) * like.element_size()
        if size < self.smallest_pooled:
            return like.new_empty_strided(shape, strides)
        # Lent memory, not a kept tensor: autograd copies a gradient that is held elsewhere.
        out = like.new_empty(0)
        self._lend(out, size)
        return out.as_strided_(shape, strides)

    def empty_cache(self) -> None:
        self.kernels.empty_pool()

    def measure_fma_peak(self) -> float:
        return float(self.kernels.measure_fma_peak(self._stream_of(torch.get_num_threads())))


def _processor_facts() -> dict[str, str]:
    """Those that Linux gives of the first core."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        pairs = (line.partition(":") for line in takewhile(str.strip, file))
        return {name.strip(): value.strip() for name, _, value in pairs}
    return {}
