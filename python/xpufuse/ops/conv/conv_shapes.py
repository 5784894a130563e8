"""The geometry of a convolution in one to three dimensions, checked as PyTorch checks it."""

from collections.abc import Sequence
from numbers import Integral

from torch import SymInt, Tensor

from xpufuse.errors import ArgumentError
from xpufuse.ops.arguments import refusal

# One size for all dimensions, or one for each.
Sizes = int | Sequence[int]
WORDS = ("no", "one", "two", "three", "four", "five")


def checked_geometry(
    x: Sequence[int],
    weight: Sequence[int],
    stride: Sizes,
    padding: str | Sizes,
    dilation: Sizes,
    groups: int,
) -> tuple[tuple[int, ...], ...]:
    """The stride, padding, dilation, what F.pad must add for "same", and the output's shape."""
    dims = len(weight) - 2
    stride = _for_each_dimension(dims, "stride", stride, 1)
    dilation = _for_each_dimension(dims, "dilation", dilation, 1)
    extra = [0] * dims
    if isinstance(padding, str):
        totals = _total_padding(padding, weight, stride, dilation)
        padding, extra = [total // 2 for total in totals], [total % 2 for total in totals]
    padding = _for_each_dimension(dims, "padding", padding, 0)
    padded = x[0], x[1], *[x[2 + dim] + extra[dim] for dim in range(dims)]
    out = out_shape(padded, weight, stride, padding, dilation)

    if groups < 1 or weight[0] % groups != 0:
        problem = f"{weight[0]} filters do not divide into {groups} groups"
    elif x[1] != weight[1] * groups:
        problem = f"x has {x[1]} channels but weight expects {weight[1] * groups}"
    elif any(size < 1 for size in out[2:]):
        problem = "the filter is larger than the padded input"
    else:
        sides = [side for each in reversed(extra) for side in (0, each)] if sum(extra) else []
        return stride, padding, dilation, tuple(sides), out
    raise ArgumentError(f"conv{dims}d: {problem} (x is {list(x)}, weight is {list(weight)})")


def out_shape(
    x: Sequence[int],
    weight: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> tuple[int, ...]:
    dims = range(len(stride))
    spans = [x[2 + at] + 2 * padding[at] - dilation[at] * (weight[2 + at] - 1) - 1 for at in dims]
    return x[0], weight[0], *[spans[at] // stride[at] + 1 for at in dims]


def _for_each_dimension(dims: int, name: str, value: Sizes, least: int) -> tuple[int, ...]:
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    whole = all(isinstance(each, (int, SymInt, Integral, Tensor)) for each in values)
    if not whole or len(values) not in (1, dims) or any(each < least for each in values):
        count = "an integer" if dims == 1 else f"one or {WORDS[dims]} integers"
        raise refusal(f"conv{dims}d", name, value, f"be {count} of at least {least}")
    return values * (dims // len(values))


def _total_padding(
    name: str, weight: Sequence[int], stride: tuple[int, ...], dilation: Sequence[int]
) -> list[int]:
    """Both sides' padding together, for "same" and "valid"."""
    dims = len(stride)
    if name == "valid":
        return [0] * dims
    if name != "same" or stride != (1,) * dims:
        raise ArgumentError(
            f"conv{dims}d: padding is {name!r} with stride {stride}, but must be integers, "
            "'valid', or 'same' with stride 1"
        )
    return [dilation[dim] * (weight[2 + dim] - 1) for dim in range(dims)]
