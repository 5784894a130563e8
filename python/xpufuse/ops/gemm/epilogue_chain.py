"""`then=` for a product: the steps take the place of its activation and its residual."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xpufuse.ops.arguments import check_addable, replaced
from xpufuse.ops.elementwise.chain import Chain, Operands, fit
from xpufuse.ops.elementwise.chained import ChainArgs, Chained, why_not_worth_it
from xpufuse.ops.elementwise.frame import Frame
from xpufuse.ops.elementwise.pointwise import finish
from xpufuse.ops.elementwise.steps import Step, Steps, absorb
from xpufuse.ops.gemm.product import Product, StepsAsActivation
from xpufuse.ops.residual import route_with_residual
from xpufuse.runtime.backends import Backend, Plan
from xpufuse.runtime.choice import choose
from xpufuse.runtime.eligibility import why_not_eager
from xpufuse.runtime.flop_marks import marked
from xpufuse.runtime.gradients import Gradients, Needs, Tensors
from xpufuse.runtime.operator import Implementation
from xpufuse.switches import switches


class EpilogueChain(Chained):
    """Calls a product, with as many of the steps after it as its epilogue takes."""

    head_tensors = 3

    def __init__(self, product: Product[Any]) -> None:
        self.name, self.producer, self.product = product.name, product, product
        super().__init__()

    @property
    def implementations(self) -> Sequence[Implementation[ChainArgs]]:
        return [_with_chain(self.product, each) for each in self.product.implementations]

    def __call__(
        self,
        args: Any,
        then: Steps,
        shape: Sequence[int],
        objection: str | None = None,
        originals: Tensors = (),
    ) -> Tensor:
        """As route_with_residual(), and then the steps, which have been checked."""
        activation, residual, rest = absorb(args.activation, args.residual, then, shape)
        plain = replaced(args, activation=activation or "none", residual=residual)
        if rest and not (torch.compiler.is_compiling() or objection or why_not_eager(args[:3])):
            if args.residual is not None:
                check_addable(self.name, "residual", args.residual, args.x, shape)
            steps, head = _as_steps(plain, rest), args._replace(activation="none", residual=None)
            choice = choose(self, ChainArgs(args.x, head), tries=False)
            chain, operands = self._fit(choice.backend, head, steps, shape)
            is_longer = len(operands) > len(steps) - len(rest)
            if is_longer:  # A trial needs the chain.
                choice = choose(self, ChainArgs(args.x, head, chain, operands))
            if is_longer and choice.implementation is not None:
                head = self.product.for_originals(head, originals) if originals else head
                chained = ChainArgs(args.x, head, chain, operands)
                (out,) = marked(self.name, head, lambda: (self.run(choice, chained, originals),))
                return finish(self.name, out, steps[len(operands) :])
        out = route_with_residual(self.product, plain, shape, objection, originals)
        return finish(self.name, out, rest)

    def _fit(
        self, backend: Backend | None, args: Any, steps: Steps, shape: Sequence[int]
    ) -> tuple[Chain | None, Operands]:
        x, elements = args.x, math.prod(shape)
        if backend is None or not elements:
            return None, ()
        if why_not_worth_it(backend, x, elements, len(steps)) and not switches.force_kernels:
            return None, ()
        layout, roles = self.product.layouts(args)[0], self.product.roles(len(shape))
        return fit(Frame(shape, layout, roles, x.dtype, x.device), steps, x)


def _with_chain(product: Product[Any], plain: Implementation[Any]) -> Implementation[ChainArgs]:
    """One of a product's implementations, with the chain as its epilogue."""

    def plan(backend: Backend, args: ChainArgs) -> Plan:
        return plain.plan(backend, args.head._replace(activation=StepsAsActivation()))

    def forward(backend: Backend, args: ChainArgs, training: bool) -> Tensors:
        chain, steps = args.chain, StepsAsActivation()
        steps.fields = chain.epilogue(product.by_channel, args.operands)
        training = training and chain.saves_value
        out, saved = plain.forward(backend, args.head._replace(activation=steps), training)
        return steps.fields["truths"] if chain.compares else out, saved

    def backward(
        backend: Backend, args: ChainArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        grad_bias = product.empty_gradient(None, args.head, 2) if needs[2] else None
        grad_z, of_operands = args.chain.backward(
            backend, product.by_channel, args.operands, saved[0], grads[0], grad_bias, needs[3:]
        )
        factors: Gradients = [None, None]
        if needs[0] or needs[1]:
            factors = plain.backward(backend, args.head, (None,), (grad_z,), (*needs[:2], False))
        return [*factors[:2], grad_bias, *of_operands]

    return Implementation(plain.name, plan, forward, backward)


def _as_steps(args: Any, rest: Steps) -> list[Step]:
    steps: list[Step] = [] if args.activation == "none" else [(args.activation,)]
    return [*steps, *rest] if args.residual is None else [*steps, ("add", args.residual), *rest]
