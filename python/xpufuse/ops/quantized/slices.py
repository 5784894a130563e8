"""Plain products with a quantized matrix, which is dequantized a slice at a time."""

from torch import Tensor

from xpufuse.ops.gemm.linear import LINEAR, LinearArgs
from xpufuse.ops.quantized.adapter import Factors
from xpufuse.ops.quantized.matrix import QuantizedMatrix
from xpufuse.runtime.backends import Backend, stock
from xpufuse.runtime.choice import choose
from xpufuse.runtime.gradients import Tensors
from xpufuse.runtime.layout import empty

MOST_ELEMENTS = 1 << 26
# A multiple of the layout's panels and runs, and of the vendors' tiles.
_SLICE_UNIT = 256


def dequantize(backend: Backend, matrix: QuantizedMatrix, like: Tensor, *window: range) -> Tensor:
    """Those rows and columns of the matrix, in the dtype of `like`."""
    values = empty(backend, like, [len(each) for each in window])
    backend.on(like).dequantize(matrix, *[each.start for each in window], values)
    return values


def multiply(
    backend: Backend,
    x: Tensor,
    matrix: QuantizedMatrix,
    factors: Factors | None,
    out: Tensor,
    bias: Tensor | None = None,
    backward: bool = False,
) -> None:
    """out = x · matrixᵀ + bias + the factors' product, or in backward with the matrix itself.

    The slices are columns of `out`, of about equal size, so no sum is rounded in between.
    """
    if factors:
        stock.linear_into(out, *factors, bias)
    inputs, outputs = range(x.shape[1]), range(out.shape[1])
    count = -(-len(inputs) * len(outputs) // MOST_ELEMENTS)
    size = -(-len(outputs) // (count * _SLICE_UNIT)) * _SLICE_UNIT
    for first in outputs[::size]:
        part = slice(first, first + size)
        if backward:
            weight = dequantize(backend, matrix, x, inputs, outputs[part]).t()
        else:
            weight = dequantize(backend, matrix, x, outputs[part], inputs)
        columns = out[:, part]
        addend = columns if factors else None if bias is None else bias[part]
        stock.linear_into(columns, x, weight, addend)


def plain_forward(args: LinearArgs, training: bool) -> Tensors:
    """linear's forward pass, as a part of another operator's."""
    _, _, backend, implementation = choose(LINEAR, args)
    if backend is None or implementation is None:
        return LINEAR.reference_forward(args, training)
    return implementation.forward(backend, args, training)
