"""Values at the edges of floating point."""

import math

import torch
from torch import Tensor

from xpufuse.testing.conformance.cases import ACTIVATIONS, DTYPES, NORMS, PATHS, PRODUCTS
from xpufuse.testing.conformance.check import Section, Target, named, require
from xpufuse.testing.conformance.harness import evaluate, evaluate_exactly, run, verify
from xpufuse.testing.conformance.problems import Problem, Tensors
from xpufuse.testing.conformance.tolerance import FP32_FLOOR, in_fp64, require_identical

section = Section("numbers")


@section.check(NORMS)
def large_mean_small_spread(target: Target, problem: Problem) -> None:
    tensors = problem.sample(target.device)
    tensors["x"] = 100 + 0.01 * tensors["x"]
    verify(target, problem, tensors)


@section.check(NORMS)
def no_spread(target: Target, problem: Problem) -> None:
    tensors = problem.sample(target.device)
    tensors["x"][1] = 3
    verify(target, problem, tensors, slice_by_slice={"grad_x": 0})


@section.check(PATHS, named("x", "grad"), named(math.nan, math.inf, -math.inf))
def non_finite_stays_in_its_sample(
    target: Target, problem: Problem, poisoned: str, value: float
) -> None:
    for dtype in DTYPES.values():
        for activation in ACTIVATIONS.values():
            _poison_one_sample(
                target, problem.but(dtype=dtype, activation=activation), poisoned, value
            )


def _poison_one_sample(target: Target, problem: Problem, poisoned: str, value: float) -> None:
    tensors = problem.sample(target.device)
    clean = run(target, problem, tensors)
    # The first and the last element of a sample are the nearest to its neighbours.
    inner = tensors[poisoned].dim() - 1
    tensors[poisoned][(1, *[0] * inner)] = tensors[poisoned][(1, *[-1] * inner)] = value
    exact, theirs = evaluate_exactly(problem.stock, tensors), evaluate(problem.stock, tensors)
    in_fp32 = evaluate(problem.stock, {name: each.float() for name, each in tensors.items()})
    for name, result in run(target, problem, tensors).items():
        label = f"{name} ({problem.dtype}, {problem.activation})"
        # PyTorch's convolutions differ over whether the padding is skipped or multiplied.
        may_be_finite = (theirs[name].isfinite() | in_fp32[name].isfinite()).cpu()
        hidden = result.isfinite().cpu() & ~may_be_finite & ~exact[name].isfinite()
        require(not hidden.any(), f"{label} is finite in {hidden.sum()} places where it cannot be")
        if name not in ("grad_weight", "grad_bias"):
            others = [0, *range(2, len(result))]
            require_identical(f"{label} of other samples", result[others], clean[name][others])


@section.check(PATHS, ACTIVATIONS, DTYPES)
def extreme_activations(
    target: Target, problem: Problem, activation: str | None, dtype: torch.dtype
) -> None:
    limits = torch.finfo(dtype)
    subnormal = limits.smallest_normal / 4
    values = torch.tensor([1e4, -1e4, 0.0, -0.0, subnormal, -subnormal, 200.0, -200.0])
    problem = problem.but(activation=activation, dtype=dtype).without("residual", "shift")
    tensors = _with_pre_activations(target, problem, values)
    results, exact = run(target, problem, tensors), evaluate_exactly(problem.stock, tensors)
    if (dtype, activation) == (torch.bfloat16, "relu") and (
        problem.vendor or target.backend == "sycl"
    ):
        # oneDNN, also in PyTorch, may flush a bf16 subnormal to zero, where ReLU has no slope.
        flushed = (tensors["bias"] == subnormal) & (results["grad_bias"] == 0)
        exact["grad_bias"][flushed.cpu()] = 0
    # Each value on its own: an error that is small beside 1e4 would hide all the others.
    for name in ("out", "grad_bias"):
        torch.testing.assert_close(
            in_fp64(results[name]),
            exact[name],
            rtol=max(FP32_FLOOR, limits.eps),
            atol=limits.smallest_normal,
            msg=f"{name}: {{}}".format,
        )


@section.check(PATHS, ACTIVATIONS)
def activation_tails(target: Target, problem: Problem, activation: str | None) -> None:
    problem = problem.but(activation=activation).without("residual", "shift")
    for reach in (1, 4, 12):
        values = torch.linspace(-reach, reach, problem.shapes["bias"][0])
        tensors = _with_pre_activations(target, problem, values)
        verify(target, problem, tensors, needs=("bias",))


def _with_pre_activations(target: Target, problem: Problem, values: Tensor) -> Tensors:
    """Each channel's pre-activation is one of the values, and grad_bias the derivative there."""
    tensors = problem.sample(target.device)
    bias, grad = tensors["bias"], tensors["grad"]
    tensors["weight"].zero_()
    bias.copy_(values.repeat(len(bias))[: len(bias)])
    grad.zero_().movedim(1, -1)[(0,) * (grad.dim() - 1)] = 1
    return tensors


@section.check(PATHS)
def samples_of_different_scales(target: Target, problem: Problem) -> None:
    _verify_scaled(target, problem, ("x", 0), ("grad", 0), {"out": 0, "grad_x": 0})


@section.check(PATHS)
def outputs_of_different_scales(target: Target, problem: Problem) -> None:
    _verify_scaled(target, problem, ("weight", 0), ("grad", 1), {"out": 1})


@section.check({name: each for name, each in PRODUCTS.items() if name != "conv2d_vendor"})
def inputs_of_different_scales(target: Target, problem: Problem) -> None:
    _verify_scaled(target, problem, ("x", 1), ("weight", 1), {"grad_x": 1, "grad_weight": 1})


def _verify_scaled(
    target: Target,
    problem: Problem,
    multiplied: tuple[str, int],
    divided: tuple[str, int],
    uneven: dict[str, int],
) -> None:
    """Scales one tensor's slices from 1e-10 to 1e10, then the other's oppositely, then both."""
    problem = problem.but(activation=None).without("bias", "shift", "residual")

    def scaled(*changes: tuple[tuple[str, int], int]) -> Tensors:
        tensors = problem.sample(target.device)
        for (name, dim), exponent in changes:
            slices = tensors[name].movedim(dim, -1)
            slices *= torch.logspace(-exponent, exponent, slices.shape[-1]).to(target.device)
        return tensors

    up, down = (multiplied, 10), (divided, -10)
    verify(target, problem, scaled(up), slice_by_slice=uneven)
    verify(target, problem, scaled(down), slice_by_slice=uneven)
    # Now values 1e20 apart count equally in one sum.
    verify(target, problem, scaled(up, down), slice_by_slice=uneven)
