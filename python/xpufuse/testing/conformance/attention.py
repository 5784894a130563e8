"""Dense attention."""

import math
from functools import partial

import torch
from torch import Tensor

from xpufuse.ops.attention.arguments import AttentionArgs
from xpufuse.ops.attention.reference import attend_by_key_head
from xpufuse.testing.conformance import tensors as of_tensors
from xpufuse.testing.conformance.attention_problems import (
    as_stock_takes_it,
    dense,
    on_math_path,
    stock_dense,
)
from xpufuse.testing.conformance.cases import DTYPES, HALF_DTYPES
from xpufuse.testing.conformance.check import Section, Target, require
from xpufuse.testing.conformance.formula import Formula, add_hard_cases
from xpufuse.testing.conformance.harness import (
    FORWARD,
    REFERENCE_FORWARD,
    evaluate,
    expecting,
    require_same_results,
    run,
    verify,
)
from xpufuse.testing.conformance.problems import Shape, Tensors
from xpufuse.testing.conformance.tolerance import require_identical

section = Section("attention")


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def _padded_triangle() -> Tensor:
    """As Hugging Face makes it for padding on the left, where the first queries see nothing."""
    starts = torch.tensor([0, 37]).view(2, 1, 1, 1)
    return torch.ones(110, 110, dtype=torch.bool).tril() & (torch.arange(110) >= starts)


def _documents() -> Tensor:
    document = torch.arange(150) // 41
    return torch.zeros(150, 150).masked_fill(document[:, None] != document, -math.inf)


