"""What a model does to its scores on their way to a softmax: scales, an added mask and fills."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpufuse.ops.norm.softmax import softmax

# ("mul", number), ("div", number), ("add", mask), ("masked_fill", hidden, number) or
# ("where", shown, number). One mask at most comes before the fills, and those have one value.
Adjustment = tuple[Any, ...]


class Scores(NamedTuple):
    """`fill` where `hidden`, and elsewhere x · scale + mask."""

    scale: float = 1.0
    mask: Tensor | None = None
    hidden: Tensor | None = None
    fill: float = -math.inf

    @classmethod
    def after(cls, adjustments: Sequence[Adjustment]) -> "Scores":
        scale, mask, hidden, fill = cls()
        for name, operand, *value in adjustments:
            if name == "add":
                mask = operand
            elif name in ("masked_fill", "where"):
                filled = ~operand if name == "where" else operand
                hidden, fill = filled if hidden is None else hidden | filled, float(*value)
            else:
                factor = float(operand)
                if name == "div":
                    factor = 1 / factor if factor else math.copysign(math.inf, factor)
                scale *= factor
                fill = fill if hidden is None else fill * factor
                mask = None if mask is None else mask * factor
        return cls(scale, mask, hidden, fill)

    def softmax(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        scale, mask, hidden, fill = self
        if hidden is None:
            return softmax(x, -1, dtype, scale=scale, mask=mask)
        # An added mask alone would keep a hidden NaN, and give a hidden row's scores a gradient.
        if mask is None and fill == -math.inf and scale > 0:
            return softmax(x.new_full((), fill).where(hidden, x), -1, dtype, scale=scale)
        zero = x.new_zeros(())
        mask = (zero if mask is None else mask).to(dtype)
        mask = mask.new_full((), fill).where(hidden, mask)
        return softmax(zero.where(hidden, x), -1, dtype, scale=scale, mask=mask)


def adjusted_softmax(
    x: Tensor, adjustments: Sequence[Adjustment], dtype: torch.dtype, sizes: Any = None
) -> Tensor:
    """Over the last dimension. `sizes` are the arguments of a reshape that keeps the rows."""
    weights = Scores.after(adjustments).softmax(x, dtype)
    return weights if sizes is None else weights.reshape(*sizes)
