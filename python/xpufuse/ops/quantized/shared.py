"""Quantized layers that share their input, in one native call where no gradient is wanted."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.ops import arguments
from xpufuse.ops.quantized.linear import Quantized, check_input, checked_weight, multiply
from xpufuse.ops.quantized.operator import QUANTIZED
from xpufuse.runtime.autocast import autocast_dtype
from xpufuse.runtime.backends import Backend, Plan
from xpufuse.runtime.backends.base import NO_KERNEL
from xpufuse.runtime.choice import choose, run_forward
from xpufuse.runtime.eligibility import any_requires_grad, why_not_eager
from xpufuse.runtime.gradients import Tensors
from xpufuse.runtime.layout import dense, dense_or_none, empty, rows
from xpufuse.runtime.operator import Operator
from xpufuse.runtime.plans import prepared
from xpufuse.runtime.verdicts.samples import Sampler
from xpufuse.switches import switches


@prepared
def quantized_multi_linear(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] | None = None
) -> tuple[Tensor, ...]:
    """quantized_linear(x, weight, bias) for each weight and bias."""
    name = "quantized_multi_linear"
    biases = [None] * len(weights) if biases is None else biases
    if len(biases) != len(weights):
        raise ArgumentError(f"{name}: there are {len(weights)} weights but {len(biases)} biases")
    checked = [checked_weight(name, each) for each in weights]
    return _call(MULTI_LINEAR, SharedArgs(x, [*zip(checked, biases, strict=True)]))


@prepared
def quantized_gated_linear(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    *,
    activation: str | None = "silu",
) -> Tensor:
    """activation(x · gate_weightᵀ + gate_bias) * (x · up_weightᵀ + up_bias)"""
    name = "quantized_gated_linear"
    activation = arguments.activation_name(name, activation)
    gate, up = checked_weight(name, gate_weight), checked_weight(name, up_weight)
    if gate.out_features != up.out_features:
        raise arguments.refusal(name, "up_weight", up.shape, f"have {gate.out_features} outputs")
    return _call(GATED_LINEAR, SharedArgs(x, ((gate, gate_bias), (up, up_bias)), activation))[0]


class SharedArgs(NamedTuple):
    x: Tensor
    layers: Sequence[tuple[Quantized, Tensor | None]]
    activation: str | None = None  # With one, the layers are a gate and an up projection.


class Shared(Operator[SharedArgs]):
    """Its reference is a quantized_linear for each layer, which has kernels and trains."""

    is_composite = True

    def __init__(self, name: str) -> None:
        self.name = name

    def sample(self, args: SharedArgs, draw: Sampler) -> SharedArgs:
        """The weights keep their sizes, so that the separate calls keep their classes."""
        x = draw.like(args.x, (*map(draw.size, args.x.shape[:-1]), args.x.shape[-1]))
        layers = [(_sample(w, draw), draw.like(bias, (w.out_features,))) for w, bias in args.layers]
        return args._replace(x=x, layers=layers)

    def trainable(self, args: SharedArgs) -> dict[str, Tensor | None]:
        return {}

    def extent(self, args: SharedArgs) -> int:
        widest = max(max(each.out_features, each.in_features) for each, _ in args.layers)
        return math.prod(args.x.shape[:-1]) * widest

    def reference(self, args: SharedArgs) -> Tensors:
        x, layers, activation = args
        if activation is None:
            return tuple([multiply(x, *layer) for layer in layers])
        return (multiply(x, *layers[0], activation) * multiply(x, *layers[1]),)

    def plan(self, backend: Backend, args: SharedArgs) -> Plan:
        x, plan = args.x, NO_KERNEL
        for weight, bias in args.layers:
            check_input(self.name, x, weight, bias)
            sizes = math.prod(x.shape[:-1]), weight.in_features, weight.out_features
            own = backend.plan("quantized_linear", x, x.dtype, weight.kind, *sizes, False)
            if weight.order is not None or backend.is_retired(QUANTIZED.name, own[0]):
                return NO_KERNEL
            plan = own if plan is NO_KERNEL or own[1] else plan
        return plan

    def forward(self, backend: Backend, args: SharedArgs, training: bool) -> Tensors:
        x, layers, activation = args
        fields = [dict(weight=each.fields().dense(), bias=dense_or_none(b)) for each, b in layers]
        widths = [weight.out_features for weight, _ in layers[: 1 if activation else None]]
        outs = tuple(empty(backend, x, (*x.shape[:-1], width)) for width in widths)
        if activation:
            backend.on(x).quantized_gated_linear(rows(dense(x)), *fields, activation, rows(outs[0]))
        else:
            fields = [dict(each, out=rows(out)) for each, out in zip(fields, outs, strict=True)]
            backend.on(x).quantized_multi_linear(rows(dense(x)), fields)
        return outs


def _sample(weight: Quantized, draw: Sampler) -> Quantized:
    matrix = weight.fields().sample(draw)
    made = matrix.scales.new_empty(()).expand(matrix.rows, matrix.columns).as_subclass(Quantized)
    vars(made).update({name: getattr(weight, name) for name in Quantized.signature_fields})
    made.codes, made.scales, made.zeros = matrix.codes, matrix.scales, matrix.zeros
    return made


def _call(operator: Shared, args: SharedArgs) -> Tensors:
    tensors = [args.x, *[bias for _, bias in args.layers]]
    if (
        why_not_eager([*tensors, *[weight.scales for weight, _ in args.layers]])
        or any_requires_grad(tensors)
        or autocast_dtype(args.x)
        or switches.check_finite
        or (choice := choose(operator, args)).implementation is None
    ):
        return operator.reference(args)
    return run_forward(operator, choice, args, False)


MULTI_LINEAR, GATED_LINEAR = Shared("quantized_multi_linear"), Shared("quantized_gated_linear")
