"""What an optimizer tells the machinery that steps it."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import SGD, Adam, AdamW

from xpufuse import functional
from xpufuse.runtime import torch_internals

# Without the wrappers that run hooks and set the gradient mode.
STOCK_STEPS: dict[type, Any] = {kind: inspect.unwrap(kind.step) for kind in (SGD, Adam, AdamW)}


class Factors(NamedTuple):
    """A gradient as leftᵀ · right, of contiguous fp32 matrices."""

    left: Tensor
    right: Tensor

    def product(self) -> Tensor:
        with torch_internals.no_autocast():
            return functional.linear(self.left.t(), self.right.t())


class Rule(ABC):
    """One optimizer's step, for one parameter group."""

    name: str
    # The entry of a parameter's state that counts its steps.
    counter_name: str | None = None

    def __init__(self, optimizer: Any, group: dict[str, Any]) -> None:
        self.optimizer, self.group = optimizer, group

    @abstractmethod
    def state_names(self) -> tuple[str, ...]:
        """The state tensors, in the order of the C++ Parameter::state."""

    @abstractmethod
    def first_state(self, parameter: Tensor, state: dict[str, Any]) -> dict[str, Tensor]:
        """What a parameter's first step adds to its state. For a later step, nothing."""

    @abstractmethod
    def options(self) -> tuple[float | bool, ...]:
        """The fields of the C++ options."""

    def reference(self, parameters: Sequence[Tensor], state: Mapping[Tensor, Any]) -> None:
        """PyTorch's own step, on a stand-in for the optimizer that has only these parameters."""
        part = object.__new__(self.optimizer._stock)
        groups = [self.group | {"params": parameters}]
        vars(part).update(vars(self.optimizer), param_groups=groups, state=state)
        STOCK_STEPS[type(part)](part)
