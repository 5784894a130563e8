"""linear_log_probs, on our products and on the vendor's, with PyTorch's side written out again."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.ops.loss.linear_log_probs import LOG_PROBS, LogProbs, LogProbsArgs, linear_log_probs
from xpufuse.testing.conformance.cases import DTYPES, HALF_DTYPES
from xpufuse.testing.conformance.check import Section, Skipped, Target, named, require
from xpufuse.testing.conformance.formula import Formula, add_hard_cases
from xpufuse.testing.conformance.harness import (
    FORWARD,
    as_leaves,
    evaluate,
    evaluate_exactly,
    expecting,
    require_same_results,
    run,
    verify,
)
from xpufuse.testing.conformance.large import _room
from xpufuse.testing.conformance.loss_problems import TARGET, with_labels
from xpufuse.testing.conformance.problems import Shape, Tensors
from xpufuse.testing.conformance.tensors import require_refused
from xpufuse.testing.conformance.tolerance import in_fp64, require_identical
from xpufuse.testing.conformance.writes import add_writes

section = Section("log_probs")
section.support["`linear_log_probs`"] = lambda new: linear_log_probs(
    new(4096, 4096), new(4096, 4096), new(4096).long()
)

DIFFERENTIABLE = ("log_probs", "entropy")


def _stock(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    chunk_classes: int | None = None,
) -> LogProbs:
    logits = F.linear(x, weight, bias)
    logits = scale * (logits if logits.dtype == torch.float64 else logits.float())
    logits = (logits if softcap is None else softcap * torch.tanh(logits / softcap)) / temperature
    log_probs = logits.log_softmax(-1)
    probs = log_probs.exp()
    targets = target if target.dim() == x.dim() else target[..., None]
    counts = targets != ignore_index
    used = counts.any(-1)
    return LogProbs(
        log_probs.gather(-1, targets * counts).where(counts, 0).view(target.shape),
        -(probs * log_probs.where(probs > 0, 0)).sum(-1).where(used, 0),
        logits.detach().mean(-1).where(used, 0),
        (counts & (targets == logits.argmax(-1, keepdim=True))).view(target.shape),
        (2 * log_probs.detach()).logsumexp(-1).where(used, 0),
    )


def _side_by_side(
    function: Callable[..., LogProbs], fields: Sequence[str], x: Tensor, **rest: Any
) -> Tensor:
    found = function(x, **rest)
    columns = [getattr(found, name).to(found.entropy.dtype) for name in fields]
    return torch.cat([each if each.dim() == x.dim() else each[..., None] for each in columns], -1)


def scored(
    x: Shape,
    classes: int,
    vendor: bool = False,
    per_row: int | None = None,
    fields: Sequence[str] = DIFFERENTIABLE,
    **options: Any,
) -> Formula:
    """Its output has those fields side by side."""
    targets = x[:-1] if per_row is None else (*x[:-1], per_row)
    width = sum((per_row or 1) if name in ("log_probs", "is_top1") else 1 for name in fields)
    shapes = {"x": x, "weight": (classes, x[-1]), "bias": (classes,), TARGET: targets}
    return Formula(
        "linear_log_probs",
        {**shapes, "grad": (*x[:-1], width)},
        options,
        vendor=vendor,
        ours=partial(_side_by_side, linear_log_probs, fields),
        theirs=partial(_side_by_side, _stock, fields),
        adjust=partial(with_labels, classes, options),
    )


Maker = Callable[..., Formula]

PRODUCTS = {"own": False, "vendor": True}
# Three chunks, the last one short.
MAKERS: dict[str, Maker] = {
    name: partial(scored, (37, 21), 75, vendor, chunk_classes=32)
    for name, vendor in PRODUCTS.items()
}
SHAPED: dict[str, Any] = {"temperature": 0.7, "scale": 1.5, "softcap": 6.0}

add_hard_cases(section, {"shaped": MAKERS["own"](**SHAPED)})
add_writes(section, {"log_probs": scored((3, 5, 12), 20)})


@section.check(MAKERS, DTYPES)
def accuracy(target: Target, make: Maker, dtype: torch.dtype) -> None:
    for options in ({}, {"temperature": 2.0, "scale": 0.5, "ignore_index": 3}, SHAPED):
        verify(target, make(**options).but(dtype=dtype))


@section.check(MAKERS, named(*DIFFERENTIABLE))
def one_output_has_a_gradient(target: Target, make: Maker, field: str) -> None:
    verify(target, make(fields=[field]).without("bias"))


@section.check(MAKERS, named("mean_logits", "is_top1", "log_sum_sq_probs"))
def statistics(target: Target, make: Maker, field: str) -> None:
    for options in ({}, {**SHAPED, "per_row": 30}):
        problem = make(fields=[field], **options)
        verify(target, problem, needs=(), passes=(FORWARD,))
        with expecting(target, problem, (FORWARD,)):
            out = problem.fused(as_leaves(problem.sample(target.device)))
        require(not out.requires_grad, f"{field} has a gradient")


@section.check(PRODUCTS, DTYPES)
def first_of_equals_is_top1(target: Target, vendor: bool, dtype: torch.dtype) -> None:
    """They lie in a row's ragged start, in one vector, in several, and in several chunks."""
    equals = [1, 2, 9, 10, 1100, 4099, 4100, 8000]
    problem = scored((4, 8), 8001, vendor, len(equals), ["is_top1"], chunk_classes=4099)
    problem = problem.but(dtype=dtype)
    tensors = problem.sample(target.device)
    tensors["x"].zero_()
    tensors[TARGET][:] = torch.tensor(equals)
    tensors["bias"][equals] = 9
    for at, first in enumerate(equals):
        with expecting(target, problem, (FORWARD,)):
            found = problem.fused(tensors)
        require(found.nonzero()[:, 1].tolist() == [at] * 4, f"class {first} is not the top")
        tensors["bias"][first] = 0


