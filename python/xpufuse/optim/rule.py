"""What an optimizer tells the machinery that steps it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Slot(NamedTuple):
    """A parameter that has a gradient, and its entry in optimizer.state."""

    parameter: Tensor
    grad: Tensor
    state: dict[str, Any]


class Rule(ABC):
    """One optimizer's step, for one parameter group."""

    name: str

    def __init__(self, optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> None:
        self.optimizer = optimizer
        self.group = group

    @abstractmethod
    def slots(self) -> list[Slot]: ...

    @abstractmethod
    def state_names(self) -> Sequence[str]:
        """The state tensors, in the order of the C++ Parameter::state."""

    @abstractmethod
    def count_steps(self, slots: Sequence[Slot]) -> list[int]:
        """Readies the state for the kernel, and returns each slot's step, this one included."""

    @abstractmethod
    def options(self) -> tuple[float | bool, ...]:
        """The fields of the C++ options."""

    @abstractmethod
    def reference(self, slots: Sequence[Slot]) -> None: ...

    def scaler_state(self) -> dict[str, Any]:
        """What GradScaler leaves on an optimizer that was made with fused=True."""
        return {name: getattr(self.optimizer, name, None) for name in ("grad_scale", "found_inf")}
