"""A linear layer that gives its weight's gradient as two factors, for step_in_backward.

The factors travel through autograd as the gradients of two placeholders, which _Handover makes from
the weight. So the layer is an operator like any other, and the optimizer is met only in backward.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from xpufuse import functional
from xpufuse.ops import arguments
from xpufuse.ops.elementwise.pointwise import followed_by
from xpufuse.ops.elementwise.steps import Steps
from xpufuse.ops.gemm.linear import LINEAR, Linear, LinearArgs
from xpufuse.optim.early_steps import owner_of
from xpufuse.optim.rule import Factors
from xpufuse.runtime import torch_internals
from xpufuse.runtime.autocast import autocast_dtype
from xpufuse.runtime.backends import Backend
from xpufuse.runtime.derivative import Derivative
from xpufuse.runtime.dispatch import route
from xpufuse.runtime.eligibility import why_not_eager
from xpufuse.runtime.gradients import Gradients, Needs, Tensors
from xpufuse.runtime.layout import rows
from xpufuse.runtime.plans import prepared
from xpufuse.runtime.recorder import each_time
from xpufuse.switches import switches


@prepared
def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    then: Steps = (),
) -> Tensor:
    """functional.linear, which steps an enabled weight inside its gradient's kernel if it can."""
    plain = partial(functional.linear, activation=activation, residual=residual, then=then)
    trains = torch.is_grad_enabled() and weight.requires_grad
    if not trains or why_not_eager((x, weight, bias, residual)) or weight.dim() != 2:
        return plain(x, weight, bias)
    if then:
        produce, shape = partial(linear, x, weight, bias), (*x.shape[:-1], weight.shape[0])
        return followed_by("linear", produce, shape, activation, residual, then)

    weight, left, right = each_time(_Handover.apply)(weight, x.shape[:-1].numel())
    name = arguments.activation_name("linear", activation)
    args = FactoredArgs(x, weight, bias, left, right, residual, name)
    return route(_FACTORED, args)[0] if _is_plain_fp32(args) else plain(x, weight, bias)


class FactoredArgs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    left: Tensor
    right: Tensor
    residual: Tensor | None
    activation: str


class FactoredLinear(Linear):
    """The weight's gradient is its own, if any, plus the product of the placeholders'."""

    arguments: Any = FactoredArgs

    def __init__(self) -> None:
        self.apply = Derivative(self).apply

    def judged_as(self, args: Any) -> tuple[Linear, LinearArgs]:
        return LINEAR, LinearArgs(args.x, args.weight, args.bias, args.residual, args.activation)

    def backward(
        self, backend: Backend, args: Any, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        grad_z, grad_bias = self.through_epilogue(backend, args, saved[0], grads[0], needs)
        grad_x = None
        if needs[0]:
            product = args._replace(activation="none")
            grad_x = LINEAR.backward(backend, product, (None,), (grad_z,), (True, False, False))[0]
        return [grad_x, None, grad_bias, rows(grad_z), rows(args.x).contiguous()]

    def vendor_backward(self, *given: Any) -> Gradients:
        return [*super().vendor_backward(*given), None, None]

    def reference_backward(self, *given: Any) -> Gradients:
        return [*super().reference_backward(*given), None, None]


_FACTORED: Any = FactoredLinear()


def _is_plain_fp32(args: FactoredArgs) -> bool:
    """Anything else, mistakes included, is left to functional.linear."""
    x, (out_features, in_features) = args.x, args.weight.shape
    tensors = [each for each in args if isinstance(each, Tensor)]
    return (
        not (switches.check_finite or autocast_dtype(x))
        and x.shape[-1:] == (in_features,)
        and (args.bias is None or args.bias.shape == (out_features,))
        and (args.residual is None or args.residual.shape == (*x.shape[:-1], out_features))
        and all(each.dtype == torch.float32 and each.device == x.device for each in tensors)
    )


class _Handover(torch.autograd.Function):
    """Gives the weight, and placeholders for two factors of `count` rows.

    Its backward follows the layer's, which needs the weight from before the step.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, count: int) -> Tensors:
        ctx.set_materialize_grads(False)
        ctx.parameter = _parameter_behind(weight)
        ctx.is_transposed = ctx.parameter is not weight and ctx.parameter is not None
        if early := owner_of(ctx.parameter):
            early.note_call(ctx.parameter)
        return weight, *[weight.new_empty_strided((count, size), (0, 0)) for size in weight.shape]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, left: Any, right: Any) -> Tensors:
        early = owner_of(ctx.parameter)
        factors = Factors(right, left) if ctx.is_transposed else Factors(left, right)
        if early and _is_accumulated(ctx.parameter):
            early.note_use(ctx.parameter)
            if grad is None and left is not None and early.takes(ctx.parameter, factors):
                early.arrive(ctx.parameter, factors)
                return None, None
        if left is not None:
            product = factors.product().t() if ctx.is_transposed else factors.product()
            grad = product if grad is None else grad + product
        return grad, None


def _parameter_behind(weight: Tensor) -> Tensor | None:
    """The matrix that `weight` is, or is the transpose of."""
    if weight.is_leaf:
        return weight
    base = torch_internals.base_of(weight)
    if base is None or (weight.shape[::-1], weight.stride()[::-1]) != (base.shape, base.stride()):
        return None
    return base


def _is_accumulated(parameter: Tensor) -> bool:
    """Whether this pass would add to the weight's .grad, which torch.autograd.grad does not."""
    with torch.enable_grad():
        accumulator = get_gradient_edge(parameter).node
    try:
        return torch_internals.will_run(accumulator)
    except RuntimeError:  # torch.autograd.grad is to return this very gradient.
        return False