@section.check(MAKERS, named(torch.float32, torch.bfloat16))
def several_targets(target: Target, make: Maker, dtype: torch.dtype) -> None:
    """Some are ignored and some repeat, and there are more than a GPU's work-group has items."""
    for per_row in (1, 5, 300):
        problem = make(per_row=per_row, **SHAPED).but(dtype=dtype)
        tensors = problem.sample(target.device)
        tensors[TARGET][3] = -100
        verify(target, problem, tensors)


@section.check(PRODUCTS, DTYPES)
def long_rows(target: Target, vendor: bool, dtype: torch.dtype) -> None:
    """No two of them have the same alignment. A GPU gives each a work-group, or a part of one."""
    problem = scored((19, 8), 42_001, vendor, chunk_classes=33_001 if vendor else None)
    problem = problem.but(dtype=dtype)
    tensors = problem.sample(target.device)
    tensors[TARGET][:4] = torch.tensor([0, 33_000, 33_001, 42_000])
    verify(target, problem, tensors)


def _whole_logits(problem: Formula, device: str) -> Tensors:
    """No product rounds them, so that what is left is the softmax's error."""
    tensors = problem.sample(device)
    tensors["weight"] = tensors["weight"].sign() / 8
    return tensors | {name: tensors[name].round() for name in ("x", "bias")}


@section.check(MAKERS, named(*DIFFERENTIABLE), named(0, 40, 74))
def confident_target(target: Target, make: Maker, field: str, label: int) -> None:
    """Its probability rounds to 1, so PyTorch gives 0 in fp32 and sets no bar."""
    problem = make(fields=[field])
    tensors = _whole_logits(problem, target.device)
    tensors["bias"][label], tensors[TARGET][:] = 26, label
    tensors["grad"].abs_()
    exact = evaluate_exactly(problem.stock, tensors)
    require(0 < exact["out"].abs().max() < 1e-6, "the target is not confident")

    def reference(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor, **_: Any) -> LogProbs:
        args = LogProbsArgs(x, weight, bias, target, -100, 1.0, 0.0, 1.0, 0)
        return LogProbs(*LOG_PROBS.reference(args))

    fallback = problem.but(ours=partial(_side_by_side, reference, [field]))
    for results in (run(target, problem, tensors), evaluate(fallback.fused, tensors)):
        for name, result in results.items():
            error = float((in_fp64(result) - exact[name]).norm() / exact[name].norm())
            require(error < 1e-5, f"{name} has a relative error of {error:.3g}")


