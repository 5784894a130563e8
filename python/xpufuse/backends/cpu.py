"""The CPU back end: SIMD kernels on torch's OpenMP threads, and a pool for large tensors."""

import functools
import importlib
import math
import os
from collections.abc import Sequence

import torch
from torch import Tensor

from xpufuse.backends.base import Backend

# Below this the C library reuses memory by itself.
SMALLEST_POOLED_BYTES = 256 * 1024


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, instruction_set: str | None = None) -> None:
        super().__init__(importlib.import_module("xpufuse._cpu"))
        runnable = self.kernels.instruction_sets()
        chosen = instruction_set or os.environ.get("XPUFUSE_CPU_ISA", "").strip().lower()
        if chosen and chosen not in runnable:
            raise ValueError(
                f"XPUFUSE_CPU_ISA is {chosen!r}, but this processor runs {', '.join(runnable)}"
            )
        self.detail = chosen or runnable[0]
        self._stream_of = functools.cache(
            lambda threads: self.kernels.make_stream(threads, self.detail)
        )

    def stream(self, tensor: Tensor) -> object:
        return self._stream_of(torch.get_num_threads())

    def empty(self, like: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        if math.prod(shape) * like.element_size() < SMALLEST_POOLED_BYTES:
            return like.new_empty_strided(shape, strides)
        # Lent memory, not a kept tensor: autograd copies a gradient that is held elsewhere.
        return torch.utils.dlpack.from_dlpack(self.kernels.lend(shape, strides, like.dtype))

    def empty_cache(self) -> None:
        self.kernels.empty_pool()

    def measure_fma_peak(self) -> float:
        return float(self.kernels.measure_fma_peak(self._stream_of(torch.get_num_threads())))
