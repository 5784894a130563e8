"""layer_norm and rms_norm: normalize(x + residual) · weight + bias, over the last dimensions.

Backward keeps x + residual, and neither term.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpufuse.ops.arguments import check_addable, check_floating, object_to_dtype, refusal
from xpufuse.ops.norm.aten import is_narrow
from xpufuse.runtime import torch_internals
from xpufuse.runtime.autocast import autocast_widens
from xpufuse.runtime.backends import Backend, Fields, Plan
from xpufuse.runtime.dispatch import register, route
from xpufuse.runtime.eligibility import MOST_DIMENSIONS, is_observed, wants_gradient
from xpufuse.runtime.gradients import Gradients, Needs, Tensors, filled
from xpufuse.runtime.layout import dense_or_none, empty_like
from xpufuse.runtime.operator import Operator
from xpufuse.runtime.plans import prepared
from xpufuse.runtime.saving import is_exposed_output

_EPS_FP32, _EPS_FP64 = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps


@prepared
def layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    return_sum: bool = False,
    dtype: torch.dtype | None = None,
) -> Any:
    """(s - mean(s)) / sqrt(variance(s) + eps) · weight + bias, where s = x + residual.

    The tensors may differ in dtype. The output has `dtype`, or else that of s. With `return_sum`
    the result is (output, s). Given a residual, backward adds the gradient of s in the same pass.
    """
    if dtype is None and autocast_widens(x):
        dtype = torch.float32
    tensors = x, residual, weight, bias
    return _normalize(LAYER_NORM, tensors, normalized_shape, eps, return_sum, dtype)


@prepared
def rms_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
    return_sum: bool = False,
    dtype: torch.dtype | None = None,
) -> Any:
    """s / sqrt(mean(s²) + eps) · weight, where s = x + residual. The keywords are layer_norm's.

    Without `eps`, it is the epsilon of fp32, or of fp64 for an x of that dtype.
    """
    if eps is None:
        eps = _EPS_FP64 if x.dtype == torch.float64 else _EPS_FP32
    if dtype is None and torch_internals.AUTOCAST_WIDENS_RMS_NORM and autocast_widens(x):
        dtype = torch.float32
    tensors = x, residual, weight, None
    return _normalize(RMS_NORM, tensors, normalized_shape, eps, return_sum, dtype)


def _normalize(
    operator: "RowNorm",
    tensors: Tensors,
    normalized_shape: Sequence[int],
    eps: float,
    return_sum: bool,
    dtype: torch.dtype | None,
) -> Any:
    x, residual, weight, bias = tensors
    name, dims = operator.name, len(normalized_shape)
    if residual is not None and (
        residual.shape != x.shape
        or residual.device != x.device
        or not (residual.is_floating_point() and x.is_floating_point())
    ):
        # PyTorch does the broadcasting and the conversion.
        check_addable(name, "residual", residual, x, x.shape)
        x, residual = x + residual, None

    row = tuple(normalized_shape)
    if not dims or tuple(x.shape[-dims:]) != row:
        must = f"end in normalized_shape, {list(row)}, which needs at least one size"
        raise refusal(name, "x", x.shape, must)
    check_floating(name, x, x=x)
    check_floating(name, x, row, weight=weight, bias=bias)
    residual_dtype = None if residual is None else residual.dtype
    if dtype is None:
        dtype = torch.promote_types(x.dtype, residual_dtype or x.dtype)
    objection = object_to_dtype(name, dtype)
    if x.dim() > MOST_DIMENSIONS:
        objection = "x has more than five dimensions"

    # Without a residual the sum is x. Handing it back as a result fuses its gradients, but only an
    # eager call can, and PyTorch then refuses writes to it.
    wants_sum = return_sum and (
        residual is not None or (x.requires_grad and not (is_observed() or is_exposed_output(1)))
    )
    options = dims, eps, wants_sum, dtype, x.dtype, residual_dtype
    out, total = route(operator, RowNormArgs(x, residual, weight, bias, *options), objection)
    return (out, total if wants_sum else x) if return_sum else out


# For each row: the mean as a sum of two floats, and 1 / sqrt(variance + eps).
STATS = 3


class RowNormArgs(NamedTuple):
    """In backward, x is the sum and there is no residual."""

    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    dims: int
    eps: float
    wants_sum: bool
    dtype: torch.dtype
    x_dtype: torch.dtype
    residual_dtype: torch.dtype | None

    def rows_and_width(self) -> tuple[int, int]:
        shape = self.x.shape
        return math.prod(shape[: -self.dims]), math.prod(shape[-self.dims :])


def _sum_dtype(args: RowNormArgs) -> torch.dtype:
    return torch.promote_types(args.x_dtype, args.residual_dtype or args.x_dtype)


def _is_mixed(args: RowNormArgs) -> bool:
    dtypes = [each.dtype for each in (args.weight, args.bias) if each is not None]
    return any(each != args.dtype for each in (_sum_dtype(args), *dtypes))


class RowNorm(Operator[RowNormArgs]):
    arguments = RowNormArgs
    outputs = 2
    saved = 1
    sources = (0, 1, 2, 3), (0, 1)
    incidental = ("wants_sum",)

    def __init__(self, name: str, centered: bool) -> None:
        self.name, self.centered = name, centered

    def reference(self, args: RowNormArgs) -> Tensors:
        """The output and the sum. Mixed dtypes are computed in fp32, or in fp64 if one is that."""
        total = args.x if args.residual is None else args.x + args.residual
        tensors: list[Any] = [total, args.weight, args.bias]
        dtypes = [each.dtype for each in tensors if each is not None]
        if any(each != args.dtype for each in dtypes):
            wide = torch.float64 if torch.float64 in (*dtypes, args.dtype) else torch.float32
            tensors = [None if each is None else each.to(wide) for each in tensors]
        shape = total.shape[-args.dims :]
        if self.centered:
            out = torch.layer_norm(tensors[0], shape, tensors[1], tensors[2], args.eps)
        else:
            out = torch.rms_norm(tensors[0], shape, tensors[1], args.eps)
        return out.to(args.dtype), total

    def reference_forward(self, args: RowNormArgs, training: bool) -> Tensors:
        out, total = self.reference(args)
        stats = self._statistics(args, total) if training else None
        out, kept, stats = filled(self.empty_results(None, args, training), (out, total, stats))
        return out, total if args.wants_sum and kept is None else kept, stats

    def _statistics(self, args: RowNormArgs, total: Tensor) -> Tensor:
        values = total.reshape(args.rows_and_width()).float()
        mean = values.mean(1, keepdim=True) * self.centered
        rest = (values - mean).mean(1, keepdim=True) * self.centered
        variance = (values - mean - rest).square().mean(1, keepdim=True)
        return torch.cat((mean, rest, (variance + args.eps).rsqrt()), 1)

    def to_save(self, args: RowNormArgs, results: Tensors) -> Tensors:
        total = args.x if args.residual is None else results[1]
        return total, None, args.weight, args.bias, results[2]

    def unread(self, args: RowNormArgs) -> Collection[int]:
        return (3,) if wants_gradient(args.x, args.residual) else (2, 3)

    def borrowed(self, args: RowNormArgs) -> Collection[int]:
        positions = (0,) if args.residual is None and self._borrows_sum(args) else ()
        return (*positions, 2) if is_narrow(args.weight) and _is_mixed(args) else positions

    def borrowed_outputs(self, args: RowNormArgs) -> Collection[int]:
        return (1,) if args.wants_sum and self._borrows_sum(args) else ()

    def _borrows_sum(self, args: RowNormArgs) -> bool:
        """PyTorch keeps only an fp32 copy of what it widens. Its RMSNorm is several operators."""
        if not (self.centered or wants_gradient(args.x, args.residual)):
            return True
        return _sum_dtype(args) != torch.float32 and (not self.centered or _is_mixed(args))

    def passed_on(self, needs: Needs, grads: Tensors) -> Gradients | None:
        return [grads[1] if need else None for need in needs] if grads[0] is None else None

    def differentiate(
        self, args: RowNormArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        of_sum = needs[0] or needs[1]
        found = super().differentiate(args, saved, grads, (of_sum, False, *needs[2:]))
        return [found[0] if needs[0] else None, found[0] if needs[1] else None, *found[2:]]

    def empty_results(self, backend: Backend | None, args: RowNormArgs, training: bool) -> Tensors:
        x, total, stats = args.x, None, None
        if args.residual is not None and (training or args.wants_sum):
            total = empty_like(backend, x, dtype=_sum_dtype(args))
        if training:
            stats = x.new_empty((args.rows_and_width()[0], STATS), dtype=torch.float32)
        return empty_like(backend, x, dtype=args.dtype), total, stats

    def empty_gradients(
        self, backend: Backend | None, args: RowNormArgs, needs: Needs
    ) -> Gradients:
        grad_x = empty_like(backend, args.x, dtype=args.x_dtype) if needs[0] else None
        grad_residual = grad_x if needs[1] else None
        if needs[1] and (grad_x is None or args.residual_dtype != args.x_dtype):
            grad_residual = empty_like(backend, args.x, dtype=args.residual_dtype)
        of_affine = super().empty_gradients(None, args, (False, False, *needs[2:]))[2:]
        return [grad_x, grad_residual, *of_affine]

    def plan(self, backend: Backend, args: RowNormArgs) -> Plan:
        kind = self.centered, args.residual_dtype is not None
        return backend.plan("row_norm", args.x, args.x_dtype, *args.rows_and_width(), *kind)

    def forward(self, backend: Backend, args: RowNormArgs, training: bool) -> Tensors:
        out, total, stats = self.empty_results(backend, args, training)
        tensors = dict(residual=dense_or_none(args.residual), sum=total, out=out)
        backend.on(args.x).row_norm_forward(self._fields(args, stats), args.eps, **tensors)
        return out, args.x if total is None and args.wants_sum else total, stats

    def backward(
        self, backend: Backend, args: RowNormArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        x, residual, weight, bias = found = self.empty_gradients(backend, args, needs)
        backend.on(args.x).row_norm_backward(
            self._fields(args, saved[0]),
            grad_out=grads[0].contiguous(),
            grad_sum=dense_or_none(grads[1]),
            grads=dict(x=x, residual=None if residual is x else residual, weight=weight, bias=bias),
        )
        return found

    def _fields(self, args: RowNormArgs, stats: Tensor | None) -> Fields:
        """The fields of the C++ RowNorm."""
        x, weight, bias = args.x.contiguous(), dense_or_none(args.weight), dense_or_none(args.bias)
        width, stats = args.rows_and_width()[1], dense_or_none(stats)
        return dict(x=x, weight=weight, bias=bias, width=width, centered=self.centered, stats=stats)


LAYER_NORM = register(RowNorm("layer_norm", centered=True))
RMS_NORM = register(RowNorm("rms_norm", centered=False))
