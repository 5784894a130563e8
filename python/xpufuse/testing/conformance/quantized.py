"""quantized_linear, judged against fp64 on the dequantized weight."""

import math
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

from xpufuse.ops.quantized import slices
from xpufuse.ops.quantized.matrix import PANEL_ROWS
from xpufuse.ops.quantized.shared import quantized_gated_linear, quantized_multi_linear
from xpufuse.recording import record
from xpufuse.runtime.backends import backend_for
from xpufuse.testing.conformance import autograd, tensors
from xpufuse.testing.conformance.cases import ACTIVATIONS, DTYPES, HALF_DTYPES
from xpufuse.testing.conformance.check import Section, Target, named, require
from xpufuse.testing.conformance.formula import add_hard_cases
from xpufuse.testing.conformance.harness import run, verify
from xpufuse.testing.conformance.quantized_problems import Layer, Quantized, quantized
from xpufuse.testing.conformance.tolerance import in_fp64, require_accurate, require_identical

section = Section("quantized")

KINDS = named("int4", "int8", "nf4")
# One row, the most that are decoded on every back end, and enough for the matmul.
BATCHES = {"one_row": (1,), "two_rows": (2,), "many_rows": (3, 9)}
LAYERS = {
    "int4_short_last_group": Layer("int4", 37, 576, 128),
    "int4_symmetric": Layer("int4", 48, 96, 32, symmetric=True, scale_dtype=torch.bfloat16),
    "int4_groups_of_96": Layer("int4", 17, 301, 96, scale_dtype=torch.float32),
    "int4_any_g_idx": Layer("int4", 21, 200, shuffled=True),
    "int4_groups_of_16": Layer("int4", 21, 72, 16),
    "int8_whole_rows": Layer("int8", 35, 2310, 2310, symmetric=True),
    "int8_any_g_idx": Layer("int8", 290, 130, 32, shuffled=True),
    "nf4": Layer("nf4", 70, 320),
    "nf4_blocks_across_rows": Layer("nf4", 19, 80),
}
SMALL = quantized((6,), Layer("int4", 21, 70, 32), 5)
OWN_INPUT = SMALL.but(shapes={**SMALL.shapes, "input": SMALL.shapes["x"]})
PATHS = {
    "fused": SMALL,
    "many_rows": SMALL.with_batch(19),
    "adapter_with_its_own_input": OWN_INPUT,
    "dequantized": SMALL.but(vendor=True),
    "dequantized_no_adapter": SMALL.but(vendor=True).without("down", "up"),
}
WITHOUT_ACTIVATION = {
    "no_activation": SMALL.but(activation=None),
    "x_is_not_saved": OWN_INPUT.but(activation=None),
}

add_hard_cases(section, {"int4": SMALL}, without=("each_gradient", "strided"))  # type: ignore[dict-item]
# With every tensor expanded, the hidden values share one gradient, and one rounding is luck.
section.check({"int4": SMALL}, tensors.VIEWS, {"pooled": 16})(tensors.strided)
section.check(PATHS)(tensors.gradient_of_a_sum)
section.check(PATHS, {"fp32": torch.float32})(tensors.empty_batch)
section.check(WITHOUT_ACTIVATION, {"none": None})(autograd.gradient_penalty)
section.check(WITHOUT_ACTIVATION, autograd.BATCHINGS)(autograd.batched_gradients)
section.check(PATHS, {"none": None})(autograd.output_changed_in_place)


@section.check(LAYERS)
def accuracy(target: Target, layer: Layer) -> None:
    for batch, dtype in zip(BATCHES.values(), DTYPES.values(), strict=True):
        verify(target, quantized(batch, layer, dtype=dtype))
    verify(target, quantized((2,), layer, None, activation=None))
    verify(target, quantized((27,), layer, None))
    verify(target, quantized((5,), layer, None, activation=None, vendor=True))


@section.check(PATHS)
def epilogues(target: Target, problem: Quantized) -> None:
    for activation in ACTIVATIONS.values():
        verify(target, problem.but(activation=activation).without("residual"))
    verify(target, problem.but(activation=None).without("bias", "residual"))
    for name in set(problem.inputs) - {"residual"}:
        verify(target, problem, needs=(name,))


@section.check(KINDS, named(0, 67))
def adapter_ranks(target: Target, kind: str, rank: int) -> None:
    for rows in (1, 14):
        verify(target, quantized((rows,), Layer(kind, 300, 64), rank))


@section.check(KINDS, HALF_DTYPES)
def many_narrow_rows(target: Target, kind: str, dtype: torch.dtype) -> None:
    """A short block of rows with sums that a GPU cuts into slices, and two tall ones."""
    verify(target, quantized((13,), Layer(kind, 45, 2090, 96), 3, dtype=dtype))
    verify(target, quantized((130,), Layer(kind, 136, 136, 32), 72, dtype=dtype))


@section.check(KINDS, {"adapter": 3, "no_adapter": None})
def dequantized_in_slices(target: Target, kind: str, rank: int | None) -> None:
    problem = quantized((4,), Layer(kind, 530, 290, 32), rank, vendor=True)
    with mock.patch.object(slices, "MOST_ELEMENTS", 1 << 16):
        verify(target, problem)


