"""A head's loss and its gradients from the vendor's products, a chunk of logits at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from xpufuse.ops.loss.labels import STATS, Labels
from xpufuse.runtime.backends import Backend, stock
from xpufuse.runtime.layout import empty


class Head(NamedTuple):
    """This and the next are as in C++."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    chunk_rows: int


class HeadGradients(NamedTuple):
    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    grad_loss: Tensor | None = None
    factor: Tensor | None = None


def vendor_chunks(
    backend: Backend, head: Head, labels: Labels, loss: Tensor | None, grads: HeadGradients
) -> None:
    """As the C++ linear_cross_entropy. Our kernels turn each chunk into its gradient in place."""
    labelled = labels.values != labels.ignore_index
    count = labelled.sum()
    averages = labels.reduction == "mean"
    upstream = torch.ones_like(count, dtype=torch.float32)
    if averages:
        upstream = upstream / count.clamp(min=1)
    gain = 1.0
    if grads.grad_loss is not None:
        upstream = upstream * grads.grad_loss.float()
    elif grads.factor is not None and head.x.dtype == torch.float16:
        gain = backend.kernels.FLOAT16_GAIN
        torch.div(upstream, gain, out=grads.factor)
        upstream.fill_(gain)
    elif grads.factor is not None:
        grads.factor.fill_(1)

    grads = grads._replace(grad_loss=upstream.expand(len(labelled)).contiguous())
    # Only the CPU can pick out the labelled rows without a wait.
    run = _labelled_chunks if labelled.is_cpu and not labelled.all() else _chunks
    losses = run(backend, head, labels, grads, gain)
    if loss is not None and loss.dim() > 0:
        loss.copy_(losses)
    elif loss is not None:
        loss.copy_(losses.sum() / count if averages else losses.sum())


def _labelled_chunks(
    backend: Backend, head: Head, labels: Labels, grads: HeadGradients, gain: float
) -> Tensor:
    kept = labels.values != labels.ignore_index
    x, upstream = head.x[kept], grads.grad_loss
    own = grads._replace(
        x=None if grads.x is None else grads.x.new_empty(x.shape),
        grad_loss=None if upstream is None else upstream[kept],
    )
    losses = _chunks(
        backend, head._replace(x=x), labels._replace(values=labels.values[kept]), own, gain
    )
    if grads.x is not None and own.x is not None:
        grads.x.zero_()[kept] = own.x
    return losses.new_zeros(len(kept)).masked_scatter_(kept, losses)


def _chunks(
    backend: Backend, head: Head, labels: Labels, grads: HeadGradients, gain: float
) -> Tensor:
    """Returns each row's loss. Each row has its own `grad_loss`, which holds the gain."""
    x, weight, bias, chunk_rows = head
    kernels = backend.on(x)
    count, classes = len(x), len(weight)
    chunk_rows = chunk_rows or kernels.logit_chunk_rows(x.dtype, count, x.shape[1], classes)
    memory = empty(backend, x, (min(chunk_rows, count), classes))
    stats = x.new_empty((count, STATS), dtype=torch.float32)
    losses = stats.new_empty(count)
    if grads.bias is not None:
        grads.bias.zero_()

    # Without rows there is still a turn, which zeroes the weight's gradient.
    for first in range(0, max(count, 1), chunk_rows):
        rows = slice(first, first + chunk_rows)
        inputs = x[rows]
        logits = memory[: len(inputs)]
        stock.linear_into(logits, inputs, weight, bias)
        chunk = logits, labels.of_rows(rows), stats[rows]
        kernels.cross_entropy_forward(*chunk, losses[rows])
        if grads.grad_loss is None or all(each is None for each in grads[:3]):
            continue
        kernels.cross_entropy_backward(*chunk, grads.grad_loss[rows], logits)
        if grads.x is not None:
            into_float32(grads.x[rows], logits, weight, False, gain)
        if grads.weight is not None:
            into_float32(grads.weight, logits.t(), inputs, first > 0, gain)
        if grads.bias is not None:
            grads.bias.add_(logits.sum(0, dtype=torch.float32))
    return losses


def into_float32(out: Tensor, left: Tensor, right: Tensor, adds: bool, gain: float = 1.0) -> None:
    """out = left · right, or += with `adds`. `gain` is what `left` was multiplied by."""
    if left.dtype == torch.float32 or stock.has_wide_product(left):
        stock.multiply_into(out, left, right, adds)
        return
    # A 16-bit result in between, which the gain would make overflow.
    product = left.new_empty(out.shape).addmm_(left, right, beta=0, alpha=1 / gain)
    (out if adds else out.zero_()).add_(product, alpha=gain)
