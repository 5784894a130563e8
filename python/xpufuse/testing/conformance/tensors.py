"""Tensors of every layout, size and kind that PyTorch accepts, and some that it does not."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.testing.conformance import views
from xpufuse.testing.conformance.cases import DTYPES, OPERATORS, PATHS
from xpufuse.testing.conformance.check import Section, Skipped, Target, named, require
from xpufuse.testing.conformance.harness import (
    BOTH,
    FORWARD,
    REFERENCE_BACKWARD,
    REFERENCE_FORWARD,
    evaluate,
    evaluate_exactly,
    expecting,
    floor_for,
    require_same_results,
    run,
    verify,
)
from xpufuse.testing.conformance.problems import (
    ALL_IMAGES,
    Problem,
    Tensors,
    conv2d,
    group_norm,
    linear,
)
from xpufuse.testing.conformance.subclasses import Boxed, Tagged, unboxed
from xpufuse.testing.conformance.tolerance import require_accurate, require_identical

section = Section("tensors")

VIEWS = named(views.transposed, views.sliced, views.expanded, views.unaligned, views.negated)
SUBCLASSES = named(Tagged, Boxed)
SIZE_ONE = {
    "group_norm_one_pixel": group_norm((2048, 384, 1, 1), 32),
    "group_norm_one_channel": group_norm((5, 1, 6, 7), 1),
    "group_norm_one_column": group_norm((1, 20, 9, 1), 2),
    "conv2d_one_pixel": conv2d((9, 20, 1, 1), 24, (1, 1)),
    "conv2d_one_channel": conv2d((3, 1, 9, 10), 24, padding=1),
    "conv2d_one_filter": conv2d((3, 20, 9, 10), 1, padding=1),
    "conv2d_mostly_weight": conv2d((3, 121, 1, 2), 123, padding=1),
    "conv2d_vendor_one_output_pixel": conv2d((9, 6, 5, 5), 24, (5, 5), vendor=True),
}
NO_FEATURES = {
    "linear_no_inputs": linear((20, 0), 30),
    "linear_no_outputs": linear((20, 30), 0),
    "linear_empty_sequences": linear((4, 0, 30), 20),
    "linear_vendor_no_inputs": linear((20, 0), 30, vendor=True),
    "linear_vendor_no_outputs": linear((20, 30), 0, vendor=True),
}
# Large enough for a back end to take the results from a pool.
POOLED = {
    "linear": linear((300, 310), 320),
    "conv2d": conv2d((2, 90, 20, 20), 90, padding=1, channels_last=ALL_IMAGES),
    "group_norm": group_norm((2, 90, 20, 20), 3),
}


@section.check(PATHS, VIEWS)
def strided(
    target: Target, problem: Problem, view: Callable[[Tensor], Tensor], samples: int = 1
) -> None:
    tensors = problem.sample(target.device)
    for name, tensor in tensors.items():
        verify(target, problem, {**tensors, name: view(tensor)})
    half = problem.but(dtype=torch.bfloat16)
    first, *others = (
        {name: view(each) for name, each in half.sample(target.device, seed).items()}
        for seed in range(samples)
    )
    verify(target, half, first, others=others)


@section.check(PATHS)
def gradient_of_a_sum(target: Target, problem: Problem) -> None:
    tensors = problem.sample(target.device)
    tensors["grad"] = torch.ones((), device=target.device).expand_as(tensors["grad"])
    verify(target, problem, tensors)


@section.check(SIZE_ONE, {"grad": ("grad",), "x": ("x",), "weight": ("weight",), "all": ALL_IMAGES})
def ambiguous_layout(target: Target, problem: Problem, layout: tuple[str, ...]) -> None:
    verify(target, problem.but(channels_last=layout))


@section.check(PATHS)
def layout_is_kept(target: Target, problem: Problem) -> None:
    tensors = problem.sample(target.device)
    for name, result in run(target, problem, tensors).items():
        model = tensors["grad" if name == "out" else name.removeprefix("grad_")]
        require(
            result.stride() == model.stride(),
            f"{name} has strides {result.stride()} but should have {model.stride()}",
        )


@section.check(PATHS, DTYPES)
def empty_batch(target: Target, problem: Problem, dtype: torch.dtype) -> None:
    problem = problem.with_batch(0).but(dtype=dtype)
    tensors = problem.sample(target.device)
    # Some versions of PyTorch leave these gradients uninitialised, so it cannot be the judge.
    for name, result in run(target, problem, tensors).items():
        model = tensors["grad" if name == "out" else name.removeprefix("grad_")]
        require_identical(name, result, torch.zeros_like(model))


@section.check(NO_FEATURES)
def empty_dimension(target: Target, problem: Problem) -> None:
    verify(target, problem)


@section.check(PATHS)
def optional_arguments(target: Target, problem: Problem) -> None:
    required = ("x",) if problem.operator == "group_norm" else ("x", "weight")
    for absent in _subsets([name for name in problem.inputs if name not in required]):
        verify(target, problem.without(*absent))
        verify(target, problem.without(*absent).but(activation=None))


@section.check(PATHS)
def some_gradients(target: Target, problem: Problem) -> None:
    for needs in _subsets(problem.inputs):
        # The residual's gradient is the incoming one, which takes no kernel.
        passes = BOTH if set(needs) - {"residual"} else (FORWARD,)
        verify(target, problem, needs=needs, passes=passes)


def each_gradient(target: Target, problem: Problem) -> None:
    for name in problem.inputs:
        verify(target, problem, needs=(name,))


@section.check(OPERATORS)
def broadcast_residual(target: Target, problem: Problem) -> None:
    out = problem.shapes["grad"]
    for shape in ((1, *out[1:]), out[-1:]):
        verify(target, problem.but(shapes={**problem.shapes, "residual": shape}))


@section.check(
    {
        "linear": linear((37, 45), 45),
        "conv2d": conv2d((3, 19, 7, 9), 19, padding=1),
        "group_norm": OPERATORS["group_norm"],
    }
)
def x_is_the_residual(target: Target, problem: Problem) -> None:
    verify(
        target,
        problem.without("residual"),
        ours=lambda tensors: problem.fused({**tensors, "residual": tensors["x"]}),
        stock=lambda tensors: problem.stock({**tensors, "residual": tensors["x"]}),
    )


@section.check(POOLED)
def held_results_are_not_reused(target: Target, problem: Problem) -> None:
    results = run(target, problem, problem.sample(target.device))
    # A view alone must be enough to hold the memory.
    held = {name: result[1:] for name, result in results.items()}
    copies = {name: view.clone() for name, view in held.items()}
    del results
    for seed in (1, 2):
        run(target, problem, problem.sample(target.device, seed))
    require_same_results(held, copies, "after later calls")


@section.check(OPERATORS, SUBCLASSES)
def subclass_runs_the_reference(target: Target, problem: Problem, kind: type[Tagged]) -> None:
    tensors = problem.sample(target.device)
    expected = evaluate(problem.stock, tensors)
    for name in problem.inputs:
        with expecting(target, problem, (REFERENCE_FORWARD,)):
            results = evaluate(problem.fused, {**tensors, name: kind.wrap(tensors[name])})
        require(type(results["out"]) is kind, f"a {kind.__name__} {name} gave a plain output")
        torch.testing.assert_close({n: unboxed(each) for n, each in results.items()}, expected)


@section.check(OPERATORS)
def subclass_gradient_runs_the_reference(target: Target, problem: Problem) -> None:
    """It starts from what the kernel saved, so it is judged as a kernel is."""
    tensors = problem.sample(target.device)
    with expecting(target, problem, (FORWARD, REFERENCE_BACKWARD)) as calls:
        results = evaluate(problem.fused, {**tensors, "grad": Boxed.wrap(tensors["grad"])})
    del results["out"]
    stock, exact = evaluate(problem.stock, tensors), evaluate_exactly(problem.stock, tensors)
    for name, result in results.items():
        require_accurate(name, unboxed(result), stock[name], exact[name], floor_for(calls))


@section.check(OPERATORS)
def fp64_runs_the_reference(target: Target, problem: Problem) -> None:
    if target.device_type == "xpu" and not torch.xpu.get_device_properties(target.device).has_fp64:
        raise Skipped("the device has no fp64")
    tensors = problem.but(dtype=torch.float64).sample(target.device)
    with expecting(target, problem, (REFERENCE_FORWARD,)):
        results = evaluate(problem.fused, tensors)
    torch.testing.assert_close(results, evaluate(problem.stock, tensors), rtol=1e-12, atol=1e-12)


@section.check(OPERATORS)
def meta_runs_the_reference(target: Target, problem: Problem) -> None:
    with expecting(target, problem, (REFERENCE_FORWARD,)):
        results = evaluate(problem.fused, problem.sample("meta"))
    for name, result in results.items():
        shape = problem.shapes["grad" if name == "out" else name.removeprefix("grad_")]
        require(result.is_meta and result.shape == shape, f"{name} is {result}")


@section.check(OPERATORS)
def mismatches_are_named(target: Target, problem: Problem) -> None:
    tensors = problem.sample(target.device)
    for name in problem.inputs[1:]:
        tensor = tensors[name]
        short = tensor.narrow(min(1, tensor.dim() - 1), 0, 2)
        require_refused(problem, {**tensors, name: short}, name, str(list(short.shape)))
        require_refused(problem, {**tensors, name: tensor.to("meta")}, name, "meta", target.device)
    for name in ("weight", "bias"):
        half = tensors[name].half()
        require_refused(problem, {**tensors, name: half}, name, "float16", "float32")


def require_refused(problem: Problem, tensors: Tensors, *words: str) -> None:
    try:
        problem.fused(tensors)
    except ArgumentError as error:
        for word in (problem.operator, *words):
            require(word in str(error), f"{word!r} is missing from {str(error)!r}")
    else:
        raise AssertionError(f"no error about {' '.join(words)}")


def _subsets(names: list[str]) -> list[tuple[str, ...]]:
    return [each for n in range(len(names) + 1) for each in itertools.combinations(names, n)]
