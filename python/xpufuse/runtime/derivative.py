"""Joins an operator to autograd: what forward saves, and which backward pass runs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xpufuse.runtime import torch_internals
from xpufuse.runtime.choice import Choice, decline_all, run_backward, run_forward
from xpufuse.runtime.eligibility import is_lazy, is_observed, why_not_plain, why_transformed
from xpufuse.runtime.gradients import Gradients, Needs, Tensors, added, spread
from xpufuse.runtime.operator import Operator
from xpufuse.runtime.plans import prepared
from xpufuse.runtime.recorder import each_time, nesting, setting
from xpufuse.runtime.saving import with_stand_ins

# A registered operator's backward chooses when it runs. In a choice's place it may have an
# objection, after which only the reference will do.
Chosen = Choice | str | None


class Derivative:
    """An autograd.Function, which returns the outputs and the intermediate values."""

    def __init__(self, operator: Operator[Any]) -> None:
        self.operator = operator
        self.differentiable = operator.outputs + operator.intermediates
        methods = {"forward": staticmethod(_forward), "backward": staticmethod(self.backward)}
        function = type(f"xpufuse::{operator.name}", (torch.autograd.Function,), methods)
        # Function.apply's Python half serves only torch.func, whose calls never get this far.
        base: Any = super(torch.autograd.Function, function)
        self._apply: Callable[..., Tensors] = base.apply
        self._prepared = prepared(self._gradients)

    def apply(self, tensors: Tensors, args: Any, choice: Choice) -> Tensors:
        """`tensors` get the gradients."""
        return nesting(self._apply, tensors, partial(self._run, args, choice))

    def _run(self, args: Any, choice: Choice, ctx: Any) -> Tensors:
        operator, needs = self.operator, ctx.needs_input_grad[:-1]
        training = any(needs[: len(needs) - operator.adds_residual])
        results = run_forward(operator, choice, args, training)
        saved = self.to_save(args, results) if training else ()
        # Backward finds its plans by the rest of the choice, which is plain data.
        self.remember(ctx, choice._replace(implementation=None), args, results, saved)
        return results[: self.differentiable]

    def to_save(self, args: Any, results: Tensors) -> Tensors:
        tensors = self.operator.to_save(args, results)
        return (*with_stand_ins(tensors, self.operator.unread(args)),)

    def remember(
        self,
        ctx: Any,
        chosen: Chosen,
        args: Any,
        results: Tensors,
        saved: Tensors,
        unused: Tensors = (),
    ) -> None:
        constant = [results[at] for at in self.operator.constant_outputs(ctx.needs_input_grad)]
        unused = *unused, *(each for each in constant if each is not None)
        # Like PyTorch's sum, a call that keeps nothing can run backward without retain_graph.
        nothing = saved if all(each is None for each in saved) else None
        _remember(ctx, chosen, self.operator.options(args), saved, nothing, unused)

    def backward(self, ctx: Any, *arrived: Tensor | None) -> Tensors:
        """Of both kinds of call. After their tensors come _run(), or the options and `training`."""
        is_eager, arrived = isinstance(ctx.chosen, Choice), arrived[: self.differentiable]
        needs = ctx.needs_input_grad[: -1 if is_eager else self.operator.tensors]
        saved = ()
        # Autograd objects to freed or overwritten tensors only if they are asked for.
        if (is_eager and arrived[0] is not None) or self._without_saved(needs, arrived) is None:
            saved = ctx.saved_tensors if ctx.nothing_saved is None else ctx.nothing_saved
        gradients = self._prepared if is_eager and not torch.is_grad_enabled() else self._gradients
        found = gradients(ctx.chosen, ctx.options, needs, saved, arrived)
        return *found, *[None] * (1 if is_eager else len(ctx.options) + 1)

    def _needed(self, needs: Needs, arrived: Tensors) -> Needs:
        """Backward has no use for a residual that was added last."""
        operator = self.operator
        needs = needs[: len(needs) - operator.adds_residual]
        return operator.needed(needs, arrived[: operator.outputs])

    def _without_saved(self, needs: Needs, arrived: Tensors) -> Gradients | None:
        needs = self._needed(needs, arrived)
        found = self.operator.passed_on(needs, arrived[: self.operator.outputs])
        if found is None and (all(each is None for each in arrived) or not any(needs)):
            return [None] * len(needs)
        return found

    def _gradients(
        self, chosen: Chosen, options: Any, wanted: Needs, tensors: Tensors, arrived: Tensors
    ) -> Gradients:
        """One for each tensor, the residual included."""
        operator, found = self.operator, self._without_saved(wanted, arrived)
        grads, of_intermediates = arrived[: operator.outputs], arrived[operator.outputs :]
        if found is None:
            needs = self._needed(wanted, arrived)
            args, saved = operator.restored(tensors, options, arrived)
            found = [None] * len(needs)
            if any(each is not None for each in grads):
                found = self._of_inputs(chosen, args, saved, grads, needs)
            # Only a second derivative sends a gradient to an intermediate value.
            if any(each is not None for each in of_intermediates):
                with torch.autocast(args[0].device.type, enabled=False):
                    second = operator.through_intermediates(args, of_intermediates, needs)
                found = added(found, second)
        return [*found, grads[0] if wanted[-1] else None] if operator.adds_residual else found

    def _of_inputs(
        self, chosen: Chosen, args: Any, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        operator, given = self.operator, [each for each in grads if each is not None]
        objection = chosen if isinstance(chosen, str) else None
        if torch.is_grad_enabled():
            objection = "the backward pass is itself differentiated"
        objection = objection or why_transformed()
        if not objection and (chosen is None or is_observed() or is_lazy(given)):
            if hasattr(operator, "backward_op"):
                return spread(operator.backward_op(*grads, *saved, *args, needs), needs)
            objection = "the backward pass is being traced" if is_observed() else _NOT_PLAIN
        if why_not_plain(given) or not all(map(torch_internals.has_storage, given)):
            objection = objection or _NOT_PLAIN

        if isinstance(chosen, Choice) and not objection:
            is_last = not setting(torch_internals.retains_graph)
            args = operator.for_last_backward(args) if is_last else args
            return run_backward(operator, chosen, args, saved, grads, needs)
        decline_all(operator, objection or "").announce(f"{operator.name}_backward")
        with torch.autocast(given[0].device.type, enabled=False):
            return operator.differentiate(args, saved, grads, needs)


_NOT_PLAIN = "the gradient is not plain"


def _forward(ctx: Any, *inputs: Any) -> Any:
    """The last input does the work: it is Derivative._run(), or that part of a plan."""
    return inputs[-1](ctx)


@each_time
def _remember(
    ctx: Any, chosen: Chosen, options: Any, saved: Tensors, nothing: Tensors | None, unused: Tensors
) -> None:
    ctx.chosen, ctx.options, ctx.nothing_saved = chosen, options, nothing
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*saved)
    if unused:
        ctx.mark_non_differentiable(*unused)
