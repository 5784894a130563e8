"""activation(group_norm(x) · weight + bias + shift) + residual

Backward keeps x and each group's statistics.
"""

import math
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpufuse.ops import arguments
from xpufuse.ops.activations import activate
from xpufuse.ops.elementwise.pointwise import followed_by
from xpufuse.ops.elementwise.steps import Steps
from xpufuse.ops.norm.aten import aten_weight, copied_by_aten, is_narrow
from xpufuse.ops.norm.stats import STATS, GroupedNorm
from xpufuse.ops.residual import route_with_residual
from xpufuse.runtime.autocast import autocast, autocast_widens
from xpufuse.runtime.backends import Backend, Fields
from xpufuse.runtime.dispatch import register
from xpufuse.runtime.eligibility import (
    KERNEL_DTYPES,
    MOST_DIMENSIONS,
    any_requires_grad,
    wants_gradient,
)
from xpufuse.runtime.gradients import Gradients, Needs, Tensors
from xpufuse.runtime.layout import dense, dense_or_none, empty_like, prefers_channels_last
from xpufuse.runtime.plans import prepared

_AFFINE = "weight", "bias", "shift"


@prepared
def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    shift: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    then: Steps = (),
) -> Tensor:
    """activation(group_norm(x) · weight + bias + shift) + residual.

    x is [N, C, ...], weight and bias are [C], and shift is [N, C]. With `out_dtype`, which is
    x's dtype or float32, all of it is computed in fp32 and rounded once.
    """
    if then:
        produce = partial(
            group_norm, x, num_groups, weight, bias, eps, shift=shift, out_dtype=out_dtype
        )
        return followed_by("group_norm", produce, x.shape, activation, residual, then)
    name = arguments.activation_name("group_norm", activation)
    shape = x.shape
    if len(shape) < 2 or num_groups < 1 or shape[1] % num_groups != 0:
        must = f"be [N, C, ...], with C a multiple of num_groups ({num_groups})"
        raise arguments.refusal("group_norm", "x", shape, must)
    if out_dtype not in (None, x.dtype, torch.float32):
        raise arguments.refusal(
            "group_norm", "out_dtype", out_dtype, f"be float32 or x's {x.dtype}"
        )
    if autocast_widens(x):
        out_dtype = out_dtype or torch.float32

    dtypes: Collection[torch.dtype] = (x.dtype,)
    if out_dtype is not None and x.dtype in KERNEL_DTYPES:
        dtypes = KERNEL_DTYPES
    elif x.element_size() == 2:
        dtypes = (x.dtype, torch.float32)
    arguments.check_matches("group_norm", "weight", weight, x, (shape[1],), dtypes)
    arguments.check_matches("group_norm", "bias", bias, x, (shape[1],), dtypes)
    objection = "x has more than five dimensions" if len(shape) > MOST_DIMENSIONS else None
    if 0 in shape[1:]:
        objection = "PyTorch defines what empty groups do"
    if shift is not None:
        arguments.check_matches("group_norm", "shift", shift, x, shape[:2], (shift.dtype,))
        if out_dtype is None and torch.promote_types(x.dtype, shift.dtype) != x.dtype:
            objection = "shift promotes the output's dtype"
    args = GroupNormArgs(
        x, weight, bias, shift, residual, num_groups, eps, prefers_channels_last(x), name, out_dtype
    )
    return route_with_residual(GROUP_NORM, args, shape, objection, dtype=out_dtype)