@section.check(MAKERS, named(torch.float32, torch.bfloat16), {"plain": {}, "shaped": SHAPED})
def bias_forbids_classes(
    target: Target, make: Maker, dtype: torch.dtype, options: dict[str, Any]
) -> None:
    """The whole first chunk among them."""
    problem = make(**options).but(dtype=dtype)
    for lowest in (-torch.inf, torch.finfo(dtype).min):
        tensors = problem.sample(target.device)
        tensors["bias"][:40] = tensors["bias"][70:] = lowest
        tensors[TARGET] = 40 + tensors[TARGET] % 30
        grad_bias = verify(target, problem, tensors)["grad_bias"]
        require(not grad_bias[:40].any(), "a forbidden class has a gradient")


@section.check(MAKERS)
def one_class_is_possible_or_none(target: Target, make: Maker) -> None:
    problem = make()
    tensors = problem.sample(target.device)
    tensors["bias"].fill_(-torch.inf)[50] = 3
    tensors[TARGET].fill_(50)
    for name, result in run(target, problem, tensors).items():
        require_identical(name, result, torch.zeros_like(result))

    tensors[TARGET].fill_(7)
    results = run(target, problem, tensors)
    require((results["out"][:, 0] == -torch.inf).all(), "an impossible target is possible")
    torch.testing.assert_close(results, evaluate(problem.stock, tensors))
    tensors["bias"][50] = -torch.inf
    require(run(target, problem, tensors)["out"].isnan().all(), "PyTorch's would be NaN")


@section.check(MAKERS)
def logits_far_from_zero(target: Target, make: Maker) -> None:
    for problem, shift in ((make(), -1e4), (make(), 1e4), (make(temperature=2.0**-6), 0)):
        tensors = _whole_logits(problem, target.device)
        verify(target, problem, {**tensors, "bias": tensors["bias"] + shift})


@section.check(MAKERS)
def targets_deep_in_the_cap(target: Target, make: Maker) -> None:
    """As with a tied output layer, where x is like its target's row of the weight."""
    problem = make(softcap=1.5, fields=["log_probs"]).without("bias")
    tensors = problem.sample(target.device)
    tensors["x"] = 6 * tensors["weight"][tensors[TARGET].clamp_(min=0)]
    verify(target, problem, tensors, slice_by_slice={"grad_x": 0})


@section.check(MAKERS, HALF_DTYPES)
def autocast(target: Target, make: Maker, dtype: torch.dtype) -> None:
    problem = make(**SHAPED)
    cast = torch.autocast(target.device_type, dtype)
    verify(target, problem, ours=cast(problem.fused), stock=cast(problem.stock))


@section.check(PRODUCTS)
def scaled_loss_keeps_small_probabilities(target: Target, vendor: bool) -> None:
    """As under GradScaler. Unscaled, nearly all of these logits' gradients are zero in fp16."""
    problem = scored((200, 8), 500, vendor, chunk_classes=128).but(dtype=torch.float16)
    tensors = problem.sample(target.device)
    tensors["bias"][4:] -= 8
    tensors[TARGET] = tensors[TARGET].clamp(max=3)
    tensors["grad"] = tensors["grad"].float() * 65536 / 200
    verify(target, problem, tensors, slice_by_slice={"grad_weight": 0})
    tensors["grad"][0] = torch.inf
    require(not run(target, problem, tensors)["grad_x"][0].isfinite().any(), "no overflow shows")


@section.check(MAKERS, named(0, 37))
def no_row_counts(target: Target, make: Maker, count: int) -> None:
    problem = make(fields=LogProbs._fields).with_batch(count)
    tensors = problem.sample(target.device)
    tensors[TARGET].fill_(-100)
    for name, result in run(target, problem, tensors).items():
        require_identical(name, result, torch.zeros_like(result))


