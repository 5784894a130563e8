"""Log-probabilities and their gradients from the vendor's products, a chunk of logits at a time.

A chunk has every row and few classes. So each pass goes through the weight once, and each part of
the weight's gradient is written once, in its own dtype.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpufuse.ops.loss.linear_cross_entropy_chunks import into_float32
from xpufuse.runtime.backends import Backend, stock
from xpufuse.runtime.layout import empty

# How many logits a chunk has, and its fewest classes, which hide its passes over x and x's gradient
# behind the products.
_CPU_CHUNK, _GPU_CHUNK = (1 << 21, 1024), (1 << 25, 4096)
_WHOLE_TILES = 256


class OutputLayer(NamedTuple):
    """This and the next three are as in C++."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    chunk_classes: int


class Distributions(NamedTuple):
    targets: Tensor
    ignore_index: int
    classes: int
    scale: float
    softcap: float
    temperature: float
    stats: Tensor
    target_logits: Tensor

    def of_rows(self, rows: Tensor) -> "Distributions":
        return self._replace(
            targets=self.targets[rows],
            stats=self.stats[rows],
            target_logits=self.target_logits[rows],
        )


class LogProbsGrads(NamedTuple):
    log_probs: Tensor | None
    entropy: Tensor | None


class OutputLayerGrads(NamedTuple):
    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def vendor_forward(
    backend: Backend, layer: OutputLayer, distributions: Distributions, out: Any
) -> None:
    """As the C++ linear_log_probs_forward."""
    kernels, own = backend.on(layer.x), distributions
    if (used := _rows_to_pick(distributions)) is not None:
        layer, own = layer._replace(x=layer.x[used]), distributions.of_rows(used)
    for classes, logits in _chunks(backend, layer):
        kernels.fold_logits(own, logits, classes.start)
    if used is not None:
        distributions.stats[used], distributions.target_logits[used] = own.stats, own.target_logits
    kernels.finish_log_probs(distributions, out)


def vendor_backward(
    backend: Backend,
    layer: OutputLayer,
    distributions: Distributions,
    arriving: LogProbsGrads,
    grads: OutputLayerGrads,
) -> None:
    """As the C++ linear_log_probs_backward. Our kernel turns each chunk into its gradient."""
    if (used := _rows_to_pick(distributions)) is not None:
        layer, distributions = layer._replace(x=layer.x[used]), distributions.of_rows(used)
        arriving = LogProbsGrads(*(each if each is None else each[used] for each in arriving))
    x, sums = layer.x, grads.x
    if sums is not None and (used is not None or sums.dtype != torch.float32):
        sums = empty(backend, x, x.shape, dtype=torch.float32)

    for classes, logits in _chunks(backend, layer):
        backend.on(x).log_probs_backward(distributions, arriving, logits, classes.start)
        if sums is not None:
            into_float32(sums, logits, layer.weight[classes], classes.start > 0)
        if grads.weight is not None:
            stock.multiply_into(grads.weight[classes], logits.t(), x, False)
        if grads.bias is not None:
            torch.sum(logits, 0, dtype=torch.float32, out=grads.bias[classes])

    if grads.x is None or sums is None or sums is grads.x:
        return
    if used is None:
        grads.x.copy_(sums)
    else:
        grads.x.zero_()[used] = sums.to(grads.x.dtype)


def _rows_to_pick(distributions: Distributions) -> Tensor | None:
    """Those that count, if others do not. Only the CPU can tell without a wait."""
    if not distributions.targets.is_cpu:
        return None
    used = (distributions.targets != distributions.ignore_index).any(1)
    return None if used.all() else used


def _chunks(backend: Backend, layer: OutputLayer) -> Iterator[tuple[slice, Tensor]]:
    """Each range of classes, and its logits, which take the place of those before."""
    x, weight, bias, width = layer
    if not width:
        logits, least = _CPU_CHUNK if x.is_cpu else _GPU_CHUNK
        width = max(logits // max(len(x), 1) // _WHOLE_TILES * _WHOLE_TILES, least)
    memory = empty(backend, x, (len(x), min(width, len(weight))))
    for first in range(0, len(weight), width):
        classes = slice(first, first + width)
        chunk = memory[:, : len(weight) - first]
        stock.linear_into(chunk, x, weight[classes], None if bias is None else bias[classes])
        yield classes, chunk
