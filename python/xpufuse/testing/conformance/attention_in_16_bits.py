"""Attention's hard cases in bf16 and fp16, where a GPU multiplies on its matrix units."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from xpufuse.testing.conformance import views
from xpufuse.testing.conformance.attention import TILED
from xpufuse.testing.conformance.attention_dropout import DROPPING
from xpufuse.testing.conformance.attention_problems import (
    dense,
    on_math_path,
    paged,
    stock_dense,
    varlen,
    with_dropout,
)
from xpufuse.testing.conformance.attention_sequences import SLOPES, VARLEN, verify_paged
from xpufuse.testing.conformance.cases import HALF_DTYPES
from xpufuse.testing.conformance.check import Section, Target, named, require
from xpufuse.testing.conformance.formula import Formula
from xpufuse.testing.conformance.harness import require_same_results, run, verify
from xpufuse.testing.conformance.problems import Shape
from xpufuse.testing.conformance.tolerance import require_identical

section = Section("attention_in_16_bits")


def _distances(rows: int, columns: int) -> Tensor:
    return torch.arange(columns) - torch.arange(rows)[:, None]


_OF_FP32 = "grouped_narrow_values", "window_beyond_the_keys", "triangle", "documents", "whole_rows"
TRAINED = {
    **{name: TILED[name] for name in _OF_FP32},
    **{name: VARLEN[name] for name in ("alibi", "softcap")},
    "padded_keys": dense((2, 2, 70, 16), mask=lambda: _distances(2, 70)[:, None, None] < 30),
    "band": dense((1, 2, 70, 16), keys=90, mask=lambda: (_distances(70, 90) - 9).abs() < 20),
    "band_with_holes": dense((1, 2, 70, 16), mask=lambda: _distances(70, 70).abs() % 33 < 20),
    "shared_bias": dense((1, 2, 40, 16), mask=lambda: _distances(40, 40).clamp(max=0) / 4),
    "widest": dense((1, 4, 70, 128), key_heads=1, is_causal=True),
    "wider_values": dense((1, 2, 20, 24), keys=45, value_features=100),
    "many_keys": dense((1, 2, 20, 16), keys=700),
    "more_heads_than_rows": dense((1, 66, 3, 8), keys=20, key_heads=1),
    "long_and_short": varlen([(2, 600), (40, 530), (1, 0)], (2, 1), 8, is_causal=True),
}
MIXED = paged([(1, 300), (30, 70), (2, 0), (5, 600)], (4, 1), 80, 7, alibi_slopes=SLOPES)


def _in_fp32_inside(problem: Formula, dtype: torch.dtype) -> Formula:
    """PyTorch's side is its math path, which sets the higher bar."""
    spelled_out = problem.but(dtype=dtype, theirs=partial(stock_dense, spelled_out=True))
    return on_math_path(spelled_out)


@section.check(TRAINED, HALF_DTYPES)
def trained(target: Target, problem: Formula, dtype: torch.dtype) -> None:
    verify(target, problem.but(dtype=dtype))


@section.check(HALF_DTYPES)
def decoding_beside_prefill(target: Target, dtype: torch.dtype) -> None:
    verify_paged(target, MIXED.but(dtype=dtype))


@section.check(DROPPING, HALF_DTYPES)
def dropout(target: Target, dropping: tuple[Formula, Shape], dtype: torch.dtype) -> None:
    problem, weights = dropping
    verify(target, with_dropout(problem.but(dtype=dtype), 0.3, weights))


@section.check(named(views.transposed, views.sliced, views.unaligned))
def any_strides(target: Target, view: Callable[[Tensor], Tensor]) -> None:
    problem = dense((2, 2, 21, 16), keys=40, key_heads=1).but(dtype=torch.bfloat16)
    verify(target, problem, {n: view(t) for n, t in problem.sample(target.device).items()})


@section.check(HALF_DTYPES)
def keys_that_are_much_alike(target: Target, dtype: torch.dtype) -> None:
    """A query's scores' gradients sum to zero, which they would not if they were rounded."""
    problem = _in_fp32_inside(dense((1, 2, 40, 16), keys=90), dtype)
    tensors = problem.sample(target.device)
    tensors["key"] += 8
    verify(target, problem, tensors)


@section.check({"tiny": 2.0**-14, "huge": 2.0**12})
def gradients_at_the_ends_of_fp16(target: Target, factor: float) -> None:
    """The scores' gradients are outside its range, and the results inside."""
    problem = _in_fp32_inside(dense((1, 2, 40, 16), keys=90, scale=factor**-0.5 / 256), torch.half)
    tensors = problem.sample(target.device)
    tensors["grad"] *= factor
    tensors["value"] *= 64 if factor > 1 else 1
    verify(target, problem, tensors)


@section.check()
def lowest_number_in_every_place_of_a_row(target: Target) -> None:
    mask = torch.full((40, 40), torch.finfo(torch.bfloat16).min).triu(-4)
    verify(target, _in_fp32_inside(dense((1, 2, 40, 16), mask=lambda: mask), torch.bfloat16))


@section.check(HALF_DTYPES)
def huge_padding_changes_nothing(target: Target, dtype: torch.dtype) -> None:
    problem = dense((1, 2, 40, 16), keys=70, mask=lambda: torch.arange(70) < 61).but(dtype=dtype)
    tensors = problem.sample(target.device)
    clean = run(target, problem, tensors)
    for name in ("key", "value"):
        tensors[name][:, :, 61:] = min(1e30, torch.finfo(dtype).max)
    require_same_results(run(target, problem, tensors), clean, "with huge padding")


@section.check({"nan": math.nan, "inf": math.inf}, HALF_DTYPES)
def non_finite_query_reaches_only_what_it_sees(
    target: Target, value: float, dtype: torch.dtype
) -> None:
    """Its head shares the keys with another, and so may share a tile."""
    problem = dense((1, 2, 40, 16), key_heads=1, is_causal=True).but(dtype=dtype)
    tensors = problem.sample(target.device)
    clean = run(target, problem, tensors)
    tensors["x"][0, 0, 20, 3] = value
    found = run(target, problem, tensors)
    require(not found["out"][0, 0, 20].isfinite().all(), f"{value} was lost")
    for name in ("out", "grad_x", "grad_value"):
        require_identical(f"later {name}", found[name][:, :, 21:], clean[name][:, :, 21:])
    require_identical("the other head", found["out"][:, 1], clean["out"][:, 1])
