"""cross_entropy(x · weightᵀ + bias, target), without ever holding all the logits.

A mean or a sum makes its gradients in the forward pass, from the same logits, and backward only
scales them. Losses that are not reduced must wait for their gradient, and make the logits again.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.ops.arguments import as_float, refusal
from xpufuse.ops.gemm import layers
from xpufuse.ops.loss.cross_entropy import (
    CROSS_ENTROPY,
    CrossEntropyArgs,
    borrows_labels,
    by_row,
    loss_dtype,
)
from xpufuse.ops.loss.labels import Loss, check_labels, check_options, check_target, labels_of
from xpufuse.ops.loss.linear_cross_entropy_chunks import Head, HeadGradients, vendor_chunks
from xpufuse.runtime import deferred_checks
from xpufuse.runtime.autocast import autocast_all
from xpufuse.runtime.backends import Backend, Plan
from xpufuse.runtime.dispatch import register, route
from xpufuse.runtime.eligibility import KERNEL_DTYPES
from xpufuse.runtime.gradients import Gradients, Needs, Tensors, filled
from xpufuse.runtime.layout import can_merge, dense_or_none, empty_like, rows, rows_or_none
from xpufuse.runtime.plans import prepared
from xpufuse.runtime.verdicts.samples import Sampler

_NAME = "linear_cross_entropy"


@prepared
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dtype: torch.dtype | None = None,
    chunk_rows: int | None = None,
) -> Tensor:
    """cross_entropy(linear(x, weight, bias), target). x is [..., features] and target [...].

    `chunk_rows` is how many rows of logits exist at a time. Fewer save memory and cost time.
    """
    check_options(_NAME, reduction, label_smoothing)
    check_target(_NAME, target, x)
    if chunk_rows is not None and chunk_rows < 1:
        raise refusal(_NAME, "chunk_rows", chunk_rows, "be at least 1")
    given = x, weight, bias
    objection = layers.why_not_layers(x, given[1:])
    if not objection:
        x, weight, bias = autocast_all(*given)
        layers.check_layer(_NAME, "", x, weight, bias, None)
    if dtype is not None and (dtype not in KERNEL_DTYPES or dtype not in (x.dtype, torch.float32)):
        objection = f"there is no kernel that casts the logits to {dtype}"

    wanted = [each is not None and each.requires_grad for each in given]
    options = ignore_index, reduction, as_float(label_smoothing), loss_dtype(x, dtype)
    args = HeadArgs(x, weight, bias, target, *options, chunk_rows or 0, wanted, [False] * 3)
    return route(HEAD_LOSS, args, objection, originals=given)[0]


class HeadArgs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    ignore_index: int
    reduction: str
    label_smoothing: float
    dtype: torch.dtype
    chunk_rows: int
    # For each of x, weight and bias: whether it will want a gradient, and whether that is fp32.
    wanted: Sequence[bool]
    float32_grads: Sequence[bool]
    # Whether backward may scale the saved gradients where they lie, and hand them on.
    spends_saved: bool = False


def borrowed_layer(x: Tensor, weight: Tensor) -> list[int]:
    """Among x, weight and bias. Making the logits again takes all three, where PyTorch would have
    kept the logits."""
    positions = [2]
    if not (weight.requires_grad and can_merge(x, x.dim() - 1)):
        positions += [0]
    if not x.requires_grad:
        positions += [1]
    return positions


def _empty_sums(backend: Backend | None, args: HeadArgs, needs: Needs) -> Gradients:
    """The fp32 gradients of x, weight and bias."""
    pairs: Any = zip(args[:3], needs, strict=False)
    return [empty_like(backend, x, dtype=torch.float32) if need else None for x, need in pairs]


class HeadLoss(Loss[HeadArgs]):
    name = _NAME
    arguments = HeadArgs
    saved = 4
    vendor_name = "vendor+loss"
    incidental = "wanted", "float32_grads", "spends_saved"

    def sample(self, args: HeadArgs, draw: Sampler) -> HeadArgs:
        wanted = [draw.trains and each is not None for each in args[:3]]
        return super().sample(args, draw)._replace(wanted=wanted)

    def borrowed(self, args: HeadArgs) -> Collection[int]:
        positions = borrowed_layer(args.x, args.weight)
        return [*positions, 3] if borrows_labels(args.target) else positions

    def for_originals(self, args: HeadArgs, originals: Tensors) -> HeadArgs:
        wide = [each is not None and each.dtype == torch.float32 for each in originals]
        return args._replace(float32_grads=wide)

    def for_last_backward(self, args: HeadArgs) -> HeadArgs:
        return args._replace(spends_saved=True)

    def reference(self, args: HeadArgs) -> Tensors:
        logits = F.linear(args.x, args.weight, args.bias)
        options = args.ignore_index, args.reduction, args.label_smoothing, args.dtype
        return CROSS_ENTROPY.reference(CrossEntropyArgs(logits, args.target, *options))

    def reference_forward(self, args: HeadArgs, training: bool) -> Tensors:
        results = self.empty_results(None, args, training)
        (loss,) = self.reference(args)
        sums: Gradients = [None] * 3
        if results[-1] is not None and any(args.wanted):
            # In fp16 the gradients of a mean would vanish before a GradScaler could scale them.
            tensors: list[Any] = [args.x, args.weight, args.bias]
            if args.x.dtype == torch.float16:
                tensors = [None if each is None else each.float() for each in tensors]
            wide = args._replace(dtype=torch.float32, float32_grads=[True] * 3)
            one = loss.new_ones((), dtype=torch.float32)
            request = HeadArgs._make([*tensors, *wide[3:]]), (), (one,), [*args.wanted, False]
            sums = self.reference_backward(*request)[:3]
        return tuple(filled(results, (loss, *sums, loss.new_ones(()))))

    def empty_results(self, backend: Backend | None, args: HeadArgs, training: bool) -> Tensors:
        """The loss, the three gradients, and the factor that they wait for."""
        x, reduces = args.x, args.reduction != "none"
        loss = x.new_empty(() if reduces else args.target.shape, dtype=args.dtype)
        if not (training and reduces):
            return loss, None, None, None, None
        return loss, *_empty_sums(backend, args, args.wanted), x.new_empty((), dtype=torch.float32)

    def empty_gradient(self, backend: Backend | None, args: HeadArgs, position: int) -> Tensor:
        tensors: Tensors = args[:3]
        return empty_like(backend, tensors[position], dtype=_gradient_dtype(args, position))

    def plan(self, backend: Backend, args: HeadArgs) -> Plan:
        x, count, (classes, features) = args.x, args.target.numel(), args.weight.shape
        if not self.by_vendor:
            return backend.plan("linear_cross_entropy", x, x.dtype, count, features, classes)
        kernel, objection = backend.plan("cross_entropy", x, x.dtype, count, classes)
        return kernel and self.vendor_name, objection

    def forward(self, backend: Backend, args: HeadArgs, training: bool) -> Tensors:
        loss, *sums, factor = results = self.empty_results(backend, args, training)
        check_labels(self.name, labels_of(*args[3:7]), args.weight.shape[0])
        self._run(backend, args, loss, HeadGradients(sums[0], sums[1], sums[2], factor=factor))
        if not training:
            deferred_checks.finish()
        return results

    def backward(
        self, backend: Backend, args: HeadArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        deferred_checks.finish_after_backward()
        *sums, factor = saved
        is_ours = args.spends_saved
        if all(each is not None or not needs[at] for at, each in enumerate(sums)):
            factor = factor * grads[0]
        else:
            sums, is_ours = _empty_sums(backend, args, needs), True
            grad_loss = by_row(grads[0], args.reduction)
            self._run(backend, args, None, HeadGradients(sums[0], sums[1], sums[2], grad_loss))
            factor = args.x.new_ones((), dtype=torch.float32)

        found: Gradients = [None] * len(needs)
        for at in range(3):
            if needs[at]:
                made = sums[at].contiguous()
                reused = is_ours and _gradient_dtype(args, at) == made.dtype
                found[at] = made if reused else self.empty_gradient(backend, args, at)
                backend.on(made).scale_gradient(made.view(-1), factor, found[at].view(-1))
        return found

    def _run(self, backend: Backend, args: HeadArgs, loss: Any, grads: HeadGradients) -> None:
        head = Head(rows(args.x), args.weight, dense_or_none(args.bias), args.chunk_rows)
        grads = grads._replace(x=rows_or_none(grads.x))
        labels, loss = labels_of(*args[3:7]), by_row(loss, args.reduction)
        if self.by_vendor:
            vendor_chunks(backend, head, labels, loss, grads)
        else:
            backend.on(head.x).linear_cross_entropy(head, labels, loss, grads)


def _gradient_dtype(args: HeadArgs, position: int) -> torch.dtype:
    return torch.float32 if args.float32_grads[position] else args.x.dtype


HEAD_LOSS = register(HeadLoss())