@section.check(MAKERS, named(torch.nan, torch.inf))
def non_finite_stays_in_its_row(target: Target, make: Maker, value: float) -> None:
    problem = make()
    tensors = problem.sample(target.device)
    clean = run(target, problem, tensors)
    tensors["x"][0, 5] = value
    results = run(target, problem, tensors)
    for name in ("out", "grad_x"):
        require(not results[name][0].isfinite().any(), f"{name} hides {value}")
        require_identical(f"the other rows of {name}", results[name][1:], clean[name][1:])


@section.check(MAKERS)
def ignored_rows_are_not_read(target: Target, make: Maker) -> None:
    if target.device_type != "cpu":
        raise Skipped("a GPU multiplies them, since it would have to wait to pick them out")
    problem = make()
    tensors = problem.sample(target.device)
    clean = run(target, problem, tensors)
    tensors["x"][tensors[TARGET] == -100] = torch.nan
    require_same_results(run(target, problem, tensors), clean, "with NaN in the ignored rows")


@section.check(MAKERS, named(75, -1, 2**40))
def bad_label_is_named(target: Target, make: Maker, label: int) -> None:
    problem = make(per_row=3)
    tensors = problem.sample(target.device)
    tensors[TARGET][17, 2] = label
    with expecting(target, problem, (FORWARD,)):
        require_refused(problem, tensors, f"[{label}] at rows [17]", "0 to 74")


@section.check()
def mismatches_are_named(target: Target) -> None:
    problem = MAKERS["own"]()
    tensors = problem.sample(target.device)
    labels = tensors[TARGET]
    for bad in (labels[:5], labels.int(), labels[:, None][:, :0], labels[:, None, None]):
        require_refused(problem, {**tensors, TARGET: bad}, "target", str(list(bad.shape)))
    for name in ("temperature", "scale", "softcap"):
        for value in (0.0, -1.0, math.inf, math.nan):
            require_refused(MAKERS["own"](**{name: value}), tensors, name, str(value))
    require_refused(MAKERS["own"](chunk_classes=0), tensors, "chunk_classes", "0")
    require_refused(problem, {**tensors, "weight": tensors["weight"][:0]}, "weight", "[0, 21]")
    for name in ("weight", "bias"):
        require_refused(problem, {**tensors, name: tensors[name][..., :2]}, name, "2]")
        require_refused(problem, {**tensors, name: tensors[name].half()}, name, "float16")


@section.check()
def saved_by_the_reference(target: Target) -> None:
    """Backward may run a kernel after a forward pass that fell back."""
    problem = MAKERS["own"](per_row=2, **SHAPED)
    tensors = problem.sample(target.device)
    layer = tensors["x"], tensors["weight"], tensors["bias"]
    args = LogProbsArgs(*layer, tensors[TARGET].clamp(min=0), -100, 1.5, 6.0, 0.7, 32)
    with expecting(target, problem, (FORWARD,)):
        ours = LOG_PROBS.forward_op(*args, True)
    torch.testing.assert_close(ours, LOG_PROBS.reference_forward(args, True), rtol=1e-4, atol=1e-4)


@section.check(large=True)
def beyond_two_billion_logits(target: Target) -> None:
    """In one chunk. Half of the rows are the first of 42731 and half the last."""
    if target == Target("cpu", "sycl"):
        raise Skipped("SYCL's CPU device is too slow for the products of every row")
    problem = scored((8, 4), 50257, chunk_classes=50257).but(dtype=torch.bfloat16)
    ends = [*range(4), *range(42727, 42731)]

    def among_others(tensors: Tensors) -> Tensor:
        x, labels = tensors["x"].new_zeros(42731, 4), tensors[TARGET].new_full([42731], -100)
        x[ends], labels[ends] = tensors["x"], tensors[TARGET]
        return problem.fused({**tensors, "x": x, TARGET: labels})[ends]

    with _room(target):
        verify(target, problem, ours=among_others)