class GroupNormArgs(NamedTuple):
    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    shift: Tensor | None
    residual: Tensor | None
    groups: int
    eps: float
    channels_last: bool
    activation: str
    out_dtype: torch.dtype | None

    def widened(self) -> list[Any]:
        """x, the weight and the bias on which PyTorch computes."""
        tensors = [self.x, aten_weight(self.weight, self.bias), self.bias]
        if self.out_dtype is None and not self.is_mixed_on_gpu():
            return tensors
        return [None if each is None else autocast(each, torch.float32) for each in tensors]

    def is_mixed_on_gpu(self) -> bool:
        """Only PyTorch's CPU kernel takes fp32 parameters with a 16-bit x."""
        dtypes = [each.dtype for each in (self.weight, self.bias) if each is not None]
        return not self.x.is_cpu and any(each != self.x.dtype for each in dtypes)

    def keeps_bias(self) -> bool:
        return self.activation != "none" and self.bias is not None

    def after_norm(self, z: Tensor) -> Tensor:
        if self.out_dtype is None and self.is_mixed_on_gpu():
            z = z.to(self.x.dtype)
        if self.shift is not None:
            z = z + self.shift.reshape(*self.shift.shape, *[1] * (z.dim() - 2))
        out = activate(z, self.activation, self.residual)
        return out if self.out_dtype is None else out.to(self.out_dtype)

    def fields(self, stats: Tensor | None) -> Fields:
        """The fields of the C++ GroupNorm."""
        return dict(
            x=dense(self.x, self.channels_last),
            affine={name: dense_or_none(getattr(self, name)) for name in _AFFINE},
            activation=self.activation,
            stats=dense_or_none(stats),
        )


class GroupNorm(GroupedNorm[GroupNormArgs]):
    name = "group_norm"
    arguments = GroupNormArgs

    def unread(self, args: GroupNormArgs) -> Collection[int]:
        return (2, 3) if args.activation == "none" else (2,)

    def borrowed(self, args: GroupNormArgs) -> Collection[int]:
        """Backward makes the value before the activation again, which takes the shift too."""
        x, weight = args.x, args.weight
        positions: tuple[int, ...] = (0, 1)
        is_widened = args.out_dtype is not None and is_narrow(weight)
        if wants_gradient(x, weight, args.bias) and not is_widened:
            # Only on a CPU does ATen take channels-last images as they are.
            positions = copied_by_aten(x, weight, args.channels_last and x.is_cpu)
            if args.out_dtype is not None and is_narrow(x) and 0 not in positions:
                positions = (0, *positions)
        return positions if args.activation == "none" else (*positions, 3)

    def reference(self, args: GroupNormArgs) -> Tensors:
        x, weight, bias = args.widened()
        trains_affine_alone = not x.requires_grad and any_requires_grad((weight, bias))
        if trains_affine_alone and x.is_cpu and prefers_channels_last(x):
            # In torch 2.5 the channels-last backward pass crashes unless it makes x's gradient.
            z = dense(torch.group_norm(x.contiguous(), args.groups, weight, bias, args.eps), True)
        else:
            z = torch.group_norm(x, args.groups, weight, bias, args.eps)
        return (args.after_norm(z),)

    def reference_forward(self, args: GroupNormArgs, training: bool) -> Tensors:
        (x, weight, bias), shape = args.widened(), args.x.shape
        sizes = shape[0], shape[1], math.prod(shape[2:]), args.groups
        affine = dense_or_none(weight), dense_or_none(bias)
        z, mean, rstd = torch.native_group_norm(x.contiguous(), *affine, *sizes, args.eps)
        stats = self.rows_of(args, mean, rstd, rstd**-2 - args.eps)
        return dense(args.after_norm(z), args.channels_last), stats

    def empty_results(
        self, backend: Backend | None, args: GroupNormArgs, training: bool
    ) -> Tensors:
        x, groups = args.x, args.groups
        width = STATS + x.shape[1] // groups if args.keeps_bias() else STATS
        stats = x.new_empty((x.shape[0], groups, width), dtype=torch.float32)
        return empty_like(backend, x, args.channels_last, args.out_dtype), stats

    def forward(self, backend: Backend, args: GroupNormArgs, training: bool) -> Tensors:
        out, stats = self.empty_results(backend, args, training)
        residual = dense_or_none(args.residual, args.channels_last)
        backend.on(out).group_norm_forward(args.fields(stats), args.eps, residual, out)
        return out, stats

    def backward(
        self, backend: Backend, args: GroupNormArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        found = self.empty_gradients(backend, args, needs)
        fields, grad = args.fields(saved[0]), dense(grads[0], args.channels_last)
        of_affine = dict(zip(_AFFINE, found[1:], strict=True))
        backend.on(grad).group_norm_backward(fields, grad, grad_x=found[0], grad_affine=of_affine)
        return found


GROUP_NORM = register(GroupNorm())
