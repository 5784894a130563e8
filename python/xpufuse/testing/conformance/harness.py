"""Runs a problem three ways (ours, PyTorch's, and PyTorch's in fp64), and proves what ran."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch

from xpufuse.recording import Call, record
from xpufuse.runtime.backends import Backend, backend_for
from xpufuse.testing.conformance.check import Target, require
from xpufuse.testing.conformance.problems import FIXED, Function, Problem, Tensors
from xpufuse.testing.conformance.rehearsal import rehearse
from xpufuse.testing.conformance.tolerance import (
    FP32_FLOOR,
    WINOGRAD_FLOOR,
    Results,
    Three,
    in_fp64,
    require_all_accurate,
    require_identical,
)

# The passes that a check can expect to see recorded.
FORWARD, BACKWARD = "forward", "backward"
REFERENCE_FORWARD, REFERENCE_BACKWARD = "reference forward", "reference backward"
BOTH = (FORWARD, BACKWARD)


def as_leaves(tensors: Tensors, needs: Collection[str] | None = None) -> Tensors:
    """The same memory, with gradients wanted for `needs`, or else for every argument."""
    return {
        name: tensor.detach().requires_grad_(
            not name.startswith(FIXED) if needs is None else name in needs
        )
        for name, tensor in tensors.items()
        if name != "grad"
    }


def evaluate(function: Function, tensors: Tensors, needs: Collection[str] | None = None) -> Tensors:
    """The output as "out", and gradients as "grad_x" and so on."""
    leaves = as_leaves(tensors, needs)
    out = function(leaves)
    wanted = {f"grad_{name}": leaf for name, leaf in leaves.items() if leaf.requires_grad}
    if not wanted:
        return {"out": out}
    grads = torch.autograd.grad(out, list(wanted.values()), tensors["grad"].to(out.dtype))
    return {"out": out.detach(), **dict(zip(wanted, grads, strict=True))}


def evaluate_warm(
    function: Function, tensors: Tensors, needs: Collection[str] | None = None
) -> Tensors:
    """As a training loop runs it: from plans that were made on other tensors."""
    rehearse(lambda others: evaluate(function, others, needs), tensors)
    return evaluate(function, tensors, needs)


def evaluate_exactly(
    function: Function, tensors: Tensors, needs: Collection[str] | None = None
) -> Tensors:
    wide = {n: in_fp64(t) if t.is_floating_point() else t.cpu() for n, t in tensors.items()}
    return evaluate(function, wide, needs)


@contextmanager
def expecting(
    target: Target, problem: Problem, passes: Sequence[str] | None = BOTH
) -> Iterator[list[Call]]:
    """Requires the block to run exactly these passes, or with None any number of kernels."""
    with fused_kernel_set_aside(target, problem), record() as calls:
        yield calls

    story = "; ".join(map(str, calls)) or "nothing"
    seen = []
    for call in calls:
        direction = {problem.operator: FORWARD, f"{problem.operator}_backward": BACKWARD}
        if call.implementation == "reference":
            seen.append(f"reference {direction.get(call.operator)}")
            continue
        require(call.backend == target.backend, f"expected {target.backend} but ran {story}")
        require("fused" in call.declined or not problem.vendor, f"expected the vendor: {story}")
        seen.append(direction.get(call.operator, call.operator))
    if passes is None:
        require(seen and set(seen) <= set(BOTH), f"expected only kernels but ran {story}")
    else:
        require(seen == list(passes), f"expected {', '.join(passes)} but ran {story}")


def run(target: Target, problem: Problem, tensors: Tensors) -> Tensors:
    """Both passes, on the target's kernels."""
    with expecting(target, problem):
        return evaluate_warm(problem.fused, tensors)


def verify(
    target: Target,
    problem: Problem,
    tensors: Tensors | None = None,
    *,
    ours: Function | None = None,
    stock: Function | None = None,
    needs: Collection[str] | None = None,
    passes: Sequence[str] = BOTH,
    slice_by_slice: Mapping[str, int] | None = None,
    others: Sequence[Tensors] = (),
) -> Tensors:
    """Holds the output and every gradient to the accuracy rule, and returns them.

    `ours` and `stock` replace the problem's own calls. `slice_by_slice` gives, for a result, a
    dimension along which small slices count as much as large ones. `others` are more samples, for
    a result that has too few independent errors to measure.
    """
    tensors = tensors or problem.sample(target.device)
    ours, stock = ours or problem.fused, stock or problem.stock
    calls: list[Call] = []

    @contextmanager
    def watch() -> Iterator[None]:
        with expecting(target, problem, passes) as seen:
            yield
        calls.extend(seen)

    results, *more = (
        three_ways(problem, each, ours, stock, needs, watch()) for each in (tensors, *others)
    )
    evened = {
        n: _with_even_slices(results[n], dim)
        for n, dim in (slice_by_slice or {}).items()
        if n in results
    }
    require_all_accurate(results | evened, floor_for(calls), more)
    return {name: three[0] for name, three in results.items()}


def three_ways(
    problem: Problem,
    tensors: Tensors,
    ours: Function,
    stock: Function,
    needs: Collection[str] | None,
    watch: AbstractContextManager[object],
) -> Results:
    """Ours runs inside `watch`, and must leave the tensors as they are."""
    originals = {name: tensor.clone() for name, tensor in tensors.items()}
    with watch:
        results = evaluate_warm(ours, tensors, needs)
    for name, original in originals.items():
        require_identical(f"{name}, which is only to be read,", tensors[name], original)

    # PyTorch's channels-last norm is the less accurate one, and would lower the bar. Its
    # channels-last 1×1 convolution can corrupt memory.
    is_1x1 = problem.operator.startswith("conv") and set(problem.shapes["weight"][2:]) == {1}
    if problem.operator.endswith("_norm") or is_1x1:
        tensors = {n: t.clone(memory_format=torch.contiguous_format) for n, t in tensors.items()}
    theirs, exact = evaluate(stock, tensors, needs), evaluate_exactly(stock, tensors, needs)
    return {name: (result, theirs[name], exact[name]) for name, result in results.items()}


def floor_for(calls: Sequence[Call]) -> float:
    winograd = any(call.implementation == "winograd" for call in calls)
    return WINOGRAD_FLOOR if winograd else FP32_FLOOR


def require_same_results(actual: Tensors, expected: Tensors, when: str) -> None:
    for name, result in actual.items():
        require_identical(f"{name} {when}", result, expected[name])


def _with_even_slices(results: Three, dim: int) -> Three:
    """Scales by powers of two, which round nothing, until the last one's slices are of a size."""
    exact = results[-1]
    peaks = exact.abs().amax([each for each in range(exact.dim()) if each != dim], keepdim=True)
    scales = torch.exp2(-peaks.log2().round())
    ours, stock, exact = (each * scales.to(each.dtype).to(each.device) for each in results)
    return ours, stock, exact


@contextmanager
def fused_kernel_set_aside(target: Target, problem: Problem) -> Iterator[None]:
    backend = backend_for(target.device_type)
    if not problem.vendor or not isinstance(backend, Backend):
        yield
        return
    with record() as calls:
        problem.fused(problem.sample(target.device))
        # 16-bit products may have another kernel.
        with torch.autocast(target.device_type, torch.bfloat16):
            problem.fused(problem.sample(target.device))
    retired = backend.retired
    fused = {(call.operator, call.implementation) for call in calls if "fused" not in call.declined}
    backend.retired = retired | fused
    try:
        yield
    finally:
        backend.retired = retired