TILED = {
    "plain": dense((2, 2, 37, 24), keys=101),
    "causal": dense((1, 2, 275, 32), is_causal=True),
    "causal_more_keys": dense((1, 2, 35, 16), keys=70, is_causal=True),
    "grouped_narrow_values": dense(
        (1, 6, 41, 19), keys=29, key_heads=2, value_features=7, scale=0.4
    ),
    "wide": dense((1, 1, 33, 136), value_features=130),
    "window": dense((1, 2, 210, 16), key_heads=1, is_causal=True, window=23),
    "window_beyond_the_keys": dense((1, 2, 120, 16), keys=50, window=(9, 20)),
    "padding": dense(
        (2, 2, 45, 16), mask=lambda: torch.arange(45) < torch.tensor([[[[45]]], [[[9]]]])
    ),
    "triangle": dense((2, 2, 110, 16), mask=_padded_triangle),
    "documents": dense((1, 2, 150, 16), mask=_documents, is_causal=True),
    "bias": dense((2, 3, 21, 16), keys=43, mask=lambda: _noise(3, 43, 21).mT),
    "whole_rows": dense((2, 3, 21, 16), mask=lambda: _noise(2, 1, 21, 1) > 0),
}
DECODING = {
    "one_token": dense((2, 9, 1, 64), keys=300, key_heads=3),
    "long": dense((1, 7, 1, 40), keys=1500, key_heads=1, value_features=12),
    "static_cache": dense(
        (2, 4, 3, 16),
        keys=200,
        mask=lambda: (_noise(2, 4, 3, 200) > 0) & (torch.arange(200) // 50 == 1),
    ),
    "bias": dense((1, 4, 2, 19), keys=45, mask=lambda: _noise(2, 45), window=(None, 30)),
}
SMALL = dense((2, 6, 19, 12), keys=23, key_heads=2, is_causal=True)

# PyTorch's fused kernel has neither second derivatives nor a forward mode.
add_hard_cases(section, {"small": SMALL.but(theirs=partial(stock_dense, spelled_out=True))})
section.check({"small": SMALL}, {"float32": torch.float32})(of_tensors.empty_batch)


@section.check(TILED)
def tiled(target: Target, problem: Formula) -> None:
    verify(target, problem)


@section.check(
    {"causal": TILED["window"], "bias": TILED["bias"]},
    {"bfloat16": torch.bfloat16, "float16": torch.float16},
)
def tiled_in_16_bits(target: Target, problem: Formula, dtype: torch.dtype) -> None:
    verify(target, problem.but(dtype=dtype))


@section.check({"two_keys": dense((3, 4, 150, 12), keys=2, value_features=20)}, HALF_DTYPES)
def few_keys_in_16_bits(target: Target, problem: Formula, dtype: torch.dtype) -> None:
    """PyTorch's unfused path is in fp32. Gradients made from a rounded output are far from it."""
    verify(target, problem.but(dtype=dtype))


@section.check(DTYPES)
def only_key_gets_no_gradient(target: Target, dtype: torch.dtype) -> None:
    problem = dense((2, 3, 40, 7), window=1, dropout_p=0.3).but(dtype=dtype)
    with expecting(target, problem):
        results = evaluate(problem.fused, problem.sample(target.device))
    for name in ("grad_x", "grad_key"):
        require(not results[name].any(), f"{name} should be all zeros")


@section.check(DECODING, DTYPES)
def decoding(target: Target, problem: Formula, dtype: torch.dtype) -> None:
    verify(target, problem.but(dtype=dtype), needs=(), passes=(FORWARD,))


@section.check({"no_keys": dense((2, 2, 20, 8), keys=0), "no_queries": dense((2, 2, 0, 8), keys=5)})
def nothing_to_see(target: Target, problem: Formula) -> None:
    for name, result in run(target, problem, problem.sample(target.device)).items():
        require(not result.any(), f"{name} should be all zeros")


@section.check()
def lowest_number_hides_only_beside_a_visible_key(target: Target) -> None:
    """A row of nothing else has equal weights, which PyTorch's fused backward pass gets wrong."""
    lowest = torch.finfo(torch.float32).min
    problem = dense((2, 2, 110, 16), mask=lambda: torch.where(_padded_triangle(), 0, lowest))
    verify(target, problem.but(theirs=partial(stock_dense, spelled_out=True)))


@section.check()
def large_scores(target: Target) -> None:
    verify(target, dense((2, 2, 50, 16), keys=120, scale=8.0))


@section.check({"nan": math.nan, "inf": math.inf}, {"tiled": 19, "decoding": 1})
def non_finite_stays_in_its_sample(target: Target, value: float, queries: int) -> None:
    problem = dense((2, 2, queries, 12), keys=23)
    needs = None if queries > 1 else ()
    tensors = problem.sample(target.device)
    clean = evaluate(problem.fused, tensors, needs)
    for name in problem.inputs:
        spoiled = tensors[name].clone()
        spoiled[0, :, 0] = value
        results = evaluate(problem.fused, {**tensors, name: spoiled}, needs)
        require(not results["out"][0].isfinite().all(), f"{value} in {name} was lost")
        for each, result in results.items():
            require_identical(f"{each} of the other sample", result[1], clean[each][1])


@section.check({"nan": math.nan, "inf": math.inf})
def non_finite_query_spares_the_values_it_cannot_see(target: Target, value: float) -> None:
    problem = dense((1, 2, 70, 16), is_causal=True)
    tensors = problem.sample(target.device)
    clean = run(target, problem, tensors)["grad_value"]
    tensors["x"][0, 0, 35, 3] = value
    found = run(target, problem, tensors)["grad_value"]
    require_identical("grad_value of the later keys", found[:, :, 36:], clean[:, :, 36:])


@section.check({"tiled": 70, "decoding": 1}, {"boolean": False, "infinite": True})
def huge_padding_changes_nothing(target: Target, queries: int, added: bool) -> None:
    shown = (torch.arange(70) < 61)[None]
    mask = torch.where(shown, 0, -math.inf) if added else shown
    problem = dense((1, 2, queries, 16), keys=70, mask=lambda: mask)
    needs = None if queries > 1 else ()
    tensors = problem.sample(target.device)
    clean = evaluate(problem.fused, tensors, needs)
    for name in ("key", "value"):
        tensors[name][:, :, 61:] = 1e30
    require_same_results(evaluate(problem.fused, tensors, needs), clean, "with huge padding")


@section.check()
def transposed_views_are_not_copied(target: Target) -> None:
    # With shared heads, PyTorch's output on a GPU would be contiguous, and so would ours.
    problem = dense((2, 6, 19, 16), keys=23, is_causal=True)
    tensors = {
        n: t.transpose(1, 2).contiguous().transpose(1, 2)
        for n, t in problem.sample(target.device).items()
    }
    for name, result in verify(target, problem, tensors).items():
        require(result.transpose(1, 2).is_contiguous(), f"{name} has strides {result.stride()}")


# The query, the key, the value and the mask.
BROADCAST: dict[str, tuple[Shape, ...]] = {
    "matrices": ((20, 8), (30, 8), (30, 8), (20, 30)),
    "no_batch": ((3, 20, 8), (3, 30, 8), (3, 30, 8), (3, 1, 30)),
    "shared_query": ((20, 8), (6, 4, 3, 8), (6, 4, 3, 8), (1, 3)),
    "shared_keys": ((2, 3, 20, 8), (1, 1, 30, 8), (1, 1, 30, 8), (2, 1, 1, 30)),
    "values_with_a_batch": ((3, 20, 8), (3, 3, 8), (5, 3, 3, 8), (20, 3)),
    "five_dimensions": ((2, 1, 3, 20, 8), (2, 3, 30, 8), (2, 3, 30, 8), (2, 1, 1, 20, 30)),
}


@section.check(BROADCAST, DTYPES)
def broadcasting(target: Target, shapes: tuple[Shape, ...], dtype: torch.dtype) -> None:
    verify(target, on_math_path(as_stock_takes_it(*shapes)).but(dtype=dtype))


@section.check(HALF_DTYPES)
def shared_gradients_are_summed_before_rounding(target: Target, dtype: torch.dtype) -> None:
    """The two samples' gradients nearly cancel, which would leave only their roundings."""
    for shared in ("x", "key", "value"):
        shapes = [(1 if each == shared else 2, 3, 20, 8) for each in ("x", "key", "value")]
        problem = on_math_path(as_stock_takes_it(*shapes)).but(dtype=dtype)
        tensors = {n: t[:1].expand_as(t).clone() for n, t in problem.sample(target.device).items()}
        tensors["grad"][1] *= -1.03
        verify(target, problem, tensors)


@section.check(HALF_DTYPES)
def as_accurate_as_the_math_path(target: Target, dtype: torch.dtype) -> None:
    """With values that are much alike, a rounded output would leave backward only noise."""
    problem = on_math_path(as_stock_takes_it(*[(2, 2, 120, 8)] * 3)).but(dtype=dtype)
    tensors = problem.sample(target.device)
    tensors["value"] += 8
    verify(target, problem, tensors)


@section.check(
    {"keys": (30,), "matrix": (20, 30), "by_sample": (2, 1, 20, 30), "by_head": (6, 1, 30)}
)
def heads_that_share_a_key_can_be_one(target: Target, mask: Shape) -> None:
    """As they are for PyTorch's CUDA kernel, in 16 bits under a mask."""
    problem = dense((2, 6, 20, 8), keys=30, key_heads=2, mask=lambda: _noise(*mask), scale=0.3)
    joined = problem.but(
        ours=lambda x, key, value, mask, scale: attend_by_key_head(
            AttentionArgs(x, key, value, scale=scale), mask
        )
    )
    tensors = problem.sample(target.device)
    expected = evaluate(problem.stock, tensors)
    torch.testing.assert_close(evaluate(joined.fused, tensors), expected, rtol=1e-5, atol=1e-5)


@section.check()
def boolean_mask_may_be_overwritten(target: Target) -> None:
    problem = TILED["padding"]
    tensors = problem.sample(target.device)
    expected = run(target, problem, tensors)

    def attend_and_overwrite(leaves: Tensors) -> Tensor:
        out = problem.fused(leaves)
        leaves["fixed_mask"].fill_(True)
        return out

    require_same_results(evaluate(attend_and_overwrite, tensors), expected, "after the write")


@section.check()
def mask_with_a_gradient(target: Target) -> None:
    """Only the CPU has a kernel for it."""
    problem = SMALL.but(shapes={**SMALL.shapes, "mask": (1, 6, 19, 23)})
    if target.backend == "cpu":
        verify(target, problem)
    else:
        verify(target, problem, passes=(REFERENCE_FORWARD,))


@section.check()
def autocast(target: Target) -> None:
    tensors = {
        n: t.float() for n, t in SMALL.but(dtype=torch.bfloat16).sample(target.device).items()
    }
    ours = torch.autocast(target.device_type, torch.bfloat16)(SMALL.fused)
    expected = run(target, SMALL, {name: each.bfloat16() for name, each in tensors.items()})
    results = evaluate(ours, tensors)
    require_identical("out", results.pop("out"), expected["out"])
    require_same_results(results, {n: t.float() for n, t in expected.items()}, "under autocast")


@section.check()
def mismatches_are_named(target: Target) -> None:
    good = SMALL.sample(target.device)
    for name, bad, *words in (
        ("key", good["key"][..., :5], "[2, 2, 23, 5]"),
        ("value", good["value"][:, :, :5], "[2, 2, 5, 12]"),
        ("key", good["x"].new_zeros(2, 4, 23, 12), "[2, 4, 23, 12]", "heads"),
        ("value", good["value"].half(), "float16"),
        ("key", good["key"].to("meta"), "meta"),
        ("mask", good["x"], "[2, 6, 19, 23]"),
        ("mask", good["x"].long(), "int64"),
    ):
        of_tensors.require_refused(SMALL, {**good, name: bad}, name, *words)
    for name, option in (("window", 0), ("window", (-2, 3)), ("dropout_p", 1.5)):
        of_tensors.require_refused(SMALL.but(options={name: option}), good, name, str(option))
