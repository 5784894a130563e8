"""Defines torch.ops.xpufuse.<name> and <name>_backward, with their fake and autograd rules."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xpufuse.runtime import torch_internals
from xpufuse.runtime.choice import choose, run_backward, run_forward
from xpufuse.runtime.derivative import Derivative
from xpufuse.runtime.gradients import Gradients, Tensors
from xpufuse.runtime.operator import Operator
from xpufuse.runtime.plans import prepared
from xpufuse.runtime.revision import REVISION

_library = torch.library.Library("xpufuse", "FRAGMENT")

# A registered operator cannot return None. An empty tensor of this dtype stands for it.
_ABSENT = torch.int16

# The arguments' annotations in torch.library's notation.
_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    int | None: "SymInt?",
    Sequence[int]: "SymInt[]",
    float: "float",
    bool: "bool",
    Sequence[bool]: "bool[]",
    str: "str",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
}


def without_stand_ins(results: Iterable[Tensor]) -> Tensors:
    return tuple(None if each.dtype == _ABSENT else each for each in results)


def register_forward(operator: Operator[Any], derivative: Derivative) -> Any:
    """(*arguments, training) -> (*outputs, *saved)"""

    def as_results(x: Tensor, results: Tensors) -> Any:
        tensors = tuple(x.new_empty(0, dtype=_ABSENT) if each is None else each for each in results)
        return tensors if len(tensors) > 1 else tensors[0]

    @prepared
    def run(*values: Any) -> Any:
        args = operator.arguments(*values[:-1])
        choice = choose(operator, args, trains=values[-1])
        return as_results(args[0], run_forward(operator, choice, args, values[-1]))

    def real(*values: Any, revision: str = "") -> Any:
        # The arguments were cast before the call, and the fake rule promises their dtype.
        with torch_internals.no_autocast():
            return run(*values)

    def fake(*values: Any, revision: str = "") -> Any:
        args = operator.arguments(*values[:-1])
        return as_results(args[0], operator.empty_results(None, args, values[-1]))

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any, **_: Any) -> None:
        results = (output,) if isinstance(output, Tensor) else output
        objection = None if inputs[-1] else "the forward pass was traced without gradients"
        args, present = operator.arguments(*inputs[:-1]), without_stand_ins(results)
        unused = [
            each
            for at, each in enumerate(results)
            if at >= derivative.differentiable or present[at] is None
        ]
        # After an objection, backward starts again from the arguments.
        saved = (operator if objection else derivative).to_save(args, present)
        derivative.remember(ctx, objection, args, present, saved, (*unused,))

    parameters = *_parameters(operator), "bool training"
    results = ", ".join(["Tensor"] * (operator.outputs + operator.saved))
    op = _define(operator.name, parameters, f"({results})", real, fake)
    torch.library.register_autograd(
        op, derivative.backward, setup_context=setup_context, lib=_library
    )
    return partial(op, revision=REVISION)


def register_backward(operator: Operator[Any]) -> Any:
    """(*grads, *saved, *arguments, needs) -> the gradients that are needed."""
    first = operator.outputs + operator.saved

    @prepared
    def real(*values: Any, revision: str = "") -> list[Tensor]:
        args = operator.arguments(*values[first:-1])
        grads, saved = values[: operator.outputs], values[operator.outputs : first]
        choice = choose(operator, args, trains=True)
        return _distinct(run_backward(operator, choice, args, saved, grads, values[-1]))

    def fake(*values: Any, revision: str = "") -> list[Tensor]:
        args = operator.arguments(*values[first:-1])
        return _distinct(operator.empty_gradients(None, args, values[-1]))

    parameters = (
        *(f"Tensor? grad{at}" for at in range(operator.outputs)),
        *(f"Tensor? saved{at}" for at in range(operator.saved)),
        *_parameters(operator),
        "bool[] needs",
    )
    op = _define(f"{operator.name}_backward", parameters, "Tensor[]", real, fake)
    return partial(op, revision=REVISION)


def _parameters(operator: Operator[Any]) -> list[str]:
    return [f"{_TYPES[kind]} {name}" for name, kind in operator.arguments.__annotations__.items()]


def _distinct(grads: Gradients) -> list[Tensor]:
    """Two inputs may share a gradient, but two results of a registered operator may not."""
    found: list[Tensor] = []
    for grad in grads:
        if grad is not None:
            found.append(grad.clone() if any(grad is each for each in found) else grad)
    return found


def _define(
    name: str,
    parameters: Sequence[str],
    results: str,
    real: Callable[..., object],
    fake: Callable[..., object],
) -> Any:
    schema = f"{name}({', '.join(parameters)}, *, str revision='') -> {results}"
    _library.define(schema, tags=(torch.Tag.needs_fixed_stride_order,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"xpufuse::{name}", fake, lib=_library)
    return getattr(torch.ops.xpufuse, name).default
