"""x · cos + rotate(x) · sin, where rotate() turns each pair of features (a, b) into (-b, a).

Backward is a rotation too, and needs nothing of x.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.ops.arguments import check_floating, check_matches, object_to_dtype, refusal
from xpufuse.runtime.backends import Backend, Plan
from xpufuse.runtime.dispatch import register, route
from xpufuse.runtime.eligibility import MOST_DIMENSIONS, any_requires_grad, wants_gradient
from xpufuse.runtime.gradients import Gradients, Needs, Tensors
from xpufuse.runtime.layout import broadcasts_to, dense_rows, empty, memory_order
from xpufuse.runtime.operator import Operator
from xpufuse.runtime.plans import prepared
from xpufuse.runtime.verdicts.samples import Sampler

_NAME = "rotary_embedding"


@prepared
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """x · cos + rotate(x) · sin on the first `rotary_dim` features, and x on the rest.

    A pair is two neighbours if `interleaved`, and otherwise lies half of `rotary_dim` apart. cos
    and sin have a value for each feature or for each pair, and broadcast against x. With
    `position_ids`, [sequence] or [batch, sequence], they are tables with a row for each position,
    and x is [batch, heads, sequence, features]. The output has `dtype`, or else that of the sum.
    """
    features = x.shape[-1] if x.dim() else 0
    width = features if rotary_dim is None else rotary_dim
    if width % 2 or not 0 < width <= features:
        must = "be even, positive and at most x's last size"
        raise refusal(_NAME, "rotary_dim", width, must, x=x.shape)
    if not cos.dim() or (cos.shape[-1] != width and 2 * cos.shape[-1] != width):
        raise refusal(_NAME, "cos", cos.shape, f"end in {width} or {width // 2}", x=x.shape)
    check_floating(_NAME, x, x=x)
    check_floating(_NAME, x, cos.shape, cos=cos, sin=sin)
    if position_ids is not None:
        cos, sin = _looked_up(x, cos, sin, position_ids)
    if not broadcasts_to(cos.shape[:-1], x.shape[:-1]):
        given = "cos" if position_ids is None else "cos at position_ids"
        raise refusal(_NAME, given, cos.shape, "broadcast to the rows of x", x=x.shape)

    if dtype is None:
        dtype = torch.promote_types(x.dtype, torch.promote_types(cos.dtype, sin.dtype))
    objection = object_to_dtype(_NAME, dtype)
    if x.dim() > MOST_DIMENSIONS:
        objection = "x has more than five dimensions"
    elif any_requires_grad((cos, sin)) or cos.dtype != sin.dtype:
        objection = "cos and sin need gradients, or differ in dtype"
    args = RotaryArgs(x, cos, sin, width, interleaved, memory_order(x), dtype, x.dtype)
    return route(ROTARY, args, objection)[0]


def _looked_up(x: Tensor, cos: Tensor, sin: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """By PyTorch, which refuses a position outside the tables without a GPU having to wait."""
    if (x.dim(), cos.dim()) != (4, 2) or ids.dim() not in (1, 2):
        must = "have one or two dimensions, with four in x and two in cos"
        raise refusal(_NAME, "position_ids", ids.shape, must, x=x.shape, cos=cos.shape)
    check_matches(_NAME, "position_ids", ids, x, None, (torch.int32, torch.int64))
    ids = ids.unsqueeze(-2)
    try:
        return torch.embedding(cos, ids), torch.embedding(sin, ids)
    except IndexError:
        raise ArgumentError(
            f"{_NAME}: position_ids run from {int(ids.min())} to {int(ids.max())} but cos has "
            f"{cos.shape[0]} positions"
        ) from None


class RotaryArgs(NamedTuple):
    """In backward, x only gives the shape."""

    x: Tensor
    cos: Tensor
    sin: Tensor
    width: int
    interleaved: bool
    order: Sequence[int]  # Of the results' dimensions in memory.
    dtype: torch.dtype
    x_dtype: torch.dtype


class Rotary(Operator[RotaryArgs]):
    name = _NAME
    arguments = RotaryArgs
    constants = "cos", "sin"

    def sample(self, args: RotaryArgs, draw: Sampler) -> RotaryArgs:
        x, cos, sin = [
            draw.like(each, (*map(draw.size, each.shape[:-1]), each.shape[-1])) for each in args[:3]
        ]
        return args._replace(x=x, cos=cos, sin=sin)

    def reference(self, args: RotaryArgs) -> Tensors:
        x, cos, sin, width = args.x, args.cos, args.sin, args.width
        if cos.shape[-1] != width:
            pairs = -1 if args.interleaved else -2
            cos, sin = [torch.stack((each, each), pairs).flatten(-2) for each in (cos, sin)]
        head = x if width == x.shape[-1] else x.narrow(-1, 0, width)
        out = head * cos + _rotated(head, args.interleaved, -1) * sin
        if width != x.shape[-1]:
            out = torch.cat((out, x[..., width:]), -1)
        return (out.to(args.dtype),)

    def unread(self, args: RotaryArgs) -> Collection[int]:
        # Only an exported graph gets here with angles that need gradients.
        return () if wants_gradient(args.cos, args.sin) else (0,)

    def borrowed(self, args: RotaryArgs) -> Collection[int]:
        """Angles that are given for each pair must be repeated before PyTorch can use them."""
        return () if args.cos.shape[-1] == args.width else (1, 2)

    def differentiate(
        self, args: RotaryArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        if needs[1] or needs[2]:
            return super().differentiate(args, saved, grads, needs)
        sin = args.sin
        sin = _rotated(sin, args.interleaved, 1) if sin.shape[-1] == args.width else sin
        turned = self.reference(args._replace(x=grads[0], sin=-sin, dtype=args.x_dtype))
        return [turned[0], None, None]

    def empty_results(self, backend: Backend | None, args: RotaryArgs, training: bool) -> Tensors:
        return (empty(backend, args.x, args.x.shape, dtype=args.dtype, order=args.order),)

    def empty_gradients(self, backend: Backend | None, args: RotaryArgs, needs: Needs) -> Gradients:
        return [*self.empty_results(backend, args._replace(dtype=args.x_dtype), False), None, None]

    def plan(self, backend: Backend, args: RotaryArgs) -> Plan:
        return backend.plan("rotary", args.x, args.x_dtype, args.x.numel())

    def forward(self, backend: Backend, args: RotaryArgs, training: bool) -> Tensors:
        return (self._rotate(backend, args, backward=False),)

    def backward(
        self, backend: Backend, args: RotaryArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        of_gradient = args._replace(x=grads[0], dtype=args.x_dtype)
        return [self._rotate(backend, of_gradient, backward=True), None, None]

    def _rotate(self, backend: Backend, args: RotaryArgs, backward: bool) -> Tensor:
        x, cos, sin, width, interleaved = args[:5]
        out: Tensor = self.empty_results(backend, args, False)[0]
        if cos.stride(-1) != 1 or cos.stride() != sin.stride():
            cos, sin = cos.contiguous(), sin.contiguous()
        rotation = dict(cos=cos, sin=sin, width=width, interleaved=interleaved, backward=backward)
        backend.on(x).apply_rotary(rotation, dense_rows(x), out)
        return out


def _rotated(x: Tensor, interleaved: bool, sign: int) -> Tensor:
    """Each pair (a, b) as (sign · b, a)."""
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    pairs = torch.stack((-second if sign < 0 else second, first), -1 if interleaved else -2)
    return pairs.reshape(x.shape)


ROTARY = register(Rotary())
