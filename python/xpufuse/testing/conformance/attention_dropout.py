"""Attention's dropout, which draws what PyTorch's would."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from xpufuse import functional
from xpufuse.testing.conformance.attention import BROADCAST
from xpufuse.testing.conformance.attention_problems import (
    as_stock_takes_it,
    dense,
    varlen,
    with_dropout,
)
from xpufuse.testing.conformance.autograd import CHECKPOINTS
from xpufuse.testing.conformance.cases import DTYPES
from xpufuse.testing.conformance.check import Section, Target, require
from xpufuse.testing.conformance.compilation import freshly_compiled
from xpufuse.testing.conformance.formula import Formula
from xpufuse.testing.conformance.harness import (
    as_leaves,
    evaluate,
    expecting,
    require_same_results,
    verify,
)
from xpufuse.testing.conformance.problems import Function, Shape, Tensors
from xpufuse.testing.conformance.tolerance import require_identical

section = Section("attention_dropout")

# Each with the shape of its weights.
DROPPING = {
    "dense": (dense((2, 4, 41, 16), keys=130, key_heads=2), (2, 4, 41, 130)),
    "window": (dense((2, 2, 40, 16), keys=130, window=100), (2, 2, 40, 130)),
    "varlen": (varlen([(40, 40), (0, 3), (21, 130)], (4, 2), 16), (4, 61, 130)),
}
PLAIN = as_stock_takes_it((2, 3, 40, 16), (2, 3, 70, 16), (2, 3, 70, 16), dropout_p=0.3)
STOCK_CALLS = {
    "plain": PLAIN,
    "causal": PLAIN.but(options={"dropout_p": 0.1, "is_causal": True}),
    "all": PLAIN.but(options={"dropout_p": 1.0}),
    "one_query": as_stock_takes_it((2, 3, 1, 16), (2, 3, 70, 16), (2, 3, 70, 16), dropout_p=0.3),
    **{name: as_stock_takes_it(*shapes, dropout_p=0.3) for name, shapes in BROADCAST.items()},
}


def _seeded(function: Function, tensors: Tensors) -> Tensors:
    """The results, and the numbers that are drawn after them."""
    torch.manual_seed(3)
    results = evaluate(function, tensors)
    return {**results, "next": torch.rand(5, device=tensors["x"].device)}


def _require_stock_draws(ours: Tensors, stock: Tensors) -> None:
    """One weight that is dropped on one side only changes a result by far more than this allows."""
    require_identical("the next draw", ours["next"], stock["next"])
    for name, expected in stock.items():
        allowed = max(1e-5, 2 * torch.finfo(expected.dtype).eps) * float(expected.abs().max())
        torch.testing.assert_close(ours[name], expected, rtol=0, atol=allowed)


@section.check(DROPPING, {"some": 0.3, "all": 1.0})
def arithmetic(target: Target, dropping: tuple[Formula, Shape], p: float) -> None:
    problem, weights = dropping
    tensors = problem.sample(target.device)
    results = verify(target, with_dropout(problem, p, weights), tensors)
    again = problem.but(options={**problem.options, "dropout_p": p}).fused(tensors)
    require(p == 1 or not torch.equal(again, results["out"]), "dropout repeats its mask")


@section.check(STOCK_CALLS)
def draws_as_the_math_path(target: Target, problem: Formula) -> None:
    tensors = problem.sample(target.device)
    with sdpa_kernel(SDPBackend.MATH):
        with expecting(target, problem):
            ours = _seeded(problem.fused, tensors)
        _require_stock_draws(ours, _seeded(problem.stock, tensors))


@section.check(DTYPES)
def draws_as_whichever_kernel_pytorch_takes(target: Target, dtype: torch.dtype) -> None:
    tensors = PLAIN.but(dtype=dtype).sample(target.device)
    _require_stock_draws(_seeded(PLAIN.fused, tensors), _seeded(PLAIN.stock, tensors))


@section.check()
def second_derivatives_use_the_same_mask(target: Target) -> None:
    def penalty(attend: Function, leaves: Tensors) -> Tensor:
        out = attend(leaves)
        return torch.autograd.grad(out.square().sum(), leaves["x"], create_graph=True)[0]

    tensors = PLAIN.sample(target.device)
    with sdpa_kernel(SDPBackend.MATH):
        _require_stock_draws(
            *(_seeded(partial(penalty, each), tensors) for each in (PLAIN.fused, PLAIN.stock))
        )


@section.check(DTYPES)
def inputs_and_output_may_be_overwritten(target: Target, dtype: torch.dtype) -> None:
    def overwriting(attend: Function, leaves: Tensors) -> Tensor:
        given = {name: each.clone() for name, each in leaves.items()}
        out = attend(given)
        given["x"].zero_()
        given["key"].zero_()
        return out.mul_(2)

    tensors = PLAIN.but(dtype=dtype).sample(target.device)
    with sdpa_kernel(SDPBackend.MATH):
        with expecting(target, PLAIN):
            ours = _seeded(partial(overwriting, PLAIN.fused), tensors)
        _require_stock_draws(ours, _seeded(partial(overwriting, PLAIN.stock), tensors))


@section.check(slow=True)
def compiled(target: Target) -> None:
    tensors = PLAIN.sample(target.device)
    with freshly_compiled(PLAIN.fused, backend="aot_eager", dynamic=True) as function:
        _require_stock_draws(_seeded(function, tensors), _seeded(PLAIN.stock, tensors))


@section.check(CHECKPOINTS)
def checkpoints_replay_it(target: Target, reentrant: bool) -> None:
    tensors = PLAIN.sample(target.device)
    leaves = as_leaves(tensors)
    block = partial(functional.scaled_dot_product_attention, **PLAIN.options)
    with sdpa_kernel(SDPBackend.MATH):
        expected = _seeded(PLAIN.fused, tensors)
        torch.manual_seed(3)
        out = checkpoint(block, *leaves.values(), use_reentrant=reentrant)
        out.backward(tensors["grad"])
    grads = {f"grad_{name}": each.grad for name, each in leaves.items() if each.grad is not None}
    require_same_results({"out": out, **grads}, expected, "when checkpointed")
