"""Defines torch.ops.xpufuse.<name> and <name>_backward, with their fake and autograd rules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from xpufuse.ops.derivative import Derivative
from xpufuse.ops.operator import A, Operator

_library = torch.library.Library("xpufuse", "FRAGMENT")


def register_forward(operator: Operator[A], derivative: Derivative[A]) -> Any:
    """(*arguments, training) -> (out, saved), where `saved` is empty if backward needs nothing."""

    def as_results(out: Tensor, saved: Tensor | None) -> tuple[Tensor, Tensor]:
        return out, out.new_empty(0) if saved is None else saved

    def real(*values: Any) -> tuple[Tensor, Tensor]:
        args = operator.arguments(*values[:-1])
        # The arguments were cast before the call, and the fake rule promises their dtype.
        with torch._C._DisableAutocast():
            return as_results(*operator.forward(operator.choose(args), args, values[-1]))

    def fake(*values: Any) -> tuple[Tensor, Tensor]:
        args = operator.arguments(*values[:-1])
        return as_results(*operator.empty_results(None, args, values[-1]))

    def setup_context(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
        ctx.objection = None if inputs[-1] else "the forward pass was traced without gradients"
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        derivative.save(ctx, None, operator.arguments(*inputs[:-1]), *output)

    def differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        return *derivative.backward(ctx, grad, ctx.objection), *[None] * (len(ctx.options) + 1)

    parameters = (
        *operator.tensor_schema,
        "Tensor? residual",
        *operator.option_schema,
        "bool training",
    )
    op = _define(operator.name, parameters, "(Tensor, Tensor)", real, fake)
    torch.library.register_autograd(op, differentiate, setup_context=setup_context, lib=_library)
    return op


def register_backward(operator: Operator[A]) -> Any:
    """(grad, saved, *arguments but the residual, needs) -> the gradients that are needed."""
    count = len(operator.tensor_schema)

    def arguments(values: Sequence[Any]) -> A:
        return operator.arguments(*values[:count], None, *values[count:-1])

    def real(grad: Tensor, saved: Tensor | None, *values: Any) -> list[Tensor]:
        args = arguments(values)
        grads = operator.backward(operator.choose(args), args, saved, grad, values[-1])
        return [each for each in grads if each is not None]

    def fake(grad: Tensor, saved: Tensor | None, *values: Any) -> list[Tensor]:
        grads = operator.empty_gradients(None, arguments(values), values[-1])
        return [each for each in grads if each is not None]

    parameters = (
        "Tensor grad",
        "Tensor? saved",
        *operator.tensor_schema,
        *operator.option_schema,
        "bool[] needs",
    )
    return _define(f"{operator.name}_backward", parameters, "Tensor[]", real, fake)


def _define(
    name: str,
    parameters: Sequence[str],
    results: str,
    real: Callable[..., object],
    fake: Callable[..., object],
) -> Any:
    schema = f"{name}({', '.join(parameters)}) -> {results}"
    _library.define(schema, tags=(torch.Tag.needs_fixed_stride_order,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"xpufuse::{name}", fake, lib=_library)
    return getattr(torch.ops.xpufuse, name).default
