"""A whole training step as one CUDA graph, which takes the host's time out of it."""

from collections.abc import Callable

import torch
from torch import Tensor

from xpu_bench.core.workload import Batch


class CapturedStep:
    """Capturing runs nothing. An ordinary step must come first, to create the optimizer's state."""

    def __init__(self, step: Callable[[Batch], Tensor], batch: Batch) -> None:
        self._batch = tuple(tensor.clone() for tensor in batch)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self._loss = step(self._batch).detach()

    def __call__(self, batch: Batch) -> Tensor:
        for place, tensor in zip(self._batch, batch, strict=True):
            place.copy_(tensor)
        self._graph.replay()
        return self._loss
