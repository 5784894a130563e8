"""A low-rank term beside a product, and the narrow products that it takes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.ops.gemm.linear import LINEAR, LinearArgs
from xpufuse.runtime.backends import Backend
from xpufuse.runtime.choice import choose
from xpufuse.runtime.gradients import Gradients, Needs
from xpufuse.runtime.layout import empty, empty_like, rows
from xpufuse.runtime.verdicts.ledger import is_measuring


class Factors(NamedTuple):
    """hidden · upᵀ, as the C++ Adapter."""

    hidden: Tensor
    up: Tensor


class Adapter(NamedTuple):
    """scale · input · downᵀ · upᵀ. For LoRA, down and up are the weights of A and B."""

    down: Tensor  # [rank, in]
    up: Tensor  # [out, rank]
    scale: float = 1.0
    input: Tensor | None = None  # If it is not the product's x, as after a dropout.

    def source(self, x: Tensor) -> Tensor:
        return x if self.input is None else self.input

    def reference(self, x: Tensor) -> Tensor:
        return F.linear(F.linear(self.source(x), self.down), self.up) * self.scale

    def scales_last(self, dtype: torch.dtype) -> bool:
        """Whether the narrow value must stay unscaled, since fp16 may have no room for more."""
        return dtype == torch.float16 and self.scale != 1

    def forward(self, backend: Backend, x: Tensor) -> tuple[Factors | None, Tensor | None]:
        """Its factors, or else its whole term."""
        x = rows(self.source(x))
        if self.scales_last(x.dtype):
            return None, _product(backend, _product(backend, x, self.down), self.up, self.scale)
        return Factors(_product(backend, x, self.down, self.scale), self.up.contiguous()), None

    def backward(
        self, backend: Backend, x: Tensor, grad: Tensor, needs: Needs
    ) -> tuple[Gradients, Factors | None]:
        """The gradients of down, up and its own input; without that, the factors of x's share."""
        x, grad_up, grad_input = rows(self.source(x)), None, None
        grad_hidden = _product(backend, grad, self.up.t(), self.scale)
        grad_down = _product(backend, grad_hidden.t(), x.t()) if needs[0] else None
        if needs[1]:
            grad_up = _product(backend, grad.t(), _product(backend, x, self.down).t(), self.scale)
        factors = Factors(grad_hidden, self.down.t().contiguous())
        if self.input is not None and needs[2]:
            grad_input = empty_like(backend, self.input)
            _product(backend, *factors, out=rows(grad_input))
        return [grad_down, grad_up, grad_input], factors if self.input is None else None


def _product(
    backend: Backend, left: Tensor, right: Tensor, scale: float = 1.0, out: Tensor | None = None
) -> Tensor:
    """scale · left · rightᵀ, outside autograd."""
    if out is None:
        out = empty(backend, left, (left.shape[0], right.shape[0]))
    if not _is_ours(backend, left, right):
        return torch.addmm(out, left, right.t(), beta=0, alpha=scale, out=out)
    steps = () if scale == 1 else [dict(operation="mul", first=scale)]
    backend.on(out).linear_forward(left, right, dict(steps=steps), out)
    return out


def _is_ours(backend: Backend, left: Tensor, right: Tensor) -> bool:
    if is_measuring(backend, left):
        return not choose(LINEAR, LinearArgs(left, right, None, None, "none")).declined
    plan = backend.plan("linear", left, left.dtype, *left.shape, len(right))
    kernel, objection = backend.review("linear", plan)
    return bool(kernel and not objection) or left.dtype in backend.own_product_dtypes
