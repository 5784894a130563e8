"""activation(a @ b) + residual"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.ops import arguments
from xpufuse.ops.elementwise.pointwise import finish
from xpufuse.ops.elementwise.steps import Steps, checked_steps
from xpufuse.ops.gemm.epilogue_chain import EpilogueChain
from xpufuse.ops.gemm.linear import LINEAR, LinearArgs, linear
from xpufuse.ops.gemm.product import Product
from xpufuse.runtime.autocast import autocast_all, autocast_dtype
from xpufuse.runtime.backends import Backend
from xpufuse.runtime.choice import choose
from xpufuse.runtime.dispatch import register, run_reference
from xpufuse.runtime.eligibility import is_observed, why_not_plain, why_transformed
from xpufuse.runtime.gradients import Gradients, Needs
from xpufuse.runtime.layout import can_merge
from xpufuse.runtime.operator import Implementation
from xpufuse.runtime.plans import prepared
from xpufuse.runtime.verdicts.samples import Sampler


@prepared
def matmul(
    a: Tensor,
    b: Tensor,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    then: Steps = (),
) -> Tensor:
    """activation(a @ b) + residual, and then each step. With a matrix as b, it is `linear`."""
    name = arguments.activation_name("matmul", activation)
    then = checked_steps("matmul", then)
    is_vector = a.dim() < 2 or b.dim() < 2
    if objection := why_not_plain((a, b)) or ("a or b is a vector" if is_vector else None):
        (out,) = run_reference(MATMUL, LinearArgs(a, b, None, residual, name), objection)
        return finish("matmul", out, then)

    shape = _out_shape(a.shape, b.shape)
    dtypes = (b.dtype,) if autocast_dtype(a) else None
    arguments.check_matches("matmul", "b", b, a, dtypes=dtypes, x_name="a")
    if b.dim() == 2 and (then or not _linear_declines(a, b, residual, name)):
        return linear(a, b.t(), activation=activation, residual=residual, then=then)
    a, b = autocast_all(a, b)
    return _matmul(LinearArgs(a, b, None, residual, name), then, shape)


def _linear_declines(a: Tensor, b: Tensor, residual: Tensor | None, activation: str) -> bool:
    """Then PyTorch is best given b as it is, and not transposed twice."""
    if is_observed() or why_transformed():
        return False
    x, weight = autocast_all(a, b.t())
    return choose(LINEAR, LinearArgs(x, weight, None, residual, activation)).implementation is None


def _out_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    batch = arguments.broadcast(a[:-2], b[:-2])
    if a[-1] == b[-2] and batch is not None:
        return *batch, a[-2], b[-1]
    problem = f"a has {a[-1]} columns but b has {b[-2]} rows"
    problem = "the batches do not broadcast" if a[-1] == b[-2] else problem
    raise ArgumentError(f"matmul: {problem} (a is {list(a)}, b is {list(b)})")


class Matmul(Product[LinearArgs]):
    name = "matmul"
    arguments = LinearArgs

    @property
    def implementations(self) -> Sequence[Implementation[LinearArgs]]:
        return (self.vendor,)

    def out_shape(self, args: LinearArgs) -> Sequence[int]:
        return _out_shape(args.x.shape, args.weight.shape)

    def sample_factors(self, args: LinearArgs, draw: Sampler) -> LinearArgs:
        terms = max(draw.size(args.x.shape[-1]), 1)
        scale = 1 / terms if draw.is_positive else terms**-0.5
        return args._replace(x=draw.like(args.x), weight=draw.like(args.weight, scale=scale))

    def borrowed(self, args: LinearArgs) -> Collection[int]:
        """PyTorch keeps a copy of a factor that it cannot view as a batch of the output's size."""
        batch, factors = self.out_shape(args)[:-2], (args.x, args.weight)
        return [
            at
            for at, each in enumerate(factors)
            if factors[1 - at].requires_grad
            and not (each.shape[:-2] == batch and can_merge(each, len(batch)))
        ]

    def multiply(self, args: LinearArgs, bias: Tensor | None) -> Tensor:
        return torch.matmul(args.x, args.weight)

    def multiply_backward(
        self, backend: Backend | None, args: LinearArgs, grad_z: Tensor, needs: Needs
    ) -> Gradients:
        a, b = args.x, args.weight
        return [
            (grad_z @ b.mT).sum_to_size(a.shape).contiguous() if needs[0] else None,
            (a.mT @ grad_z).sum_to_size(b.shape).contiguous() if needs[1] else None,
        ]


MATMUL = register(Matmul())
_matmul = EpilogueChain(MATMUL)
