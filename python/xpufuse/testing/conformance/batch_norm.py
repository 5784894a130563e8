"""BatchNorm: the other operators' checks that hold when samples mix, and its running statistics."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from xpufuse import functional
from xpufuse.ops.norm.batch_norm import forked_batch_norm
from xpufuse.switches import check_finite, force_kernels
from xpufuse.testing.conformance import autograd, compilation, numerics, tensors
from xpufuse.testing.conformance.accuracy import LAYOUTS
from xpufuse.testing.conformance.cases import DTYPES, HALF_DTYPES
from xpufuse.testing.conformance.check import Section, Target, named, require
from xpufuse.testing.conformance.harness import (
    evaluate,
    expecting,
    require_same_results,
    run,
    verify,
)
from xpufuse.testing.conformance.problems import ALL_IMAGES, Function, Problem, Shape, Tensors
from xpufuse.testing.conformance.tolerance import in_fp64, require_accurate, require_identical

section = Section("batch_norm")


@dataclass(frozen=True)
class BatchNorm(Problem):
    # The residual comes before a ReLU, as at the end of a residual block.
    skips: bool = False

    def running(self, given: Tensors) -> tuple[Tensor, Tensor]:
        """Those among the tensors, or else fresh statistics that every dtype holds exactly."""
        if "mean" in given:
            return given["mean"], given["variance"]
        x = given["x"]
        dtype = given.get("weight", given.get("bias", x)).dtype
        steps = torch.arange(x.shape[1], device=x.device) % 8 / 8
        return (steps - 0.5).to(dtype), (steps + 0.5).to(dtype)

    def fused(self, tensors: Tensors) -> Tensor:
        given = tensors["x"], *self.running(tensors), tensors.get("weight"), tensors.get("bias")
        norm = partial(functional.batch_norm, *given, **self.options)
        if self.skips and "residual" in tensors:
            return norm(then=[("add", tensors["residual"]), ("relu",)])
        return norm(activation=self.activation, residual=tensors.get("residual"))

    def stock(self, tensors: Tensors) -> Tensor:
        return F.relu(self._pre_activation(tensors)) if self.skips else super().stock(tensors)

    def _pre_activation(self, tensors: Tensors) -> Tensor:
        x, weight, bias = tensors["x"], tensors.get("weight"), tensors.get("bias")
        if weight is None and bias is not None and x.is_cuda:
            weight = torch.ones_like(bias)  # There PyTorch cannot differentiate a bias on its own.
        z = F.batch_norm(x, *self.running(tensors), weight, bias, **self.options)
        return z + tensors["residual"] if self.skips and "residual" in tensors else z


def batch_norm(x: Shape, training: bool = True, **fields: Any) -> BatchNorm:
    shapes = {"x": x, "weight": x[1:2], "bias": x[1:2], "residual": x, "grad": x}
    return BatchNorm("batch_norm", shapes, {"training": training, "momentum": 0.25}, **fields)


SMALL = (3, 21, 7, 9)
BLOCK_END = batch_norm(SMALL, channels_last=ALL_IMAGES, activation="relu", skips=True)
KINDS = {
    "training": batch_norm(SMALL),
    "eval": batch_norm(SMALL, False),
    "skip": BLOCK_END,
    "skip_eval": batch_norm(SMALL, False, activation="relu", skips=True),
}
SHAPES = {
    "vectors": (4, 32, 6, 6),
    "large_planes": (2, 5, 70, 68),
    "many_channels": (3, 1100, 3, 2),
    "whole_cache_lines": (5, 128, 7, 7),
    "many_samples": (300, 20, 2, 3),
    "one_channel": (5, 1, 6, 7),
    "one_pixel": (40, 24, 1, 1),
    "rows": (90, 70),
    "sequences": (3, 20, 37),
    "volumes": (2, 20, 3, 5, 7),
}
SHARED = named(
    tensors.gradient_of_a_sum,
    tensors.layout_is_kept,
    tensors.some_gradients,
    tensors.subclass_gradient_runs_the_reference,
    tensors.fp64_runs_the_reference,
    tensors.meta_runs_the_reference,
    tensors.mismatches_are_named,
    autograd.retain_graph,
    autograd.saved_tensors_change_layout,
)


@section.check(KINDS, LAYOUTS, DTYPES)
def kinds(target: Target, problem: Problem, layout: tuple[str, ...], dtype: torch.dtype) -> None:
    problem = problem.but(channels_last=layout, dtype=dtype)
    verify(target, problem)
    verify(target, problem.without("weight", "bias", "residual"))


@section.check(SHAPES, LAYOUTS)
def shapes(target: Target, shape: Shape, layout: tuple[str, ...]) -> None:
    verify(target, batch_norm(shape, channels_last=layout, activation="relu", skips=True))
    problem = batch_norm(shape, channels_last=layout, activation="silu")
    _verify_running(target, problem, problem.fused)


@section.check(KINDS, SHARED)
def shared(target: Target, problem: BatchNorm, body: Callable[[Target, Problem], None]) -> None:
    # Those two expect a residual that is added last.
    if problem.skips and body in (tensors.some_gradients, tensors.mismatches_are_named):
        for name in problem.inputs:
            verify(target, problem, needs=(name,))
    else:
        body(target, problem)


@section.check(LAYOUTS, DTYPES)
def forked(target: Target, layout: tuple[str, ...], dtype: torch.dtype) -> None:
    """The gradient arrives at either output, or a part of it at each."""
    problem = batch_norm(SHAPES["vectors"], activation="relu", skips=True)
    problem = problem.but(channels_last=layout, dtype=dtype)

    def ours(given: Tensors, join: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        operands = given["x"], *problem.running(given), given["weight"], given["bias"]
        steps = ("add", given["residual"]), ("relu",)
        return join(*forked_batch_norm(*operands, True, 0.25, 1e-5, then=steps))

    def halves(first: Tensor, second: Tensor) -> Tensor:
        return torch.where(torch.arange(6, device=target.device) % 2 == 0, first, second)

    for join in (halves, lambda first, _: first, lambda _, second: second):
        verify(target, problem, ours=partial(ours, join=join))
    verify(target, problem, ours=partial(ours, join=halves), needs=("residual",))


@section.check(tensors.VIEWS)
def strided(target: Target, view: Callable[[Tensor], Tensor]) -> None:
    tensors.strided(target, BLOCK_END, view)


@section.check(KINDS)
def gradient_penalty(target: Target, problem: Problem) -> None:
    autograd.gradient_penalty(target, problem, problem.activation or "gelu")


@section.check(LAYOUTS)
def large_mean_small_spread(target: Target, layout: tuple[str, ...]) -> None:
    numerics.large_mean_small_spread(target, batch_norm(SMALL, channels_last=layout))


@section.check(KINDS, HALF_DTYPES)
def autocast(target: Target, problem: Problem, dtype: torch.dtype) -> None:
    autograd.autocast(target, problem, dtype, ("weight", "bias"))


@section.check(KINDS, named(math.nan, math.inf))
def non_finite_stays_in_its_channel(target: Target, problem: Problem, value: float) -> None:
    given = problem.sample(target.device)
    clean = run(target, problem, given)
    given["x"][1, 0, 0, 0] = value
    results, theirs = run(target, problem, given), evaluate(problem.stock, given)
    for name in ("out", "grad_x"):
        require_identical(name, results[name][:, 1:], clean[name][:, 1:])
    if not problem.options["training"] or not math.isinf(value):
        require_identical("finite", results["out"].isfinite(), theirs["out"].isfinite())


def _checkpointed(function: Function, reentrant: bool) -> Function:
    def call(given: Tensors) -> Tensor:
        def block(*values: Tensor) -> Tensor:
            return function(dict(zip(given, values, strict=True)))

        out: Tensor = checkpoint(block, *given.values(), use_reentrant=reentrant)
        return out

    return call


@section.check(DTYPES, {"kernel": False, "checked": True})
def running_statistics(target: Target, dtype: torch.dtype, checked: bool) -> None:
    with check_finite(checked):
        _verify_running(target, BLOCK_END.but(dtype=dtype), BLOCK_END.fused)


@section.check(KINDS)
def declined_problem_is_pytorchs(target: Target, problem: BatchNorm) -> None:
    """The second call remembers that the kernel declined, and takes a shorter way."""
    problem = problem.but(shapes={n: shape[:2] for n, shape in problem.shapes.items()})
    given = problem.sample(target.device)
    ours, theirs = (
        dict(zip(("mean", "variance"), problem.running(given), strict=True)) for _ in range(2)
    )
    with force_kernels(False):
        for _ in range(2):
            require_identical("out", problem.fused(given | ours), problem.stock(given | theirs))
    require_same_results(ours, theirs, "after two calls")


@section.check({"reentrant": True, "non_reentrant": False})
def running_statistics_when_checkpointed(target: Target, reentrant: bool) -> None:
    """Running the block again updates them again, as in PyTorch."""
    ours, stock = (_checkpointed(each, reentrant) for each in (BLOCK_END.fused, BLOCK_END.stock))
    _verify_running(target, BLOCK_END, ours, stock)


@section.check(slow=True)
def compiled(target: Target) -> None:
    with compilation.freshly_compiled(BLOCK_END.fused, dynamic=True, backend="aot_eager") as ours:
        for batch in (4, 13):
            _verify_running(target, BLOCK_END.with_batch(batch), ours)


@section.check({name: KINDS[name] for name in ("skip", "eval")}, slow=True)
def opcheck(target: Target, problem: Problem) -> None:
    compilation.opcheck(target, problem)


def _verify_running(
    target: Target, problem: BatchNorm, ours: Function, stock: Function | None = None
) -> None:
    """Judges the running statistics and the gradients after one step."""

    def after_a_step(function: Function, given: Tensors) -> Tensors:
        mean, variance = problem.running(given)
        leaves = {name: given[name].detach().requires_grad_() for name in problem.inputs}
        function({**leaves, "mean": mean, "variance": variance}).backward(given["grad"])
        grads = {
            f"grad_{name}": each.grad for name, each in leaves.items() if each.grad is not None
        }
        require(len(grads) == len(leaves), f"only {', '.join(grads)} arrived")
        return {"running_mean": mean, "running_var": variance, **grads}

    given, stock = problem.sample(target.device), stock or problem.stock
    with expecting(target, problem, None):
        results = after_a_step(ours, given)
    theirs = after_a_step(stock, {name: each.contiguous() for name, each in given.items()})
    exact = after_a_step(stock, {name: in_fp64(each) for name, each in given.items()})
    for name, result in results.items():
        require_accurate(name, result, theirs[name], exact[name])
