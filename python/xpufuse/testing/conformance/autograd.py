"""Autograd and its neighbours: autocast, checkpointing, inference mode and torch.func."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from xpufuse.recording import record
from xpufuse.testing.conformance.cases import HALF_DTYPES, NORMS, OPERATORS, PATHS
from xpufuse.testing.conformance.check import Section, Target, named, require
from xpufuse.testing.conformance.harness import (
    BACKWARD,
    FORWARD,
    REFERENCE_BACKWARD,
    REFERENCE_FORWARD,
    as_leaves,
    expecting,
    require_same_results,
    run,
    verify,
)
from xpufuse.testing.conformance.problems import (
    ALL_IMAGES,
    Function,
    Problem,
    Shape,
    Tensors,
    group_norm,
)
from xpufuse.testing.conformance.tolerance import require_identical

section = Section("autograd")

CHECKPOINTS = {"reentrant": True, "non_reentrant": False}
MODES = named(torch.inference_mode, torch.no_grad)
BATCHINGS = named("is_grads_batched", "vmap")
KEPT_IN_FP32 = {
    "parameters": ("weight", "bias"),
    "parameters_and_addends": ("weight", "bias", "shift", "residual"),
    "everything": ("x", "weight", "bias", "shift", "residual"),
}


@section.check(PATHS, HALF_DTYPES, KEPT_IN_FP32)
def autocast(target: Target, problem: Problem, dtype: torch.dtype, wide: tuple[str, ...]) -> None:
    problem = problem.but(dtype=dtype)
    if problem.operator == "group_norm" and "x" not in wide:
        # An fp32 shift of a 16-bit norm changes the output's dtype, which only PyTorch does.
        wide = tuple(name for name in wide if name != "shift")
    tensors = {n: t.float() if n in wide else t for n, t in problem.sample(target.device).items()}
    cast = torch.autocast(target.device_type, dtype)
    verify(target, problem, tensors, ours=cast(problem.fused), stock=cast(problem.stock))


@section.check(
    {"odd": (3, 21, 7, 9), "even": (3, 24, 8, 9)}, HALF_DTYPES, {"narrow": False, "wide": True}
)
def norm_with_out_dtype(target: Target, shape: Shape, dtype: torch.dtype, widen: bool) -> None:
    problem = group_norm(shape, 3, dtype=dtype, channels_last=ALL_IMAGES)
    out_dtype = torch.float32 if widen else dtype

    def stock(tensors: Tensors) -> Tensor:
        if tensors["x"].dtype == torch.float64:
            return problem.stock(tensors)
        return problem.stock({n: each.float() for n, each in tensors.items()}).to(out_dtype)

    ours = problem.but(options={**problem.options, "out_dtype": out_dtype}).fused
    verify(target, problem, ours=ours, stock=stock)


@section.check(NORMS, HALF_DTYPES)
def promoting_shift(target: Target, problem: Problem, dtype: torch.dtype) -> None:
    tensors = problem.but(dtype=dtype).sample(target.device)
    tensors["shift"] = tensors["shift"].float()
    with expecting(target, problem, (REFERENCE_FORWARD,)):
        out = problem.fused(tensors)
    require_identical("out", out, problem.stock(tensors))


@section.check(PATHS)
def backward_inside_autocast(target: Target, problem: Problem) -> None:
    tensors = problem.sample(target.device)
    leaves = as_leaves(tensors)
    with expecting(target, problem):
        out = problem.fused(leaves)
        with torch.autocast(target.device_type, torch.bfloat16):
            out.backward(tensors["grad"])
    require_same_results(_gradients(leaves), run(target, problem, tensors), "inside autocast")


@section.check(PATHS, named("gelu", "silu", "relu"))
def gradient_penalty(target: Target, problem: Problem, activation: str) -> None:
    def slope(function: Function, tensors: Tensors) -> Tensor:
        energy = (function(tensors) * tensors["probe"]).square().sum()
        return torch.autograd.grad(energy, tensors["x"], create_graph=True)[0]

    def call(function: Function) -> Function:
        return partial(slope, lambda given: function({n: given[n] for n in given if n != "probe"}))

    problem = problem.but(activation=activation)
    tensors = problem.sample(target.device)
    tensors["probe"], tensors["grad"] = tensors["grad"], problem.sample(target.device, 1)["x"]
    # The first derivative is differentiated, so it is PyTorch's. The second one is not.
    passes = (FORWARD, REFERENCE_BACKWARD, BACKWARD)
    ours, stock = call(problem.fused), call(problem.stock)
    verify(target, problem, tensors, ours=ours, stock=stock, needs=problem.inputs, passes=passes)


@section.check(PATHS)
def retain_graph(target: Target, problem: Problem) -> None:
    tensors = problem.sample(target.device)
    leaves = as_leaves(tensors)
    with expecting(target, problem, (FORWARD, BACKWARD, BACKWARD)):
        out = problem.fused(leaves)
        out.backward(tensors["grad"], retain_graph=True)
        out.backward(tensors["grad"])
    doubled = {name: 2 * result for name, result in verify(target, problem).items()}
    require_same_results(_gradients(leaves), doubled, "after two backward passes")


@section.check(PATHS, CHECKPOINTS)
def checkpointing(target: Target, problem: Problem, reentrant: bool) -> None:
    def block(*values: Tensor) -> Tensor:
        return problem.fused(dict(zip(leaves, values, strict=True)))

    tensors = problem.sample(target.device)
    leaves = as_leaves(tensors)
    with expecting(target, problem, (FORWARD, FORWARD, BACKWARD)):
        out = checkpoint(block, *leaves.values(), use_reentrant=reentrant)
        out.backward(tensors["grad"])
    results = {"out": out, **_gradients(leaves)}
    expected = verify(target, problem)
    if reentrant:
        # Its first pass runs without gradients.
        expected["out"] = _expected_without_gradients(target, problem, expected["out"])
    require_same_results(results, expected, "when checkpointed")


def _expected_without_gradients(target: Target, problem: Problem, trained: Tensor) -> Tensor:
    """Training's output, unless the activation is oneDNN's own, which rounds in another way."""
    with record() as calls:
        out = verify(target, problem, needs=(), passes=(FORWARD,))["out"]
    return out if calls[-1].implementation == "onednn" else trained


@section.check(PATHS)
def saved_tensors_change_layout(target: Target, problem: Problem) -> None:
    def offloaded(tensors: Tensors) -> Tensor:
        with torch.autograd.graph.saved_tensors_hooks(
            lambda saved: saved.detach().transpose(0, -1).contiguous(),
            lambda packed: packed.transpose(0, -1),
        ):
            return problem.fused(tensors)

    verify(target, problem, ours=offloaded)


@section.check(PATHS, MODES)
def without_gradients(target: Target, problem: Problem, mode: type[torch.no_grad]) -> None:
    leaves = as_leaves(problem.sample(target.device))
    with expecting(target, problem, (FORWARD,)), mode():
        out = problem.fused({**leaves, "x": leaves["x"].clone()})
    require(not out.requires_grad, "the output requires a gradient")
    trained = verify(target, problem)["out"]
    require_identical("out", out, _expected_without_gradients(target, problem, trained))


@section.check(PATHS, named(None, "gelu"))
def output_changed_in_place(target: Target, problem: Problem, activation: str | None) -> None:
    problem = problem.but(activation=activation).without("residual")
    verify(
        target,
        problem,
        ours=lambda tensors: problem.fused(tensors).mul_(2),
        stock=lambda tensors: problem.stock(tensors).mul(2),
    )


@section.check(OPERATORS, named("x", "weight"))
def input_changed_before_backward(target: Target, problem: Problem, name: str) -> None:
    if problem.operator == "group_norm":  # On a GPU, PyTorch keeps a copy of any other layout.
        problem = problem.but(channels_last=())
    tensors = problem.sample(target.device)
    with expecting(target, problem, (FORWARD,)):
        out = problem.fused(as_leaves(tensors))
    tensors[name].mul_(2)
    try:
        out.backward(tensors["grad"])
    except RuntimeError as error:
        require("modified by an inplace operation" in str(error), str(error))
    else:
        raise AssertionError(f"backward used a changed {name} without complaint")


OfX = Callable[[Tensor], Tensor]


def _grad(function: OfX, x: Tensor) -> object:
    return torch.func.grad(lambda x: function(x).square().sum())(x)


def _vmap(function: OfX, x: Tensor) -> object:
    return torch.func.vmap(function)(torch.stack([x, 2 * x]))


def _per_sample_grad(function: OfX, x: Tensor) -> object:
    return torch.func.vmap(partial(_grad, function))(torch.stack([x, 2 * x]))


def _jvp(function: OfX, x: Tensor) -> object:
    return torch.func.jvp(function, (x,), (x.cos(),))


def _dual_numbers(function: OfX, x: Tensor) -> object:
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = named(_grad, _vmap, _per_sample_grad, _jvp, _dual_numbers)


@section.check(OPERATORS, TRANSFORMS)
def transforms(
    target: Target, problem: Problem, transform: Callable[[OfX, Tensor], object]
) -> None:
    tensors = problem.but(channels_last=()).sample(target.device)
    with expecting(target, problem, (REFERENCE_FORWARD,)):
        ours = transform(lambda x: problem.fused({**tensors, "x": x}), tensors["x"])
    stock = transform(lambda x: problem.stock({**tensors, "x": x}), tensors["x"])
    torch.testing.assert_close(ours, stock)


@section.check(OPERATORS, BATCHINGS)
def batched_gradients(target: Target, problem: Problem, how: str) -> None:
    tensors = problem.but(channels_last=()).sample(target.device)
    grads = torch.stack([tensors["grad"], problem.sample(target.device, 1)["grad"]])

    def jacobian_rows(function: Function) -> object:
        leaves = as_leaves(tensors)
        pull_back = partial(torch.autograd.grad, function(leaves), leaves["x"])
        if how == "vmap":
            return torch.func.vmap(pull_back)(grads)
        return pull_back(grads, is_grads_batched=True)

    with expecting(target, problem, (FORWARD, REFERENCE_BACKWARD)):
        ours = jacobian_rows(problem.fused)
    torch.testing.assert_close(ours, jacobian_rows(problem.stock))


WEIGHT_CHANGES: dict[str, Callable[[Tensor], object]] = {
    "in_place": lambda weight: weight.detach().neg_(),
    "through_data": lambda weight: weight.data.neg_(),
    "data_replaced": lambda weight: setattr(weight, "data", -weight.data),
}


@section.check(PATHS, WEIGHT_CHANGES, {"fp32": False, "autocast": True})
def weight_is_never_stale(
    target: Target, problem: Problem, change: Callable[[Tensor], object], mixed: bool
) -> None:
    tensors = problem.sample(target.device)

    def both_passes(weight: Tensor) -> Tensors:
        leaves = {**as_leaves(tensors), "weight": weight}
        with expecting(target, problem):
            with torch.autocast(target.device_type, torch.bfloat16, enabled=mixed):
                out = problem.fused(leaves)
            return {"out": out, "grad_x": torch.autograd.grad(out, leaves["x"], tensors["grad"])[0]}

    expected = both_passes(torch.nn.Parameter(-tensors["weight"]))
    weight = torch.nn.Parameter(tensors["weight"].clone())
    both_passes(weight)
    change(weight)
    require_same_results(both_passes(weight), expected, "after the weight changed")


def _gradients(leaves: Tensors) -> Tensors:
    grads = {f"grad_{name}": leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    wanted = sum(leaf.requires_grad for leaf in leaves.values())
    require(len(grads) == wanted, f"only {', '.join(grads)} arrived")
    return grads
