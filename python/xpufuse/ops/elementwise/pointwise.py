"""A chain of steps on its own, or after an operator whose kernel does not take it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from xpufuse.ops.elementwise.chain import fit
from xpufuse.ops.elementwise.chained import ChainArgs, Chained, why_not_worth_it
from xpufuse.ops.elementwise.frame import frame_for
from xpufuse.ops.elementwise.steps import MOST_STEPS, Steps, absorb, apply_steps, checked_steps
from xpufuse.runtime.backends import Backend, Plan
from xpufuse.runtime.choice import announce_declined, choose, decline_all
from xpufuse.runtime.eligibility import why_not_eager
from xpufuse.runtime.gradients import Gradients, Needs, Tensors
from xpufuse.runtime.layout import empty_like
from xpufuse.runtime.plans import prepared


@prepared
def pointwise(x: Tensor, steps: Steps) -> Tensor:
    """x after each step in turn, as in pointwise(x, [("mul", gate), ("add", 1), ("relu",)])."""
    return finish("pointwise", x, checked_steps("pointwise", steps), owns_value=False)


def followed_by(
    operator: str,
    produce: Callable[..., Tensor],
    shape: Sequence[int],
    activation: str | None,
    residual: Tensor | None,
    then: Steps,
) -> Tensor:
    """`then=` for any `produce(activation=, residual=)` whose output has that shape."""
    activation, residual, then = absorb(activation, residual, checked_steps(operator, then), shape)
    return finish(operator, produce(activation=activation, residual=residual), then)


def finish(operator: str, value: Tensor, steps: Steps, owns_value: bool = True) -> Tensor:
    """Runs checked steps in as few kernels as take them, and those that none takes in PyTorch.

    `owns_value` says that it is an operator's result, which no caller has seen.
    """
    while steps and not torch.compiler.is_compiling():
        if objection := why_not_eager((value,)):
            announce_declined(POINTWISE, objection)
            break
        value, taken = _start(operator, value, steps, owns_value)
        steps, owns_value = steps[taken:], True
    return apply_steps(value, steps, operator)


def _start(operator: str, x: Tensor, steps: Steps, owns_x: bool) -> tuple[Tensor, int]:
    """The value after some of the steps, and how many."""
    frame = frame_for(x, steps[:MOST_STEPS]) if x.numel() else None
    chain, operands = fit(frame, steps, x) if frame else (None, ())
    args, taken = ChainArgs(x, (x,), chain, operands), max(len(operands), 1)
    unfit = f"{steps[0][0]} has a layout, dtype or number that the kernel does not take"
    choice = decline_all(POINTWISE, unfit) if chain is None else choose(POINTWISE, args)
    if choice.implementation is None:
        choice.announce(POINTWISE.name)
        return apply_steps(x, steps[:taken], operator), taken
    return POINTWISE.run(choice, args, (), owns_x), taken


class Pointwise(Chained):
    name = "pointwise"
    head_tensors = 1

    def plan(self, backend: Backend, args: ChainArgs) -> Plan:
        return "fused", why_not_worth_it(backend, args.x, args.x.numel(), len(args.operands) - 1)

    def forward(self, backend: Backend, args: ChainArgs, training: bool) -> Tensors:
        x, chain, frame = args.x, args.chain, args.chain.frame
        # A comparison leaves `out` alone.
        out = x if chain.compares else empty_like(backend, x, frame.channels_last)
        epilogue = chain.epilogue(frame.view, args.operands)
        backend.on(x).epilogue_forward(frame.view(x), epilogue, frame.view(out))
        saved = x if training and chain.saves_value else None
        return epilogue["truths"] if chain.compares else out, saved

    def backward(
        self, backend: Backend, args: ChainArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        grad_x, found = args.chain.backward(
            backend, args.chain.frame.view, args.operands, saved[0], grads[0], None, needs[1:]
        )
        return [grad_x if needs[0] else None, *found]


POINTWISE = Pointwise()
