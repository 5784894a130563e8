"""An operator that ends in a Chain, and its place in autograd.

These run in eager calls only. A compiler is shown the steps as PyTorch's own operators, which it
can fuse with their neighbours as well.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpufuse.ops.elementwise.chain import Chain, Operands
from xpufuse.ops.elementwise.steps import apply_steps
from xpufuse.runtime.backends import Backend
from xpufuse.runtime.choice import Choice, infer
from xpufuse.runtime.derivative import Derivative
from xpufuse.runtime.eligibility import any_requires_grad, wants_gradient
from xpufuse.runtime.gradients import Gradients, Needs, Tensors, pull_back
from xpufuse.runtime.layout import dense
from xpufuse.runtime.operator import Operator
from xpufuse.runtime.saving import with_copies, with_stand_ins
from xpufuse.runtime.verdicts.samples import Sampler


class ChainArgs(NamedTuple):
    x: Tensor
    head: Any  # The arguments of what makes the first value.
    chain: Any = None  # A product is chosen before it has one.
    operands: Operands = ()
    kept: Operands = ()  # The operands as backward finds them.


def why_not_worth_it(backend: Backend, x: Tensor, elements: int, passes_saved: int) -> str | None:
    if not passes_saved:
        return "there is nothing to fuse"
    return backend.plan("steps", x, x.dtype, elements, passes_saved)[1]


class Chained(Operator[ChainArgs]):
    """Its gradients are those of the head's tensors, and then one for each step."""

    # How many tensors the head starts with.
    head_tensors: int
    incidental = "float32_parameter_grads", "last_reader", "kept"
    # The operator that makes the first value. Without one, that value is the head's only tensor.
    producer: Operator[Any] | None = None

    def __init__(self) -> None:
        self.intermediates = int(self.producer is not None)
        self.apply = Derivative(self).apply

    def run(
        self, choice: Choice, args: ChainArgs, originals: Tensors = (), owns_x: bool = False
    ) -> Tensor:
        """`originals` get the gradients in place of the head's tensors.

        `owns_x` says that x is the result of an earlier kernel, which no caller has seen.
        """
        chain, head = args.chain, args.head
        args = args._replace(operands=chain.with_masks(args.operands))
        tensors = (*(originals or head[: self.head_tensors]), *args.operands)
        if chain.compares:
            with torch.no_grad():
                return infer(self, choice, args)[0]
        if not any_requires_grad(tensors):
            return infer(self, choice, args)[0]

        if self.producer and (borrowed := self.producer.borrowed(head)):
            head = self.producer.arguments(*with_copies(choice.backend, head, borrowed))
        elif not (self.producer or owns_x) and chain.borrows_value(args.x, args.operands[0]):
            head = with_copies(choice.backend, head, (0,))
        kept, borrowed = chain.kept(args.operands, wants_gradient(*head[: self.head_tensors]))
        kept = with_copies(choice.backend, kept, borrowed)
        out: Tensor = self.apply(tensors, args._replace(x=head[0], head=head, kept=kept), choice)[0]
        return out

    def sample(self, args: ChainArgs, draw: Sampler) -> ChainArgs:
        chain, producer = args.chain, self.producer
        draw.is_positive = chain.has_poles
        head = producer.sample(args.head, draw) if producer else (draw.like(args.x),)
        shape = producer.out_shape(head) if producer else head[0].shape  # type: ignore[attr-defined]
        frame = chain.frame._replace(shape=type(chain.frame.shape)(shape))
        operands = [
            draw.like(frame.outline_of_booleans(), shape)
            if link.name == "dropout"
            else draw.broadcast(operand, shape)
            for link, operand in zip(chain.links, args.operands, strict=True)
        ]
        links = [
            link if link.operand_shape is None else link._replace(operand_shape=operand.shape)
            for link, operand in zip(chain.links, operands, strict=True)
        ]
        chain = chain._replace(frame=frame, links=(*links,)).with_trained_operands()
        return ChainArgs(head[0], head, chain, operands, chain.kept(operands, True)[0])

    def trainable(self, args: ChainArgs) -> dict[str, Tensor | None]:
        head = self.producer.trainable(args.head) if self.producer else {"x": args.x}
        return head | {
            f"step {at}'s operand": operand if link.operand_shape is not None else None
            for at, (link, operand) in enumerate(zip(args.chain.links, args.operands, strict=True))
        }

    def extent(self, args: ChainArgs) -> int:
        return max(super().extent(args), math.prod(args.chain.frame.shape))

    def steadiness(self, args: ChainArgs) -> tuple[bool, bool]:
        chain: Chain = args.chain
        return chain.steadiness

    def reference(self, args: ChainArgs) -> Tensors:
        return self.reference_forward(args, False)[:1]

    def reference_forward(self, args: ChainArgs, training: bool) -> Tensors:
        z = self.producer.to_intermediates(args.head)[0] if self.producer else args.x
        out = dense(apply_steps(z, args.chain.steps(args.operands)), args.chain.frame.channels_last)
        return out, z if training and args.chain.saves_value else None

    def reference_backward(
        self, args: ChainArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        (grad,) = grads
        chain, count = args.chain, self.head_tensors
        # No derivative depends on a tensor that was not saved, so zeros stand in for it.
        kept = saved[0] if chain.saves_value else None, *args.operands
        shapes = grad.shape, *[link.operand_shape for link in chain.links]
        tensors = [
            grad.new_zeros(shape) if tensor is None and shape is not None else tensor
            for tensor, shape in zip(kept, shapes, strict=True)
        ]
        if chain.saves_output:
            grad = torch.ops.aten.threshold_backward(grad, saved[0], 0)

        def steps(z: Tensor, *operands: Tensor | None) -> Tensors:
            return (apply_steps(z, chain.steps(operands)[: -1 if chain.saves_output else None]),)

        with torch.autocast(grad.device.type, enabled=False):
            wanted = any(needs[:count]), *needs[count:]
            grad_z, *found = pull_back(steps, tensors, (grad,), wanted)
        return [*self.through_intermediates(args, (grad_z,), needs)[:count], *found]

    differentiate = reference_backward

    def through_intermediates(self, args: ChainArgs, grads: Tensors, needs: Needs) -> Gradients:
        """From the first value to the head's tensors."""
        if self.producer is not None:
            with torch.autocast(args.x.device.type, enabled=False):
                wanted = needs[: self.head_tensors]
                grads = (*self.producer.through_intermediates(args.head, grads, wanted),)
        return [*grads, *[None] * len(args.operands)]

    def to_save(self, args: ChainArgs, results: Tensors) -> Tensors:
        producer, head = self.producer, args.head[: self.head_tensors]
        head = with_stand_ins(head, producer.unread(args.head)) if producer else ()
        return results[0 if args.chain.saves_output else 1], *args.kept, *head

    def options(self, args: ChainArgs) -> tuple[Any, ...]:
        return args.chain, *args.head[self.head_tensors :]

    def restored(self, tensors: Tensors, options: Any, grads: Tensors) -> tuple[ChainArgs, Tensors]:
        (chain, *options), (saved, *rest) = options, tensors
        length, like = len(chain.links), next(each for each in grads if each is not None)
        head = self.producer.arguments(*rest[length:], *options) if self.producer else ()
        return ChainArgs(like, head, chain, rest[:length]), (saved,)