@section.check(KINDS)
def long_rows_with_a_large_mean(target: Target, kind: str) -> None:
    # Centred weights, so that the mean cancels.
    layer = Layer(kind, 16, 8192, 128, symmetric=True)
    problem = quantized((1,), layer, None, activation=None).without("bias", "residual")
    given = problem.sample(target.device)
    verify(target, problem, {**given, "x": 100 + given["x"]})


@section.check(KINDS, named(2, 14))
def different_scales(target: Target, kind: str, rows: int) -> None:
    """Samples 1e20 apart, and groups of x as far apart whose weights make up for it."""
    groups = torch.logspace(-10, 10, 5)
    layer = Layer(kind, 20, 320, scale_dtype=torch.float32, factors=1 / groups.expand(20, 5))
    problem = quantized((rows,), layer, None, activation=None).without("bias", "residual")
    given = problem.sample(target.device)
    factors = torch.logspace(-10, 10, rows)[:, None] * groups.repeat_interleave(64)
    given["x"] *= factors.to(target.device)
    verify(target, problem, given, slice_by_slice={"out": 0, "grad_x": 1})


@section.check(
    KINDS, {"2": (2, torch.float32), "14": (14, torch.float32), "fp16": (14, torch.float16)}
)
def non_finite_stays_in_its_row(target: Target, kind: str, x: tuple[int, torch.dtype]) -> None:
    rows, dtype = x
    problem = quantized((rows,), Layer(kind, 21, 80), activation=None, dtype=dtype)
    clean = run(target, problem, problem.sample(target.device))
    for value in (math.nan, math.inf):
        given = problem.sample(target.device)
        given["x"][1, 0] = given["grad"][1, 0] = value
        results = run(target, problem, given)
        for name in ("out", "grad_x"):
            others = [0, *range(2, rows)]
            require(not results[name][1].isfinite().any(), f"{name} hides {value}")
            require_identical(f"{name} of other rows", results[name][others], clean[name][others])


@section.check(HALF_DTYPES)
def autocast(target: Target, dtype: torch.dtype) -> None:
    given = {
        name: each.float() for name, each in SMALL.but(dtype=dtype).sample(target.device).items()
    }
    cast = torch.autocast(target.device_type, dtype)
    verify(target, SMALL, given, ours=cast(SMALL.fused), stock=cast(SMALL.stock))


@section.check()
def mismatches_are_named(target: Target) -> None:
    given = SMALL.sample(target.device)
    for name in ("x", "bias", "residual", "down"):
        short = given[name][..., :2]
        tensors.require_refused(SMALL, {**given, name: short}, name, str(list(short.shape)))
    for name in ("bias", "down", "up"):
        tensors.require_refused(SMALL, {**given, name: given[name].half()}, name, "float16")
    tensors.require_refused(SMALL, {**given, "x": given["x"].long()}, "int64")


@section.check(BATCHES, {"fp32": torch.float32, "bf16": torch.bfloat16})
def shared_input(
    target: Target, batch: tuple[int, ...], dtype: torch.dtype, features: int = 200
) -> None:
    first = Layer("int4", 37, features, 128)
    layers = first, replace(first, kind="int8", group_size=32), replace(first, rows=70, seed=1)
    weights, values = zip(*(layer.on(target.device) for layer in layers), strict=True)
    given = quantized(batch, first, dtype=dtype).sample(target.device)
    x, biases = given["x"], (given["bias"], -given["bias"], None)

    def stock(cast: Any) -> list[torch.Tensor]:
        outs = [
            F.linear(cast(x), cast(weight), None if bias is None else cast(bias))
            for weight, bias in zip(values, biases, strict=True)
        ]
        return [*outs, F.silu(outs[0]) * outs[1]]

    with record() as calls:
        ours = [*quantized_multi_linear(x, weights, biases)]
        ours.append(quantized_gated_linear(x, weights[0], weights[1], *biases[:2]))
    expected = [(f"quantized_{each}_linear", target.backend) for each in ("multi", "gated")]
    require([(call.operator, call.backend) for call in calls] == expected, f"ran {calls}")
    for three in zip(ours, stock(lambda each: each.to(dtype)), stock(in_fp64), strict=True):
        require_accurate("out", *three)


@section.check()
def shared_input_with_long_sums(target: Target) -> None:
    shared_input(target, (29,), torch.bfloat16, 2100)


@section.check(named(100, 2100))
def in_place_of_the_residual(target: Target, features: int) -> None:
    """The C++ API allows that, and says nothing of the scales of a panel's spare rows."""
    problem = quantized((29,), Layer("int8", 21, features), None, dtype=torch.bfloat16)
    problem = problem.but(activation=None).without("bias")
    given = problem.sample(target.device)
    expected = verify(target, problem, given)["out"]
    matrix = problem.layer.on(target.device)[0].fields()
    matrix = matrix._replace(scales=matrix.scales.clone())
    matrix.scales[-1, :, 21 % PANEL_ROWS :] = math.nan
    out, backend = given["residual"].clone(), backend_for(target.device_type)
    assert not isinstance(backend, str)
    backend.on(out).quantized_linear_forward(given["x"], matrix, None, dict(residual=out), out)
    require_identical("out", out, expected)
