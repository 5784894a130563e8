"""Each element of a product is accurate beside the products that really feed it.

Fast arithmetic shares work between outputs, and with it their errors. A norm over the whole tensor
hides that.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.recording import record
from xpufuse.testing.conformance.cases import DTYPES
from xpufuse.testing.conformance.check import Section, Target, named, require
from xpufuse.testing.conformance.harness import evaluate, evaluate_exactly, run
from xpufuse.testing.conformance.problems import ALL_IMAGES, Problem, Tensors, conv2d, linear
from xpufuse.testing.conformance.quantized_problems import Layer, Quantized, quantized
from xpufuse.testing.conformance.tolerance import require_elementwise, require_identical

section = Section("elementwise")

# Changes a problem's random tensors in place.
Change = Callable[[Tensors], None]


def bare(problem: Problem) -> Problem:
    """The product alone, so that every result is a sum of products."""
    return problem.but(activation=None).without("bias", "residual")


def verify_elements(target: Target, problem: Problem, tensors: Tensors) -> Tensors:
    """Holds the output and every gradient of a problem with no activation to the element rule."""
    results = run(target, problem, tensors)
    theirs, exact = evaluate(problem.stock, tensors), evaluate_exactly(problem.stock, tensors)
    magnitudes = {name: each.abs().nan_to_num(0, 0) for name, each in tensors.items()}
    stock = problem.of_magnitudes if isinstance(problem, Quantized) else problem.stock
    for name, products in evaluate_exactly(stock, magnitudes).items():
        require_elementwise(name, results[name], theirs[name], exact[name], products)
    return results


def _changed(target: Target, problem: Problem, change: Change) -> Tensors:
    tensors = {name: tensor.cpu() for name, tensor in problem.sample(target.device).items()}
    change(tensors)
    return {name: tensor.to(target.device) for name, tensor in tensors.items()}


def _verify_changed(target: Target, problem: Problem, change: Change) -> None:
    verify_elements(target, problem, _changed(target, problem, change))


CONVOLUTIONS = {
    "conv2d": bare(conv2d((2, 32, 14, 17), 35, padding=1, channels_last=ALL_IMAGES)),
    "conv2d_few_tiles": bare(conv2d((2, 19, 9, 12), 40)),
}
PRODUCTS = {
    **CONVOLUTIONS,
    "conv2d_strided": bare(conv2d((2, 19, 13, 15), 21, stride=2, channels_last=ALL_IMAGES)),
    "conv2d_1x1": bare(conv2d((2, 19, 7, 9), 21, (1, 1), channels_last=ALL_IMAGES)),
    "depthwise": bare(conv2d((2, 19, 9, 11), 19, groups=19, channels_last=ALL_IMAGES)),
    "linear": bare(linear((37, 133), 35)),
    "linear_few_rows": bare(linear((3, 133), 35)),
}


def _scattered(tensor: Tensor, share: float, seed: int = 0) -> Tensor:
    return torch.rand(tensor.shape, generator=torch.Generator().manual_seed(seed)) < share


def _inner(tensor: Tensor) -> tuple[int, ...]:
    """An element away from the edges, where PyTorch may either skip padding or multiply it."""
    return tuple(size // 2 for size in tensor.shape)


def _sparse(tensors: Tensors) -> None:
    for seed, tensor in enumerate(tensors.values()):
        tensor *= _scattered(tensor, 0.1, seed)


def _one_hot_gradient(tensors: Tensors) -> None:
    tensors["grad"].zero_()[_inner(tensors["grad"])] = 0.7


def _positive_over_many_binades(tensors: Tensors) -> None:
    for tensor in tensors.values():
        tensor.mul_(1 if tensor.dtype == torch.float16 else 4).exp_()


def _nearly_dead_channels(tensors: Tensors) -> None:
    for name in ("x", "grad"):
        tensors[name][:, 3] = 0
        tensors[name][:, 5] *= _scattered(tensors[name][:, 5], 0.005)
        tensors[name][(0, 5, *[0] * (tensors[name].dim() - 2))] = 0.9


def _zero_weight(tensors: Tensors) -> None:
    tensors["weight"].zero_()


@section.check(
    PRODUCTS,
    named(
        _sparse, _one_hot_gradient, _positive_over_many_binades, _nearly_dead_channels, _zero_weight
    ),
)
def uneven_values(target: Target, problem: Problem, change: Change) -> None:
    for dtype in DTYPES.values():
        _verify_changed(target, problem.but(dtype=dtype), change)


@section.check(PRODUCTS, named("x", "grad", "weight"))
def one_outlier(target: Target, problem: Problem, name: str) -> None:
    values = [1e2, 1e4, 1e9, 1e30]
    if name != "weight" or not problem.options.get("padding"):
        values += [math.inf, -math.inf, math.nan]
    for value in values:
        tensors = problem.sample(target.device)
        tensors[name][_inner(tensors[name])] = value
        if name == "x":  # Most taps never meet a corner.
            tensors[name][(0,) * tensors[name].dim()] = value
        verify_elements(target, problem, tensors)


@section.check(PRODUCTS)
def near_overflow(target: Target, problem: Problem) -> None:
    for large in ("x", "weight", "grad"):
        tensors = problem.sample(target.device)
        for name, tensor in tensors.items():
            tensor *= 3e38 / tensor.abs().max().item() / 16 if name == large else 1e-6
        tensors[large] *= 16
        verify_elements(target, problem, tensors)


@section.check(PRODUCTS)
def whole_numbers(target: Target, problem: Problem) -> None:
    tensors = problem.sample(target.device)
    for tensor in tensors.values():
        tensor.div_(tensor.std()).mul_(3).round_()
    _require_exact(target, problem, tensors)


def _require_exact(target: Target, problem: Problem, tensors: Tensors, *names: str) -> None:
    results, exact = run(target, problem, tensors), evaluate_exactly(problem.stock, tensors)
    for name in names or results:
        require_identical(name, results[name].cpu(), exact[name].to(problem.dtype))


@section.check(named(1e9, 1e12, math.inf))
def features_of_opposite_scales(target: Target, factor: float) -> None:
    problem = bare(linear((512, 256), 1024))
    tensors = problem.sample(target.device)
    if math.isfinite(factor):
        tensors["x"][:, ::64] *= factor
        tensors["weight"][:, ::64] /= factor
    else:
        tensors["x"][::64, 64] = factor
        tensors["grad"][1::64, 7] = -factor
    verify_elements(target, problem, tensors)


@section.check(DTYPES)
def counting_around_a_hole(target: Target, dtype: torch.dtype) -> None:
    problem = bare(conv2d((2, 32, 32, 32), 32, padding=1, dtype=dtype))
    tensors = {name: each.fill_(1) for name, each in problem.sample(target.device).items()}
    tensors["x"][..., 9:22, 9:22] = 0
    with record() as calls:
        zeros = (run(target, problem, tensors)["out"] == 0).sum((2, 3))
    require((zeros == 11 * 11).all(), f"the maps have {zeros.unique().tolist()} zeros, not 121")
    # Where the convolution is PyTorch's, cuDNN's weight gradient rounds these counts.
    if dtype == torch.float32:
        is_ours = "fused" not in calls[0].declined
        _require_exact(target, problem, tensors, *(() if is_ours else ("out", "grad_x")))


@section.check(CONVOLUTIONS)
def exact_filters_among_others(target: Target, problem: Problem) -> None:
    """A box, Sobel's, Laplace's and a binomial filter, each alone among random ones."""
    smooth, slope = torch.tensor([1.0, 2, 1]), torch.tensor([-1.0, 0, 1])
    laplace = torch.tensor([[1.0, 1, 1], [1, -8, 1], [1, 1, 1]])
    for taps in (torch.ones(3, 3), smooth.outer(slope), laplace, smooth.outer(smooth) / 16):
        tensors = problem.sample(target.device)
        tensors["x"].mul_(40).round_()
        tensors["weight"][17] = taps
        out, exact = run(target, problem, tensors), evaluate_exactly(problem.stock, tensors)
        require_identical("out", out["out"][:, 17].cpu(), exact["out"][:, 17].float())


@section.check(CONVOLUTIONS)
def identity(target: Target, problem: Problem) -> None:
    tensors = problem.sample(target.device)
    torch.nn.init.dirac_(tensors["weight"])
    verify_elements(target, problem, tensors)
    if target.backend == "cpu":
        _require_exact(target, problem, tensors, "out", "grad_x")


def _holes(tensors: Tensors) -> None:
    for tensor in tensors.values():
        tensor.abs_()
    tensors["x"][..., 2:7, 3:8] = tensors["grad"][..., 1:6, 2:7] = 0


def _holes_in_the_channels_that_are_read(tensors: Tensors) -> None:
    tensors["x"][:, :8, 2:7, 3:8] = tensors["grad"][:, :8, 1:6, 2:7] = 0
    tensors["weight"][3, 8:] = tensors["weight"][8:, 5] = 0


def _bright_pixels(tensors: Tensors) -> None:
    for name in ("x", "grad"):
        tensors[name][0, :, 4, 4] *= 3e2
        tensors[name][1, :, 3, 7] *= 1e4


def _causal(tensors: Tensors, where: Any = ...) -> None:
    tensors["weight"][where][..., 1, 1:] = tensors["weight"][where][..., 2, :] = 0
    tensors["x"][..., :5, :] = tensors["grad"][..., 3:, :] = 0


def _causal_in_one_channel(tensors: Tensors) -> None:
    _causal(tensors, 2)


def _causal_in_the_pairs_that_are_read(tensors: Tensors) -> None:
    _causal(tensors, (slice(9), slice(9)))
    tensors["x"][:, 9:] = tensors["grad"][:, 9:] = 0


def _taps_of_different_scales(tensors: Tensors) -> None:
    tensors["weight"][..., 0, 0] *= 1e5
    tensors["x"][..., ::2, :] = tensors["grad"][..., ::2, :] = 0


def _opposite_channels(tensors: Tensors) -> None:
    """Large values cancel in all that the transforms make, but leave their errors."""
    tensors["weight"][:, 1] = -tensors["weight"][:, 0]
    tensors["x"][:, :2, 4, 4] = 1e5


def _channels_of_opposite_scales(tensors: Tensors) -> None:
    tensors["x"][:, ::8] *= 1e9
    tensors["weight"][:, ::8] /= 1e9


def _after_relu_and_before_pooling(tensors: Tensors) -> None:
    grad = tensors["grad"]
    grad *= (grad == F.max_pool2d(grad, 3, 1, 1)) & _scattered(grad, 0.5)
    tensors["x"].relu_()


def _interleaved(tensors: Tensors) -> None:
    """Eight of the weight's nine taps meet only zeros."""
    for name in ("x", "grad"):
        tensors[name][..., 1::2, :] = tensors[name][..., 1::2] = 0
        tensors[name].abs_()


