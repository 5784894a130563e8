"""A residual that is added last: by the kernel if it is like the output, or else by PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xpufuse.ops.arguments import check_addable, replaced
from xpufuse.runtime.dispatch import route
from xpufuse.runtime.gradients import Tensors
from xpufuse.runtime.operator import Operator


def route_with_residual(
    operator: Operator[Any],
    args: Any,
    shape: Sequence[int],
    objection: str | None = None,
    originals: Tensors = (),
    dtype: torch.dtype | None = None,
) -> Tensor:
    """As route(), for one output of that shape. Its `dtype` is x's, unless one is given."""
    x, residual = args.x, args.residual
    if residual is None or (
        residual.shape == shape
        and residual.dtype in (x.dtype, dtype)
        and residual.device == x.device
    ):
        return route(operator, args, objection, originals=originals)[0]
    # PyTorch does the broadcasting and the type promotion.
    check_addable(operator.name, "residual", residual, x, shape)
    rest = replaced(args, residual=None)
    out: Tensor = route(operator, rest, objection, originals=originals)[0] + residual
    return out
