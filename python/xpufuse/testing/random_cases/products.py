"""Random linear layers, convolutions and chains of steps."""

import math
from collections.abc import Callable
from typing import Any

from xpufuse.testing.conformance import chains, problems, projections
from xpufuse.testing.conformance.chains import ChainProblem, Step
from xpufuse.testing.conformance.problems import ALL_IMAGES, Shape
from xpufuse.testing.random_cases.case import Case, case_of
from xpufuse.testing.random_cases.dice import Dice

_POSITIVE = ("square",), ("add", 0.5)
_PLAIN = "relu gelu gelu_tanh silu mish sigmoid log_sigmoid tanh hardswish hardsigmoid abs square"
# Each keeps its steps inside their domains, and their results inside fp16's range.
_PHRASES: list[tuple[Step, ...]] = [
    *(((name,),) for name in _PLAIN.split()),
    (("leaky_relu", 0.2),),
    (("elu", 1.5),),
    (("hardtanh", -0.5, 2.0),),
    (("tanh",), ("exp",)),
    (("tanh",), ("pow", 3)),
    *((*_POSITIVE, step) for step in [("sqrt",), ("log",), ("pow", -0.5), ("rdiv", 0.5)]),
    *(((name, 0.75),) for name in ("add", "sub", "rsub", "mul", "div", "max", "min")),
]


def linear(dice: Dice) -> Case:
    rows, inputs, outputs = dice.sizes(200, 600, 300, volume=400_000)
    x = (*dice.batch(rows), dice.or_empty(inputs))
    problem = problems.linear(
        x, dice.or_empty(outputs), activation=dice.activation(), vendor=dice.chance(0.2)
    )
    if dice.chance(0.1):
        residual = dice.broadcast(problem.shapes["residual"])
        problem = problem.but(shapes={**problem.shapes, "residual": residual})
    return case_of(dice, problem, optional=("bias", "residual"), autocasts=True)


def conv2d(dice: Dice) -> Case:
    x, weight, options = _convolution(dice, 2)
    problem = problems.conv2d(
        x[1:] if x[0] == 1 and dice.chance(0.1) else x,
        weight[0],
        (weight[2], weight[3]),
        activation=dice.activation(),
        channels_last=_channels_last(dice),
        vendor=dice.chance(0.1),
        **options,
    )
    return case_of(dice, problem, optional=("bias", "residual"), autocasts=True)


def pointwise(dice: Dice) -> Case:
    first, *rest = dice.sizes(*[6, 70, 30, 30, 5][: dice.randint(1, 5)], volume=10_000)
    problem = chains.pointwise((dice.or_empty(first), *rest), channels_last=_channels_last(dice))
    return _chained(dice, problem)


def linear_chain(dice: Dice) -> Case:
    rows, inputs, outputs = dice.sizes(200, 300, 300, volume=300_000)
    x, weight = (*dice.batch(rows), inputs), (outputs, inputs)
    return _chained(dice, chains.product("linear", x, weight, vendor=dice.chance(0.2)))


def matmul(dice: Dice) -> Case:
    count, rows, inputs, outputs = dice.sizes(6, 60, 100, 100, volume=200_000)
    batch = (*dice.batch(count),)
    weight = (*dice.broadcast(batch), inputs, outputs)
    return _chained(dice, chains.product("matmul", (*batch, rows, inputs), weight))


def convolution_chain(dimensions: int) -> Callable[[Dice], Case]:
    def family(dice: Dice) -> Case:
        x, weight, options = _convolution(dice, dimensions)
        fields = {"channels_last": _channels_last(dice), "vendor": dice.chance(0.1)}
        return _chained(dice, chains.product(f"conv{dimensions}d", x, weight, options, **fields))

    return family


def gated(dice: Dice) -> Case:
    rows, inputs, hidden, outputs = dice.sizes(100, 200, 300, 100, volume=8_000_000)
    x = (*dice.batch(rows), inputs)
    problem = projections.gated(x, hidden, dice.pick(None, outputs), dice.activation())
    optional = ("gate_bias", "up_bias", "down_bias", "residual")
    return case_of(dice, problem.but(vendor=dice.chance(0.2)), optional=optional, autocasts=True)


def multi_linear(dice: Dice) -> Case:
    rows, inputs = dice.sizes(100, 200, volume=4000)
    widths = [dice.size(100) for _ in range(dice.randint(1, 6))]
    problem = projections.shared((*dice.batch(rows), inputs), *widths).but(vendor=dice.chance(0.2))
    biases = [name for name in problem.inputs if name.endswith("bias")]
    return case_of(dice, problem, optional=biases, autocasts=True)


def _channels_last(dice: Dice) -> list[str]:
    return dice.pick([], [*ALL_IMAGES], [*ALL_IMAGES], dice.some(ALL_IMAGES))


def _convolution(dice: Dice, dimensions: int) -> tuple[Shape, Shape, dict[str, Any]]:
    """The shapes of x and the weight, and the options."""

    def each_way(*options: int) -> Shape:
        return tuple(dice.choice(options) for _ in range(dimensions))

    taps, padding, stride, dilation, groups = dice.pick(
        (each_way(3), each_way(0, 1, 1, 2, 3), each_way(1), each_way(1), 1),
        (each_way(3), each_way(1), each_way(1), each_way(1), 1),
        (each_way(1), each_way(0), each_way(1, 1, 2), each_way(1), 1),
        (each_way(1, 2, 3, 5), each_way(0, 1, 2), each_way(1, 2, 3), each_way(1, 1, 2), 1),
        (each_way(1, 2, 3, 4), each_way(0, 1), each_way(1, 2), each_way(1, 2), dice.pick(1, 2, 3)),
    )
    sides = [{1: 100, 2: 24, 3: 7}[dimensions]] * dimensions
    volume = 1_500_000 // (math.prod(taps) + 4)
    batch, channels, filters, *image = dice.sizes(4, 70, 70, *sides, volume=volume)
    if groups > 1 and dice.chance(0.5):
        groups = filters = channels = channels * dice.pick(1, 3)
    options: dict[str, Any] = {"stride": stride, "dilation": dilation, "groups": groups}
    options["padding"] = "same" if max(stride) == 1 and dice.chance(0.1) else padding
    for axis, (size, spacing) in enumerate(zip(taps, dilation, strict=True)):
        image[axis] = max(image[axis], spacing * (size - 1) + 1 - 2 * padding[axis])
    channels, filters = math.ceil(channels / groups), math.ceil(filters / groups)
    x = (dice.or_empty(batch), channels * groups, *image)
    return x, (filters * groups, channels, *taps), options


def _chained(dice: Dice, problem: ChainProblem) -> Case:
    out = problem.shapes["grad"]
    steps: list[Step] = []
    operands: dict[str, Shape] = {}
    for name in "abcde"[: dice.randint(1, 5)]:
        if dice.chance(0.5):
            steps += dice.choice([each for each in _PHRASES if each[0] not in steps])
        else:
            steps.append((dice.pick("add", "add", "mul", "mul", "sub", "rsub", "max", "min"), name))
            by_channel = (*out[1:2], *[1] * (len(out) - 2))
            shapes = out, out, out[-1:], by_channel, (*out[:1], *by_channel), dice.broadcast(out)
            operands[name] = dice.choice(shapes)
    if problem.operator != "pointwise" and dice.chance(0.3):
        shapes_with_residual = {**problem.shapes, "residual": out}
        problem = problem.but(activation=dice.activation(), shapes=shapes_with_residual)
    return case_of(dice, problem.followed_by(*steps, **operands), optional=("bias", "residual"))
