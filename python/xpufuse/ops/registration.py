"""Joins an Operator to autograd and to torch.library.

An eager call goes straight to its implementation through an autograd.Function, which spares it two
trips through the dispatcher. A call that something observes (torch.compile, a dispatch mode) goes
through torch.ops.xpufuse.<name> and <name>_backward, which choose when they run.
"""

from collections.abc import Sequence
from typing import Any, Generic

import torch
from torch import Tensor

from xpufuse import recording
from xpufuse.backends import LOADERS
from xpufuse.ops.arguments import check_addable
from xpufuse.ops.eligibility import is_lazy, is_observed, why_not_plain, why_transformed
from xpufuse.ops.operator import A, Choice, Gradients, Operator

_library = torch.library.Library("xpufuse", "FRAGMENT")


class Registered(Generic[A]):
    """Calls an operator on arguments that have been checked."""

    def __init__(self, operator: Operator[A]) -> None:
        self.operator = operator
        self.inputs = len(operator.tensor_schema)  # Not counting the residual.
        self.forward_op, self.backward_op = self._define()
        self.function: Any = type(
            f"xpufuse::{operator.name}",
            (torch.autograd.Function,),
            {
                "forward": staticmethod(self._eager_forward),
                "backward": staticmethod(self._eager_backward),
            },
        )

    def __call__(self, args: A, shape: Sequence[int], objection: str | None = None) -> Tensor:
        """`shape` is the output's, and `objection` a reason why only the reference will do."""
        x, residual = args.x, args.residual
        if residual is not None and (
            residual.shape != shape or residual.dtype != x.dtype or residual.device != x.device
        ):
            # PyTorch does the broadcasting and the type promotion.
            check_addable(self.operator.name, "residual", residual, x, shape)
            return self(args._replace(residual=None), shape, objection) + residual

        tensors = args[: self.inputs + 1]
        objection = objection or why_not_plain(tensors) or why_transformed()
        if objection:
            return self.run_reference(args, objection)
        if is_observed() or is_lazy(tensors):
            if x.device.type not in LOADERS:
                return self.operator.reference(args)
            out: Tensor = self.forward_op(*args[:], _any_requires_grad(tensors[:-1]))[0]
            return out

        choice = self.operator.choose(args)
        if choice.implementation is None:
            choice.announce(self.operator.name)
            return self.operator.reference(args)
        if not _any_requires_grad(tensors):
            return self.operator.forward(choice, args, False)[0]
        out = self.function.apply(*tensors, args, choice)
        return out

    def run_reference(self, args: A, reason: str) -> Tensor:
        if not torch.compiler.is_compiling() and recording.listeners:
            self.operator.decline_all(reason).announce(self.operator.name)
        return self.operator.reference(args)

    def _eager_forward(self, ctx: Any, *inputs: Any) -> Tensor:
        args, ctx.choice = inputs[-2:]
        training = any(ctx.needs_input_grad[: self.inputs])
        out, saved = self.operator.forward(ctx.choice, args, training)
        self._save(ctx, args, out, saved)
        return out

    def _eager_backward(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *self._backward(ctx, grad), None, None

    def _save(self, ctx: Any, args: A, out: Tensor, saved: Tensor | None) -> None:
        ctx.options = args[self.inputs + 1 :]
        ctx.save_for_backward(
            *args[: self.inputs], out if self.operator.saves_output(args) else saved
        )

    def _backward(self, ctx: Any, grad: Tensor) -> Gradients:
        needs = ctx.needs_input_grad[: self.inputs]
        grad_residual = grad if ctx.needs_input_grad[self.inputs] else None
        if not any(needs):
            return [*[None] * self.inputs, grad_residual]
        *inputs, saved = ctx.saved_tensors
        args = self.operator.arguments(*inputs, None, *ctx.options)

        if torch.is_grad_enabled() or why_transformed():
            grads = self._differentiate_reference(args, grad, needs)
        elif ctx.choice is None or is_observed() or grad.is_neg() or grad._is_zerotensor():
            needed = iter(self.backward_op(grad, saved, *inputs, *ctx.options, needs))
            grads = [next(needed) if need else None for need in needs]
        elif why_not_plain((grad,)) or not torch._C._has_storage(grad):
            grads = self._differentiate_reference(args, grad, needs)
        else:
            grads = self.operator.backward(ctx.choice, args, saved, grad, needs)
        return [*grads, grad_residual]

    def _differentiate_reference(self, args: A, grad: Tensor, needs: Sequence[bool]) -> Gradients:
        reason = "the backward pass is itself differentiated or transformed"
        self.operator.decline_all(reason).announce(f"{self.operator.name}_backward")
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(args.x.device.type, enabled=False):
            # Views keep the arguments distinct when one of them was computed from another.
            inputs = [None if each is None else each.view_as(each) for each in args[: self.inputs]]
            out = self.operator.reference(self.operator.arguments(*inputs, *args[self.inputs :]))
        wanted: list[Any] = [each for each, need in zip(inputs, needs, strict=True) if need]
        needed = iter(torch.autograd.grad(out, wanted, grad, create_graph=create_graph))
        return [next(needed) if need else None for need in needs]

    def _define(self) -> tuple[Any, Any]:
        operator, count = self.operator, self.inputs
        name, backward_name = operator.name, f"{operator.name}_backward"
        tensors, options = ", ".join(operator.tensor_schema), ", ".join(operator.option_schema)
        tags = (torch.Tag.needs_fixed_stride_order,)
        _library.define(
            f"{name}({tensors}, Tensor? residual, {options}, bool training) -> (Tensor, Tensor)",
            tags=tags,
        )
        _library.define(
            f"{backward_name}(Tensor grad, Tensor? saved, {tensors}, {options}, bool[] needs) -> Tensor[]",
            tags=tags,
        )

        def as_results(out: Tensor, saved: Tensor | None) -> tuple[Tensor, Tensor]:
            return out, out.new_empty(0) if saved is None else saved

        def without_residual(values: Sequence[Any]) -> A:
            return operator.arguments(*values[:count], None, *values[count:-1])

        def forward(*values: Any) -> tuple[Tensor, Tensor]:
            args = operator.arguments(*values[:-1])
            return as_results(*operator.forward(operator.choose(args), args, values[-1]))

        def fake_forward(*values: Any) -> tuple[Tensor, Tensor]:
            return as_results(
                *operator.empty_results(None, operator.arguments(*values[:-1]), values[-1])
            )

        def backward(grad: Tensor, saved: Tensor | None, *values: Any) -> list[Tensor]:
            args = without_residual(values)
            grads = operator.backward(operator.choose(args), args, saved, grad, values[-1])
            return [each for each in grads if each is not None]

        def fake_backward(grad: Tensor, saved: Tensor | None, *values: Any) -> list[Tensor]:
            grads = operator.empty_gradients(None, without_residual(values), values[-1])
            return [each for each in grads if each is not None]

        def setup_context(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
            ctx.choice = None
            ctx.mark_non_differentiable(output[1])
            ctx.set_materialize_grads(False)
            self._save(ctx, operator.arguments(*inputs[:-1]), *output)

        def differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
            grads = [None] * (count + 1) if grad is None else self._backward(ctx, grad)
            return *grads, *[None] * (len(ctx.options) + 1)

        for op, real, fake in (
            (name, forward, fake_forward),
            (backward_name, backward, fake_backward),
        ):
            _library.impl(op, real, "CompositeExplicitAutograd")
            torch.library.register_fake(f"xpufuse::{op}", fake, lib=_library)
        torch.library.register_autograd(
            f"xpufuse::{name}", differentiate, setup_context=setup_context, lib=_library
        )
        namespace = torch.ops.xpufuse
        return getattr(namespace, name).default, getattr(namespace, backward_name).default


def _any_requires_grad(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
