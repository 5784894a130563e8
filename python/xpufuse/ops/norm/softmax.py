"""softmax(x · scale + mask). Backward keeps the output alone."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from xpufuse.ops.arguments import check_addable, check_floating, object_to_dtype, refusal
from xpufuse.runtime.autocast import autocast_dtype
from xpufuse.runtime.backends import Backend, Plan
from xpufuse.runtime.dispatch import register, route
from xpufuse.runtime.eligibility import KERNEL_DTYPES, MOST_DIMENSIONS, wants_gradient
from xpufuse.runtime.gradients import Gradients, Needs, Tensors
from xpufuse.runtime.layout import broadcasts_to, dense_rows, empty_like
from xpufuse.runtime.operator import Operator
from xpufuse.runtime.plans import prepared
from xpufuse.runtime.verdicts.samples import Sampler


@prepared
def softmax(
    x: Tensor,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
) -> Tensor:
    """softmax(x · scale + mask) along `dim`. The mask broadcasts against x.

    The output has `dtype`, or else that of the sum. The kernels compute in fp32 and round once.
    """
    shape, rank, objection = x.shape, x.dim(), None
    if mask is not None:
        check_addable("softmax", "mask", mask, x, shape)
        check_floating("softmax", mask, mask=mask)
        rank = max(rank, mask.dim())
        if not mask.dim() or not broadcasts_to(mask.shape, shape):
            objection = "the mask is a scalar, or larger than x"
    if not -max(rank, 1) <= dim < max(rank, 1):
        raise refusal("softmax", "dim", dim, "be a dimension of x", x=shape)
    if not 0 < rank <= MOST_DIMENSIONS or dim not in (-1, rank - 1):
        objection = "dim is not the last of one to five dimensions"
    if dtype is None:
        check_floating("softmax", x, x=x)
        dtype = x.dtype
        if mask is not None and (mask.dim() or not shape):
            dtype = torch.promote_types(dtype, mask.dtype)
        if not x.is_cpu and dtype in KERNEL_DTYPES and autocast_dtype(x):
            dtype = torch.float32
    objection = object_to_dtype("softmax", dtype) or objection
    return route(SOFTMAX, SoftmaxArgs(x, mask, dim, scale, dtype, x.dtype), objection)[0]


class SoftmaxArgs(NamedTuple):
    """In backward, x is the output, and the mask is there only if it needs a gradient."""

    x: Tensor
    mask: Tensor | None
    dim: int
    scale: float
    dtype: torch.dtype
    x_dtype: torch.dtype


class Softmax(Operator[SoftmaxArgs]):
    name = "softmax"
    arguments = SoftmaxArgs

    def sample(self, args: SoftmaxArgs, draw: Sampler) -> SoftmaxArgs:
        made = super().sample(args, draw)
        if made.mask is not None and args.mask is not None:
            made.mask.requires_grad_(draw.trains and args.mask.requires_grad)
        return made

    def trainable(self, args: SoftmaxArgs) -> dict[str, Tensor | None]:
        """A mask is seldom learned, and its gradient would weigh on the timing."""
        return dict(x=args.x, mask=args.mask if wants_gradient(args.mask) else None)

    def reference(self, args: SoftmaxArgs) -> Tensors:
        scores = args.x if args.scale == 1 else args.x * args.scale
        scores = scores if args.mask is None else scores + args.mask
        return (torch.softmax(scores, args.dim, args.dtype),)

    def to_save(self, args: SoftmaxArgs, results: Tensors) -> Tensors:
        learned = args.mask is not None and args.mask.requires_grad
        return results[0], args.mask if learned else None

    def unread(self, args: SoftmaxArgs) -> Collection[int]:
        return (1,)

    def differentiate(
        self, args: SoftmaxArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        out, mask = args.x.to(torch.promote_types(args.dtype, torch.float32)), args.mask
        grad_scores = out * (grads[0] - (grads[0] * out).sum(-1, keepdim=True))
        return [
            grad_scores * args.scale if needs[0] else None,
            grad_scores.sum_to_size(mask.shape) if needs[1] and mask is not None else None,
        ]

    def empty_results(self, backend: Backend | None, args: SoftmaxArgs, training: bool) -> Tensors:
        return (empty_like(backend, args.x, dtype=args.dtype),)

    def empty_gradient(self, backend: Backend | None, args: SoftmaxArgs, position: int) -> Tensor:
        tensors: Tensors = args.x, args.mask
        return empty_like(backend, tensors[position], dtype=None if position else args.x_dtype)

    def plan(self, backend: Backend, args: SoftmaxArgs) -> Plan:
        x, rows = args.x, math.prod(args.x.shape[:-1])
        fused = (args.scale != 1) + (args.mask is not None) + (args.dtype != args.x_dtype)
        return backend.plan("softmax", x, args.x_dtype, rows, x.shape[-1], fused)

    def forward(self, backend: Backend, args: SoftmaxArgs, training: bool) -> Tensors:
        x, mask = args.x, args.mask
        if mask is not None:
            mask = dense_rows(mask.expand(*mask.shape[:-1], x.shape[-1]))
        results = self.empty_results(backend, args, training)
        backend.on(x).softmax_forward(x.contiguous(), args.scale, mask, *results)
        return results

    def backward(
        self, backend: Backend, args: SoftmaxArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        out, grad = args.x.contiguous(), grads[0].contiguous()
        grad_x, grad_mask = self.empty_gradients(backend, args, needs)
        is_summed = needs[1] and grad_mask.shape != out.shape
        grad_scores = empty_like(backend, out, dtype=torch.float32) if is_summed else grad_mask
        kernels = backend.on(out)
        kernels.softmax_backward(out, args.scale, grad, grad_x=grad_x, grad_scores=grad_scores)
        if is_summed:
            grad_mask.copy_(grad_scores.sum_to_size(grad_mask.shape))
        return [grad_x, grad_mask]


SOFTMAX = register(Softmax())