@section.check(
    CONVOLUTIONS,
    named(
        _holes,
        _holes_in_the_channels_that_are_read,
        _bright_pixels,
        _causal,
        _causal_in_one_channel,
        _causal_in_the_pairs_that_are_read,
        _taps_of_different_scales,
        _opposite_channels,
        _channels_of_opposite_scales,
        _after_relu_and_before_pooling,
        _interleaved,
    ),
)
def uneven_windows(target: Target, problem: Problem, change: Change) -> None:
    for dtype in (torch.float32, torch.bfloat16):
        _verify_changed(target, problem.but(dtype=dtype), change)


@section.check()
def taps_that_meet_only_padding(target: Target) -> None:
    for x, padding in (((9, 19, 1, 23), 1), ((2, 19, 6, 7), 3)):
        problem = bare(conv2d(x, 21, padding=padding))
        verify_elements(target, problem, problem.sample(target.device))


LAYERS = {
    "int4": Layer("int4", 37, 576, 128, zero_columns=(3, 200)),
    "int4_symmetric": Layer("int4", 48, 96, 32, symmetric=True, zero_columns=(3,)),
    "int8": Layer("int8", 35, 300, 64, zero_columns=(3, 200)),
    "nf4": Layer("nf4", 35, 320, zero_columns=(3, 200)),
}
ROWS = named(1, 2, 14, 40)


@section.check(LAYERS, ROWS)
def quantized_outlier(target: Target, layer: Layer, rows: int) -> None:
    """In column 3 it meets only zero weights, and in column 0 a few."""
    for dtype in (torch.float32, torch.bfloat16):
        problem = bare(quantized((rows,), layer, None, dtype=dtype))
        for value in (1e2, 1e3, 1e6, 1e30, 3e38, -math.inf, math.nan):
            for column in (0, 3):
                tensors = problem.sample(target.device)
                tensors["x"][-1, column] = tensors["grad"][-1, column] = value
                verify_elements(target, problem, tensors)


@section.check(LAYERS, ROWS)
def quantized_uneven_values(target: Target, layer: Layer, rows: int) -> None:
    def few_beside_an_outlier(tensors: Tensors) -> None:
        tensors["x"][:, 5:] = 0
        tensors["x"][:, :2] = 0
        tensors["x"][:, 3] = 1e6

    def tiny(tensors: Tensors) -> None:
        tensors["x"] *= 1e-33

    problem = bare(quantized((rows,), layer, None))
    for change in (_sparse, _positive_over_many_binades, few_beside_an_outlier, tiny):
        _verify_changed(target, problem, change)
