"""The scaling, soft-capping and log-softmax that a model applies to its output layer's result."""

import math
from typing import NamedTuple

from torch import Tensor

_MULTIPLY = ("mul", "multiply", "__mul__", "__rmul__")
_DIVIDE = ("div", "divide", "true_divide", "__truediv__")


class LogitFormula(NamedTuple):
    """inner · z, or with an `outer` factor outer · tanh(inner · z). Then perhaps a log-softmax."""

    inner: float = 1.0
    outer: float | None = None
    is_normalized: bool = False

    @property
    def scale(self) -> float:
        """As linear_log_probs takes it, with `outer` for the soft cap."""
        return self.inner * (self.outer or 1.0)

    def then(self, name: str, *operands: object) -> "LogitFormula | None":
        """With that function of PyTorch's after it, if the whole still has this form."""
        if self.is_normalized:
            return None
        if name == "tanh":
            return self._replace(outer=1.0) if self.outer is None else None
        match operands:
            case [int() | float() as number] if number > 0 and name in (*_MULTIPLY, *_DIVIDE):
                factor = number if name in _MULTIPLY else 1 / number
            case _:
                return None
        if self.outer is None:
            longer = self._replace(inner=self.inner * factor)
        else:
            longer = self._replace(outer=self.outer * factor)
        return longer if longer.outer != 0 and 0 < longer.scale < math.inf else None

    def backward(self, z: Tensor, grad: Tensor) -> Tensor:
        """The gradient of z, from that of the formula's value."""
        value, slope = z * self.inner, z.new_ones(())
        if self.outer is not None:
            value, slope = self.outer * value.tanh(), 1 - value.tanh().square()
        if self.is_normalized:
            grad = grad - value.softmax(-1) * grad.sum(-1, keepdim=True)
        return grad * slope * self.scale
