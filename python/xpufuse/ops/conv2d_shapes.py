"""The geometry of a 2-D convolution, checked as PyTorch checks it."""

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

from torch import SymInt, Tensor

from xpufuse.errors import ArgumentError
from xpufuse.ops.memo import memoized

Pair = tuple[int, int]
# One size for both dimensions, or one for each.
Sizes = int | Sequence[int]


class Geometry(NamedTuple):
    stride: Pair
    padding: Pair
    dilation: Pair
    extra_padding: Pair  # Below and to the right, which "same" needs for an even filter.
    out_shape: tuple[int, int, int, int]


@memoized
def checked_geometry(
    x: Sequence[int],
    weight: Sequence[int],
    stride: Sizes,
    padding: str | Sizes,
    dilation: Sizes,
    groups: int,
) -> Geometry:
    stride, dilation = _as_pair("stride", stride, 1), _as_pair("dilation", dilation, 1)
    extra = 0, 0
    if isinstance(padding, str):
        rows, columns = _total_padding(padding, weight, stride, dilation)
        padding, extra = (rows // 2, columns // 2), (rows % 2, columns % 2)
    padding = _as_pair("padding", padding, 0)
    padded = x[0], x[1], x[2] + extra[0], x[3] + extra[1]
    out = out_shape(padded, weight, stride, padding, dilation)

    if groups < 1 or weight[0] % groups != 0:
        problem = f"{weight[0]} filters do not divide into {groups} groups"
    elif x[1] != weight[1] * groups:
        problem = f"x has {x[1]} channels but weight expects {weight[1] * groups}"
    elif out[2] < 1 or out[3] < 1:
        problem = "the filter is larger than the padded input"
    else:
        return Geometry(stride, padding, dilation, extra, out)
    raise ArgumentError(f"conv2d: {problem} (x is {list(x)}, weight is {list(weight)})")


def out_shape(
    x: Sequence[int],
    weight: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> tuple[int, int, int, int]:
    height = (x[2] + 2 * padding[0] - dilation[0] * (weight[2] - 1) - 1) // stride[0] + 1
    width = (x[3] + 2 * padding[1] - dilation[1] * (weight[3] - 1) - 1) // stride[1] + 1
    return x[0], weight[0], height, width


def _as_pair(name: str, value: Sizes, least: int) -> Pair:
    values = value if isinstance(value, Sequence) else (value,)
    whole = all(isinstance(each, (int, SymInt, Integral, Tensor)) for each in values)
    if not whole or len(values) not in (1, 2) or values[0] < least or values[-1] < least:
        raise ArgumentError(
            f"conv2d: {name} is {value} but must be one or two integers of at least {least}"
        )
    return values[0], values[-1]


def _total_padding(name: str, weight: Sequence[int], stride: Pair, dilation: Pair) -> Pair:
    """Both sides' padding together, for "same" and "valid"."""
    if name == "valid":
        return 0, 0
    if name != "same" or stride != (1, 1):
        raise ArgumentError(
            f"conv2d: padding is {name!r} with stride {stride}, but must be integers, 'valid', "
            "or 'same' with stride 1"
        )
    return dilation[0] * (weight[2] - 1), dilation[1] * (weight[3] - 1)
