"""The linear layers of xpufuse.functional, for weights of which any may be quantized."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from xpufuse.ops.elementwise.pointwise import finish
from xpufuse.ops.elementwise.steps import Steps, checked_steps
from xpufuse.ops.gemm import gated, linear, multi_linear
from xpufuse.ops.quantized.adapter import Adapter
from xpufuse.ops.quantized.linear import Quantized, quantized_linear
from xpufuse.ops.quantized.shared import quantized_gated_linear, quantized_multi_linear
from xpufuse.runtime.autocast import autocast_dtype
from xpufuse.runtime.plans import prepared


@prepared
def any_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    then: Steps = (),
    adapter: Sequence[Any] | None = None,
) -> Tensor:
    """linear(), with quantized_linear's adapter."""
    if _are_quantized(weight):
        out = quantized_linear(
            x, weight, bias, activation=activation, residual=residual, adapter=adapter
        )
        return finish("linear", out, checked_steps("linear", then)) if then else out
    if adapter is not None:
        if activation is not None:
            then = ((activation,), *([] if residual is None else [("add", residual)]), *then)
            activation = residual = None
        residual = _adapter_term(Adapter(*adapter), x, residual)
    return linear.linear(x, weight, bias, activation=activation, residual=residual, then=then)


def _adapter_term(adapter: Adapter, x: Tensor, residual: Tensor | None) -> Tensor:
    down, up, scale, _ = adapter
    x, scaling = adapter.source(x), (("mul", scale),)
    if adapter.scales_last(autocast_dtype(x) or x.dtype):
        adding = () if residual is None else (("add", residual),)
        return linear.linear(linear.linear(x, down), up, then=(*scaling, *adding))
    return linear.linear(linear.linear(x, down, then=scaling), up, residual=residual)


@prepared
def any_multi_linear(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] | None = None
) -> tuple[Tensor, ...]:
    if _are_quantized(*weights):
        return quantized_multi_linear(x, weights, biases)
    layers = zip(weights, biases or [None] * len(weights), strict=True)
    return tuple(any_linear(x, *layer) for layer in layers)


@prepared
def any_gated_linear(
    x: Tensor, gate: Tensor, up: Tensor, *biases: Tensor | None, activation: str | None = "silu"
) -> Tensor:
    if _are_quantized(gate, up):
        return quantized_gated_linear(x, gate, up, *biases, activation=activation)
    activated = any_linear(x, gate, *biases[:1], activation=activation)
    return any_linear(x, up, *biases[1:], then=(("mul", activated),))


@prepared
def any_gated_mlp(
    x: Tensor, gate: Tensor, up: Tensor, down: Tensor, *biases: Tensor | None, **options: Any
) -> Tensor:
    residual = options.pop("residual", None)
    hidden = any_gated_linear(x, gate, up, *biases[:2], **options)
    return any_linear(hidden, down, *biases[2:], residual=residual)


def _are_quantized(*weights: Tensor) -> bool:
    return all(isinstance(each, Quantized) and not each.transposed for each in weights)


FORMS: dict[object, Callable[..., Any]] = {
    linear.linear: any_linear,
    multi_linear.multi_linear: any_multi_linear,
    gated.gated_linear: any_gated_linear,
    gated.gated_mlp: any_gated_mlp,
}
