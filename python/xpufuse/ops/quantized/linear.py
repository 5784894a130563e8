"""activation(x · weightᵀ + bias + an adapter's term) + residual, with a weight of 4 or 8 bits."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.ops import arguments
from xpufuse.ops.quantized.adapter import Adapter
from xpufuse.ops.quantized.matrix import QuantizedMatrix
from xpufuse.ops.quantized.operator import QUANTIZED, QuantizedArgs
from xpufuse.ops.residual import route_with_residual
from xpufuse.runtime.autocast import autocast_all
from xpufuse.runtime.plans import prepared

NAME = QUANTIZED.name


class Quantized(Tensor):
    """What a product needs of xpufuse.llm's QuantizedWeight."""

    kind: str
    out_features: int
    in_features: int
    stored_group_size: int
    transposed: bool
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    order: Tensor | None  # The feature in each stored column, unless that is the column's index.

    # All that a prepared call may depend on.
    signature_fields = (
        *("kind", "out_features", "in_features", "stored_group_size", "transposed"),
        *("codes", "scales", "zeros", "order"),
    )

    def fields(self) -> QuantizedMatrix:
        columns = self.in_features if self.order is None else self.order.shape[0]
        sizes = self.out_features, columns, self.stored_group_size
        return QuantizedMatrix(self.kind, *sizes, self.codes, self.scales, self.zeros)


@prepared
def quantized_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    adapter: Sequence[Any] | None = None,
) -> Tensor:
    """activation(x · weightᵀ + bias + scale · x · downᵀ · upᵀ) + residual, in x's dtype.

    weight is a QuantizedWeight [out, in], which gets no gradient. adapter is (down, up, scale), as
    LoRA has them, and may have a fourth member, which it reads in place of x.
    """
    name = arguments.activation_name(NAME, activation)
    return multiply(x, checked_weight(NAME, weight), bias, name, residual, adapter)


def checked_weight(operator: str, weight: Tensor) -> Quantized:
    if not isinstance(weight, Quantized):
        raise arguments.refusal(operator, "weight", weight, "be a QuantizedWeight")
    if weight.transposed:
        raise ArgumentError(f"{operator}: weight is transposed, so pass weight.t()")
    return weight


@prepared
def multiply(
    x: Tensor,
    weight: Quantized,
    bias: Tensor | None = None,
    activation: str = "none",
    residual: Tensor | None = None,
    adapter: Sequence[Any] | None = None,
) -> Tensor:
    """Takes the weight as [out, in], whichever way it is turned."""
    x, bias = autocast_all(x, bias)
    check_input(NAME, x, weight, bias)
    args = _arguments(_in_stored_order(x, weight), weight, bias)
    others = {} if adapter is None else _adapter_arguments(Adapter(*adapter), x, weight)
    args = arguments.replaced(args, activation=activation, residual=residual, **others)
    return route_with_residual(QUANTIZED, args, (*x.shape[:-1], weight.out_features))


def traced_product(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    """x · weightᵀ + bias below autograd, where the tensors may be a compiler's stand-ins."""
    check_input(NAME, x, weight, bias)
    args = _arguments(_in_stored_order(x, weight), weight, bias)
    out: Tensor = QUANTIZED.forward_op(*args, False)[0]
    return out


def traced_input_gradient(grad: Tensor, weight: Quantized) -> Tensor:
    """grad · weight in the same way, for a matrix."""
    x = grad.new_empty(()).expand(grad.shape[0], weight.fields().columns)
    args = _arguments(x, weight)
    needs = [True] + [False] * (QUANTIZED.inputs - 1)
    return in_feature_order(QUANTIZED.backward_op(grad, None, *args, needs)[0], weight)


def in_feature_order(stored: Tensor, weight: Quantized) -> Tensor:
    """Of a matrix with the weight's stored columns."""
    if weight.order is None:
        return stored
    stored = _with_zero_padding(stored, weight.order, weight.in_features)
    return stored.new_zeros(stored.shape[0], weight.in_features).index_add(1, weight.order, stored)


def _in_stored_order(x: Tensor, weight: Quantized) -> Tensor:
    if weight.order is None:
        return x
    return _with_zero_padding(x.index_select(-1, weight.order), weight.order, weight.in_features)


def _with_zero_padding(stored: Tensor, order: Tensor, features: int) -> Tensor:
    """The padding's weights are 0, which make NaN of an infinity."""
    return stored if order.shape[0] == features else stored.masked_fill(is_padding(order), 0)


def is_padding(order: Tensor) -> Tensor:
    """Such a column repeats the feature before it."""
    return order == order.roll(1)


def _arguments(x: Tensor, weight: Quantized, bias: Tensor | None = None) -> QuantizedArgs:
    """Of a product with no adapter, activation or residual."""
    tensors = x, weight.codes, bias, weight.scales, weight.zeros, None, None, None, None
    options = "none", weight.kind, weight.out_features, weight.stored_group_size, 1.0
    return QuantizedArgs(*tensors, *options)


def _adapter_arguments(adapter: Adapter, x: Tensor, weight: Quantized) -> dict[str, Any]:
    down, up, scale, own_input = adapter
    _, down, up, own_input = autocast_all(x, down, up, own_input)
    rank = down.shape[:1]
    arguments.check_matches(NAME, "the adapter's down", down, x, (*rank, weight.in_features))
    arguments.check_matches(NAME, "the adapter's up", up, x, (weight.out_features, *rank))
    arguments.check_matches(NAME, "the adapter's input", own_input, x, x.shape)
    own_input = x if own_input is None and weight.order is not None else own_input
    return dict(down=down, up=up, adapter_input=own_input, adapter_scale=scale)


def check_input(operator: str, x: Tensor, weight: Quantized, bias: Tensor | None) -> None:
    features, device = weight.in_features, weight.codes.device
    if x.shape[-1:] != (features,) or x.device != device or not x.is_floating_point():
        must = f"have {features} floating-point features on {device}"
        raise arguments.refusal(operator, "x", x, must, weight=[weight.out_features, features])
    arguments.check_matches(operator, "bias", bias, x, (weight.out_features,))
