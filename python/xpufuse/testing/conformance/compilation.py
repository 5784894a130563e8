"""The operators as torch.compile, torch.export and torch.library see them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from xpufuse.runtime.torch_internals import TorchDispatchMode
from xpufuse.testing.conformance.cases import OPERATORS, PATHS
from xpufuse.testing.conformance.check import Section, Target, named, require
from xpufuse.testing.conformance.harness import (
    FORWARD,
    REFERENCE_BACKWARD,
    as_leaves,
    evaluate,
    expecting,
    verify,
)
from xpufuse.testing.conformance.problems import Function, Problem, Tensors

section = Section("compilation")


class _OurCalls(TorchDispatchMode):  # type: ignore[misc]
    """Collects what reaches torch.ops.xpufuse."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, tuple[Any, ...]]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "xpufuse":
            self.calls.append((func, args))
        return func(*args, **kwargs or {})


class _AsModule(torch.nn.Module):
    def __init__(self, problem: Problem) -> None:
        super().__init__()
        self.problem = problem

    def forward(self, tensors: Tensors) -> Tensor:
        return self.problem.fused(tensors)


@contextmanager
def freshly_compiled(function: Function, **options: Any) -> Iterator[Function]:
    # Every problem shares one code object, and would soon use up its allowance of recompilations.
    torch.compiler.reset()
    try:
        yield torch.compile(function, fullgraph=True, **options)
    finally:
        torch.compiler.reset()


@section.check(PATHS, slow=True)
def dynamic_shapes(target: Target, problem: Problem) -> None:
    from xpufuse.capture import dynamo

    with freshly_compiled(problem.fused, dynamic=True, backend="aot_eager") as compiled:
        verify(target, problem.with_batch(4), ours=compiled)
        with dynamo.configured({"error_on_recompile": True}):
            verify(target, problem.with_batch(13), ours=compiled)


@section.check(OPERATORS, slow=True)
def inductor(target: Target, problem: Problem) -> None:
    with freshly_compiled(problem.fused, dynamic=True) as compiled:
        for batch in (4, 13):
            verify(target, problem.with_batch(batch), ours=compiled)


@section.check(OPERATORS, named(None, "relu"), slow=True)
def bare_arguments(target: Target, problem: Problem, activation: str | None) -> None:
    problem = problem.but(activation=activation).without("bias", "shift", "residual")
    with freshly_compiled(problem.fused, backend="aot_eager") as compiled:
        verify(target, problem, ours=compiled, needs=("weight",))
        verify(target, problem, ours=compiled, needs=(), passes=(FORWARD,))


@section.check(OPERATORS, slow=True)
def autocast(target: Target, problem: Problem) -> None:
    tensors = {n: t.float() for n, t in problem.but(dtype=torch.bfloat16).sample("cpu").items()}
    tensors = {name: tensor.to(target.device) for name, tensor in tensors.items()}
    cast = torch.autocast(target.device_type, torch.bfloat16)
    with freshly_compiled(problem.fused, backend="aot_eager") as compiled:
        verify(target, problem, tensors, ours=cast(compiled), stock=cast(problem.stock))


@section.check(OPERATORS, slow=True)
def exported_for_inference_still_trains(target: Target, problem: Problem) -> None:
    example = as_leaves(problem.sample(target.device), ())
    module = torch.export.export(_AsModule(problem), (example,), strict=True).module()
    verify(target, problem, ours=module, passes=(FORWARD, REFERENCE_BACKWARD))


@section.check(PATHS, slow=True)
def opcheck(target: Target, problem: Problem) -> None:
    with expecting(target, problem), _OurCalls() as mode:
        evaluate(problem.fused, problem.sample(target.device))
    require(len(mode.calls) == 2, f"a dispatch mode saw {[op for op, _ in mode.calls]}")

    for (op, args), differentiable in zip(mode.calls, (True, False), strict=True):
        leaves = tuple(
            each.detach().requires_grad_(differentiable and each.requires_grad)
            if isinstance(each, Tensor)
            else each
            for each in args
        )
        with expecting(target, problem, None):
            torch.library.opcheck(op, leaves)
