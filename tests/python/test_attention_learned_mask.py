"""The gradient of attention's mask, for which only the CPU has a kernel."""

import math
from functools import partial

import pytest
import torch

from xpufuse.testing.conformance.attention import SMALL, TILED
from xpufuse.testing.conformance.attention_problems import (
    as_stock_takes_it,
    dense,
    stock_dense,
    with_dropout,
)
from xpufuse.testing.conformance.cases import DTYPES
from xpufuse.testing.conformance.check import Section
from xpufuse.testing.conformance.formula import add_hard_cases
from xpufuse.testing.conformance.harness import verify


def learned(problem, *shape, name="mask"):
    return problem.but(shapes={**problem.shapes, name: shape})


def with_hidden_documents(tensors):
    document = torch.arange(150) // 41
    return {"mask": tensors["mask"].masked_fill(document[:, None] != document, -math.inf)}


PROBLEMS = {
    "for each head": learned(SMALL, 1, 6, 19, 23),
    "whole": learned(TILED["plain"], 2, 2, 37, 101),
    "for each key": learned(TILED["plain"], 2, 1, 1, 101),
    "hidden tiles": learned(dense((1, 2, 150, 16)), 150, 150).but(adjust=with_hidden_documents),
    "window": learned(TILED["window"], 2, 210, 210),
    "dropout": with_dropout(learned(SMALL, 6, 19, 23), 0.3, (2, 6, 19, 23)),
    "five dimensions": learned(
        as_stock_takes_it(*[(2, 3, 2, 9, 8)] * 3), 3, 2, 9, 9, name="attn_mask"
    ),
}

hard = Section("learned_mask")
spelled_out = SMALL.but(theirs=partial(stock_dense, spelled_out=True))
add_hard_cases(hard, {"small": learned(spelled_out, 2, 6, 19, 23)}, without=["dynamic_shapes"])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", PROBLEMS)
def test_against_fp64(target, name, dtype):
    verify(target, PROBLEMS[name].but(dtype=DTYPES[dtype]))


@pytest.mark.parametrize("threads", [1, 3])
def test_one_head_that_threads_share(cpu, set_threads, threads):
    set_threads(threads)
    verify(cpu, learned(dense((1, 1, 400, 16), is_causal=True), 400, 400))


@pytest.mark.parametrize("check", hard.checks, ids=lambda check: check.name)
def test_hard_cases(cpu, check):
    check.run(cpu)
