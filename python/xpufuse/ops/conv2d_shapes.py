"""The geometry of a 2-D convolution, checked as PyTorch checks it."""

from collections.abc import Sequence

from xpufuse.errors import ArgumentError

Pair = tuple[int, int]


def as_pair(name: str, value: int | Sequence[int], least: int) -> Pair:
    values = value if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, 2) or values[0] < least or values[-1] < least:
        raise ArgumentError(
            f"conv2d: {name} is {value} but must be one or two integers of at least {least}"
        )
    return values[0], values[-1]


def total_padding(name: str, weight: Sequence[int], stride: Pair, dilation: Pair) -> Pair:
    """Both sides' padding together, for "same" and "valid"."""
    if name == "valid":
        return 0, 0
    if name != "same" or stride != (1, 1):
        raise ArgumentError(
            f"conv2d: padding is {name!r} with stride {stride}, but must be integers, 'valid', "
            "or 'same' with stride 1"
        )
    return dilation[0] * (weight[2] - 1), dilation[1] * (weight[3] - 1)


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


def check_shapes(x: Sequence[int], weight: Sequence[int], groups: int, out: Sequence[int]) -> None:
    if groups < 1 or weight[0] % groups != 0:
        problem = f"{weight[0]} filters do not divide into {groups} groups"
    elif x[1] != weight[1] * groups:
        problem = f"x has {x[1]} channels but weight expects {weight[1] * groups}"
    elif out[2] < 1 or out[3] < 1:
        problem = "the filter is larger than the padded input"
    else:
        return
    raise ArgumentError(f"conv2d: {problem} (x is {list(x)}, weight is {list(weight)})")
