"""activation(x · weightᵀ + bias) + residual"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.ops import arguments
from xpufuse.ops.elementwise.pointwise import finish
from xpufuse.ops.elementwise.steps import Steps, checked_steps
from xpufuse.ops.gemm import layers
from xpufuse.ops.gemm.epilogue_chain import EpilogueChain
from xpufuse.ops.gemm.product import Product
from xpufuse.runtime.autocast import autocast_all
from xpufuse.runtime.backends import Backend, Plan, stock
from xpufuse.runtime.dispatch import register, run_reference
from xpufuse.runtime.eligibility import PLAIN_TYPES
from xpufuse.runtime.gradients import Gradients, Needs, Tensors
from xpufuse.runtime.layout import empty_like, rows, rows_or_none
from xpufuse.runtime.operator import Implementation
from xpufuse.runtime.plans import prepared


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
    """activation(x · weightᵀ + bias) + residual, then each step. weight is [out, in]."""
    name = arguments.activation_name("linear", activation)
    then = checked_steps("linear", then)
    if type(weight) not in PLAIN_TYPES or x.is_nested or weight.dim() == 1:
        reason = "x is nested, or weight is a vector or a tensor subclass"
        (out,) = run_reference(LINEAR, LinearArgs(x, weight, bias, residual, name), reason)
        return finish("linear", out, then)
    parameters = weight, bias
    x, weight, bias = autocast_all(x, *parameters)
    if x.dim() == 0 or weight.dim() != 2 or x.shape[-1] != weight.shape[1]:
        problem = "x needs at least one dimension and weight two"
        if x.dim() and weight.dim() == 2:
            problem = f"x has {x.shape[-1]} features but weight expects {weight.shape[1]}"
        shapes = f"x is {list(x.shape)}, weight is {list(weight.shape)}"
        raise ArgumentError(f"linear: {problem} ({shapes})")
    arguments.check_matches("linear", "weight", weight, x)
    arguments.check_matches("linear", "bias", bias, x)
    args, objection = LinearArgs(x, weight, bias, residual, name), None
    shape = LINEAR.out_shape(args)
    if bias is not None and bias.shape != shape[-1:]:
        arguments.check_addable("linear", "bias", bias, x, shape)
        objection = "bias is not one value for each output feature"
    return _linear(args, then, shape, objection, layers.originals(x, parameters))


class LinearArgs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    residual: Tensor | None
    activation: str
    float32_parameter_grads: bool = False


class Linear(Product[LinearArgs]):
    name = "linear"
    arguments = LinearArgs

    @property
    def implementations(self) -> Sequence[Implementation[LinearArgs]]:
        return self.implementation(), self.vendor

    def out_shape(self, args: LinearArgs) -> Sequence[int]:
        return (*args.x.shape[:-1], args.weight.shape[0])

    def borrowed(self, args: LinearArgs) -> Collection[int]:
        return layers.borrowed_input(args.x, args.weight)

    def empty_gradient(self, backend: Backend | None, args: LinearArgs, position: int) -> Tensor:
        if position != 1 or not _is_transposed(args.weight):
            return super().empty_gradient(backend, args, position)
        dtype = self.parameter_grad_dtype(args)
        return empty_like(backend, args.weight.detach().t(), dtype=dtype).t()

    def multiply(self, args: LinearArgs, bias: Tensor | None) -> Tensor:
        return F.linear(args.x, args.weight, bias)

    def multiply_backward(
        self, backend: Backend | None, args: LinearArgs, grad_z: Tensor, needs: Needs
    ) -> Gradients:
        grad_x, grad_weight = self.empty_gradients(backend, args, needs[:2])
        if grad_x is not None:
            torch.mm(rows(grad_z), args.weight, out=rows(grad_x))
        if grad_weight is not None and _is_transposed(args.weight):
            stock.multiply_into(grad_weight.t(), rows(args.x).t(), rows(grad_z), adds=False)
        elif grad_weight is not None:
            stock.multiply_into(grad_weight, rows(grad_z).t(), rows(args.x), adds=False)
        return [grad_x, grad_weight]

    def plan(self, backend: Backend, args: LinearArgs) -> Plan:
        x, (outputs, features) = args.x, args.weight.shape
        return backend.plan("linear", x, x.dtype, math.prod(x.shape[:-1]), features, outputs)

    def forward(self, backend: Backend, args: LinearArgs, training: bool) -> Tensors:
        out, saved = self.empty_results(backend, args, training)
        epilogue = self.epilogue(args, saved)
        backend.on(out).linear_forward(rows(args.x), args.weight, epilogue, rows(out))
        return out, saved

    def backward(
        self, backend: Backend, args: LinearArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        grad_x, grad_weight, grad_bias = found = self.empty_gradients(backend, args, needs)
        grad = self.epilogue_grad(args, saved[0], grads[0], grad_bias)
        x, grad_x = rows(args.x), rows_or_none(grad_x)
        backend.on(x).linear_backward(x, args.weight, grad, grad_x=grad_x, grad_weight=grad_weight)
        return found


def _is_transposed(weight: Tensor) -> bool:
    """Its gradient is too, so that a parameter stored as [in, out] takes it without a copy."""
    down, across = weight.stride()
    return down == 1 and across > 1


LINEAR = register(Linear())
_linear = EpilogueChain(LINEAR)
