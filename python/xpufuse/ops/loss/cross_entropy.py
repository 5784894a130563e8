"""-log softmax(input)[target]"""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.ops.arguments import as_float
from xpufuse.ops.loss.labels import (
    STATS,
    Loss,
    check_labels,
    check_options,
    check_target,
    labels_of,
)
from xpufuse.runtime import deferred_checks
from xpufuse.runtime.autocast import autocast_dtype
from xpufuse.runtime.backends import Backend, Plan
from xpufuse.runtime.choice import announce_declined
from xpufuse.runtime.dispatch import register, route
from xpufuse.runtime.eligibility import KERNEL_DTYPES, why_not_plain
from xpufuse.runtime.gradients import Gradients, Needs, Tensors, filled
from xpufuse.runtime.layout import dense_rows, empty_like, rows
from xpufuse.runtime.plans import prepared
from xpufuse.switches import switches


@prepared
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """F.cross_entropy, as if the logits were cast to `dtype` first."""
    check_options("cross_entropy", reduction, label_smoothing)
    legacy = size_average is not None or reduce is not None
    objection = why_not_plain((input, target), (1,)) or _why_not_rows(input, target, weight, legacy)
    if objection:
        announce_declined(CROSS_ENTROPY, objection)
        logits = input if dtype is None else input.to(dtype)
        return F.cross_entropy(
            logits, target, weight, size_average, ignore_index, reduce, reduction, label_smoothing
        )

    x = input if input.dim() == 2 else input.movedim(1, -1)
    check_target("cross_entropy", target, x)
    if dtype is not None and dtype != torch.float32:
        x = x.to(dtype)
    dtype = loss_dtype(x, dtype)
    args = CrossEntropyArgs(x, target, ignore_index, reduction, as_float(label_smoothing), dtype)
    return route(CROSS_ENTROPY, args)[0]


def loss_dtype(logits: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    dtype = dtype or logits.dtype
    return torch.float32 if dtype in KERNEL_DTYPES and autocast_dtype(logits) else dtype


def _why_not_rows(input: Tensor, target: Tensor, weight: Tensor | None, legacy: bool) -> str | None:
    if weight is not None or target.is_floating_point():
        return "there is no kernel for class weights or probabilities"
    if legacy:
        return "size_average and reduce are left to PyTorch"
    if input.dim() < 2 or (input.dim() > 2 and input.stride(1) != 1):
        return "the logits are not a batch of rows"
    if input.shape[1] == 0:
        return "PyTorch defines what a loss over no classes does"
    return None


class CrossEntropyArgs(NamedTuple):
    x: Tensor  # With the classes last.
    target: Tensor
    ignore_index: int
    reduction: str
    label_smoothing: float
    dtype: torch.dtype
    # Whether x is a copy that only backward has, and whether its gradient then takes its place.
    owns_x: bool = False
    spends_x: bool = False


def by_row(loss: Tensor | None, reduction: str) -> Tensor | None:
    """A loss or its gradient, as the kernels take it."""
    return loss.contiguous().view(-1) if loss is not None and reduction == "none" else loss


def borrows_labels(target: Tensor) -> bool:
    """PyTorch keeps a copy of those that it cannot view as a vector."""
    return target.dim() > 1 and not target.is_contiguous()


class CrossEntropy(Loss[CrossEntropyArgs]):
    name = "cross_entropy"
    arguments = CrossEntropyArgs
    saved = 1

    def borrowed(self, args: CrossEntropyArgs) -> Collection[int]:
        """PyTorch keeps the log-probabilities, and never the logits."""
        return (0, 1) if borrows_labels(args.target) else (0,)

    def for_copies(self, args: CrossEntropyArgs, copied: CrossEntropyArgs) -> CrossEntropyArgs:
        return copied._replace(owns_x=copied.x is not args.x)

    def give_logits_to(self, node: Any) -> None:
        """Tells a call's autograd node that nothing else will have the x that it saved."""
        node.options = (*node.options[:-2], True, False)  # owns_x and spends_x

    def for_last_backward(self, args: CrossEntropyArgs) -> CrossEntropyArgs:
        return args._replace(spends_x=args.owns_x and not switches.check_finite)

    def reference(self, args: CrossEntropyArgs) -> Tensors:
        is_flat = args.target.dim() == 1
        loss = F.cross_entropy(
            rows(args.x).to(args.dtype),
            args.target if is_flat else args.target.reshape(-1),
            ignore_index=args.ignore_index,
            reduction=args.reduction,
            label_smoothing=args.label_smoothing,
        )
        return (loss if is_flat or args.reduction != "none" else loss.view(args.target.shape),)

    def reference_forward(self, args: CrossEntropyArgs, training: bool) -> Tensors:
        logits = rows(args.x).float()
        largest = logits.amax(1, keepdim=True)
        stats = torch.cat([largest, (logits - largest).exp().sum(1, keepdim=True).reciprocal()], 1)
        results = *self.reference(args), stats
        return tuple(filled(self.empty_results(None, args, training), results))

    def empty_results(
        self, backend: Backend | None, args: CrossEntropyArgs, training: bool
    ) -> Tensors:
        x, target = args.x, args.target
        loss = x.new_empty(target.shape if args.reduction == "none" else (), dtype=args.dtype)
        return loss, x.new_empty((target.numel(), STATS), dtype=torch.float32)

    def plan(self, backend: Backend, args: CrossEntropyArgs) -> Plan:
        x = args.x
        return backend.plan("cross_entropy", x, x.dtype, args.target.numel(), x.shape[-1])

    def forward(self, backend: Backend, args: CrossEntropyArgs, training: bool) -> Tensors:
        loss, stats = self.empty_results(backend, args, training)
        labels = labels_of(*args[1:5])
        check_labels("cross_entropy", labels, args.x.shape[-1])
        logits = rows(dense_rows(args.x))
        backend.on(loss).cross_entropy_forward(logits, labels, stats, by_row(loss, args.reduction))
        if not training:
            deferred_checks.finish()
        return loss, stats

    def backward(
        self, backend: Backend, args: CrossEntropyArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        deferred_checks.finish_after_backward()
        x = args.x
        grad_x = x.detach() if args.spends_x and x.is_contiguous() else empty_like(backend, x)
        of_forward = rows(dense_rows(x)), labels_of(*args[1:5]), saved[0].contiguous()
        grad_loss = by_row(grads[0], args.reduction)
        backend.on(x).cross_entropy_backward(*of_forward, grad_loss, rows(grad_x))
        return [grad_x, None]


CROSS_ENTROPY = register(CrossEntropy())
