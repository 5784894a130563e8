"""activation(x · gate_weightᵀ + gate_bias) * (x · up_weightᵀ + up_bias)

A down projection may follow. Backward keeps the gate's two inputs, and not its result.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.ops import arguments
from xpufuse.ops.activations import activate
from xpufuse.ops.gemm import layers
from xpufuse.ops.gemm.projections import Projections
from xpufuse.ops.residual import route_with_residual
from xpufuse.runtime.autocast import autocast_all
from xpufuse.runtime.backends import Backend, stock
from xpufuse.runtime.dispatch import register, run_reference
from xpufuse.runtime.eligibility import wants_gradient
from xpufuse.runtime.gradients import Gradients, Needs, Tensors, filled
from xpufuse.runtime.layout import dense_or_none, empty, empty_like, rows, rows_or_none
from xpufuse.runtime.plans import prepared


@prepared
def gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    *,
    activation: str | None = "silu",
) -> Tensor:
    """activation(linear(x, gate_weight, gate_bias)) * linear(x, up_weight, up_bias)."""
    parameters = [gate_weight, gate_bias, up_weight, up_bias, None, None]
    return _gate(GATED_LINEAR, x, parameters, None, activation)


@prepared
def gated_mlp(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    activation: str | None = "silu",
    residual: Tensor | None = None,
) -> Tensor:
    """linear(gated_linear(...), down_weight, down_bias) + residual. It saves no hidden value."""
    parameters = [gate_weight, gate_bias, up_weight, up_bias, down_weight, down_bias]
    return _gate(GATED_MLP, x, parameters, residual, activation)


def _gate(
    operator: "Gated", x: Tensor, given: list[Any], residual: Tensor | None, activation: str | None
) -> Tensor:
    """`given` is each layer's weight and bias."""
    name = operator.name
    options: list[Any] = [residual, arguments.activation_name(name, activation)]
    if objection := layers.why_not_layers(x, given):
        return run_reference(operator, GatedArgs(x, *given, *options), objection)[0]
    args = GatedArgs(*[*autocast_all(x, *given), *options])
    x, shape = args.x, args.gate_weight.shape
    layers.check_layer(name, "gate_", x, args.gate_weight, args.gate_bias, None)
    arguments.check_matches(name, "up_weight", args.up_weight, x, shape)
    arguments.check_matches(name, "up_bias", args.up_bias, x, shape[:1])
    if args.down_weight is not None:
        layers.check_layer(name, "down_", x, args.down_weight, args.down_bias, shape[0])
    return route_with_residual(operator, args, out_shape(args), None, layers.originals(x, given))


class GatedArgs(NamedTuple):
    x: Tensor
    gate_weight: Tensor
    gate_bias: Tensor | None
    up_weight: Tensor
    up_bias: Tensor | None
    down_weight: Tensor | None
    down_bias: Tensor | None
    residual: Tensor | None
    activation: str
    float32_parameter_grads: bool = False


def out_shape(args: GatedArgs) -> tuple[int, ...]:
    last = args.gate_weight if args.down_weight is None else args.down_weight
    return *args.x.shape[:-1], last.shape[0]


def _empty_hidden(backend: Backend | None, args: GatedArgs) -> Tensor:
    return empty(backend, args.x, (*args.x.shape[:-1], args.gate_weight.shape[0]))


class Gated(Projections[GatedArgs]):
    arguments = GatedArgs
    adds_residual = True
    unplanned_kernels = "gate_forward", "gate_backward"
    saved = intermediates = sharing = 2

    def reference(self, args: GatedArgs) -> Tensors:
        return self.from_intermediates(args, *self.to_intermediates(args))

    def reference_forward(self, args: GatedArgs, training: bool) -> Tensors:
        pair = self.to_intermediates(args)
        values = *self.from_intermediates(args, *pair), *pair
        return tuple(filled(self.empty_results(None, args, training), values))

    def to_intermediates(self, args: GatedArgs) -> Tensors:
        gate = F.linear(args.x, args.gate_weight, args.gate_bias)
        return gate, F.linear(args.x, args.up_weight, args.up_bias)

    def from_intermediates(self, args: GatedArgs, *intermediates: Tensor) -> Tensors:
        gate, up = intermediates
        out = activate(gate, args.activation) * up
        if args.down_weight is not None:
            out = F.linear(out, args.down_weight, args.down_bias)
        return (activate(out, "none", args.residual),)

    def needed_last(self, needs: Needs) -> Sequence[bool]:
        return [False] * 5 + [*needs[5:]]

    def unread(self, args: GatedArgs) -> Collection[int]:
        return [*super().unread(args), *([] if wants_gradient(*args[:5]) else [5])]

    def empty_results(self, backend: Backend | None, args: GatedArgs, training: bool) -> Tensors:
        gate, up = (_empty_hidden(backend, args) if training else None for _ in range(2))
        return empty(backend, args.x, out_shape(args)), gate, up

    def forward(self, backend: Backend, args: GatedArgs, training: bool) -> Tensors:
        out, gate, up = self.empty_results(backend, args, training)
        kernels, result, down = backend.on(out), rows(out), args.down_weight
        hidden = result if down is None else rows(_empty_hidden(backend, args))
        if self.by_vendor:
            pair = (rows(gate), rows(up)) if training else (hidden, torch.empty_like(hidden))
            self.project(backend, args, pair)
            kernels.gate_forward(dict(gate=pair[0], up=pair[1], activation=args.activation), hidden)
        else:
            projections = self.fields(args, (gate, up))
            kernels.gated_linear_forward(rows(args.x), *projections, args.activation, hidden)
        if down is not None:
            bias = dense_or_none(args.down_bias)
            residual = rows_or_none(dense_or_none(args.residual))
            if not self.by_vendor:
                kernels.linear_forward(hidden, down, dict(bias=bias, residual=residual), result)
            else:
                stock.linear_into(result, hidden, down, bias)
                if residual is not None:
                    kernels.epilogue_forward(result, dict(residual=residual), result)
        return out, gate, up

    def backward(
        self, backend: Backend, args: GatedArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        found, down = self.empty_gradients(backend, args, needs), args.down_weight
        grad = hidden = rows(grads[0].contiguous())
        gate, up = (rows(each.contiguous()) for each in saved)
        if down is not None:
            hidden = empty_like(backend, gate)
            self.project_backward(backend, (gate, down), (grad,), [hidden, None, None])

        # The hidden value takes the place of its own gradient, if the down weight's needs it.
        of_pair = empty_like(backend, gate), empty_like(backend, up)
        fields = dict(gate=gate, up=up, activation=args.activation)
        backend.on(grad).gate_backward(fields, hidden, *of_pair, out=hidden if needs[5] else None)
        if any(needs[5:]):
            self.project_backward(backend, (hidden, down), (grad,), [None, *found[5:]])
        self.project_backward(backend, args, of_pair, found)
        return found


GATED_LINEAR = register(Gated("gated_linear"))
GATED_MLP = register(Gated("gated_mlp"))
