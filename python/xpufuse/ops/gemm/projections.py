"""What multi_linear and the gates share: linear layers on one input, ours or the vendor's."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from xpufuse.ops.gemm.layers import borrowed_input
from xpufuse.runtime.autocast import uncast
from xpufuse.runtime.backends import Backend, Fields, Plan, stock
from xpufuse.runtime.eligibility import wants_gradient
from xpufuse.runtime.gradients import Gradients, Tensors
from xpufuse.runtime.layout import dense_or_none, empty_like, rows, rows_or_none
from xpufuse.runtime.operator import Operator

# Its tensors are x, and then each layer's weight and bias. The last layers may be absent.
L = TypeVar("L", bound=Any)


class ProjectionGrad(NamedTuple):
    """As in C++."""

    weight: Tensor
    grad_out: Tensor
    grad_weight: Tensor | None
    grad_bias: Tensor | None


class Projections(Operator[L]):
    vendor_name = "vendor+epilogue"
    sharing: int  # How many of the layers read x.

    def __init__(self, name: str) -> None:
        self.name = name

    def layers(self, args: L) -> list[tuple[Tensor, Tensor | None]]:
        return [(args[at], args[at + 1]) for at in range(1, self.inputs, 2) if args[at] is not None]

    def declined(self, args: L) -> Tensors:
        """The layers share the cast of x, and autocast makes their own."""
        return self.reference(self.arguments(args.x, *map(uncast, args[1:])))

    def extent(self, args: L) -> int:
        widest = max(len(weight) for weight, _ in self.layers(args))
        return max(super().extent(args), math.prod(args.x.shape[:-1]) * widest)

    def unread(self, args: L) -> Collection[int]:
        """Each factor serves the other's gradient alone, and a bias serves none."""
        weights = range(1, 2 * self.sharing, 2)
        x = () if wants_gradient(*[args[at] for at in weights]) else (0,)
        return *x, *(() if args.x.requires_grad else weights), *range(2, self.inputs, 2)

    def borrowed(self, args: L) -> Collection[int]:
        return borrowed_input(args.x, *args[1 : 2 * self.sharing : 2])

    def empty_gradient(self, backend: Backend | None, args: L, position: int) -> Tensor:
        is_wide = position and args.float32_parameter_grads
        return empty_like(backend, args[position], dtype=torch.float32 if is_wide else None)

    def plan(self, backend: Backend, args: L) -> Plan:
        x, count = args.x, math.prod(args.x.shape[:-1])
        shapes = [weight.shape for weight, _ in self.layers(args)]
        if self.by_vendor:
            return backend.plan("epilogue", x, x.dtype, count * max(size for size, _ in shapes))
        # Each needs a kernel, and the largest decides whether they pay.
        shapes.sort(key=math.prod, reverse=True)
        plans = [backend.plan("linear", x, x.dtype, count, width, size) for size, width in shapes]
        return next((plan for plan in plans if plan[0] is None), plans[0])

    def fields(self, args: L, outs: Tensors) -> list[Fields]:
        """Those of a C++ Projection, for as many layers as there are outputs."""
        return [
            dict(weight=weight, bias=dense_or_none(bias), out=rows_or_none(out))
            for (weight, bias), out in zip(self.layers(args), outs, strict=False)
        ]

    def project(self, backend: Backend, args: L, outs: Tensors) -> None:
        x, layers = rows(args.x), self.fields(args, outs)
        if self.by_vendor:
            for layer in layers:
                stock.linear_into(layer["out"], x, layer["weight"], layer["bias"])
        else:
            backend.on(x).multi_linear_forward(x, layers)

    def project_backward(
        self, backend: Backend, tensors: Tensors, grad_outs: Tensors, found: Gradients
    ) -> None:
        """`tensors` are an input and each layer's weight and bias. It fills `found` for each."""
        x, grad_x = rows(tensors[0]), rows_or_none(found[0])
        layers = [
            ProjectionGrad(tensors[at], rows(grad.contiguous()), found[at], found[at + 1])
            for at, grad in zip(range(1, len(found), 2), grad_outs, strict=False)
            if grad is not None
        ]
        if not self.by_vendor:
            backend.on(x).multi_linear_backward(x, layers, grad_x)
            return
        for index, (weight, grad_out, grad_weight, grad_bias) in enumerate(layers):
            if grad_bias is not None:
                backend.on(x).epilogue_backward(dict(grad_out=grad_out, grad_bias=grad_bias))
            if grad_x is not None:
                stock.multiply_into(grad_x, grad_out, weight, adds=index > 0)
            if grad_weight is not None:
                stock.multiply_into(grad_weight, grad_out.t(), x, adds=False)
