"""Stochastic gradient descent."""

from typing import Any

import torch
from torch import Tensor

from xpufuse.optim.fused_optimizer import FusedOptimizer
from xpufuse.optim.rule import Rule

_NUMBERS = ("lr", "momentum", "dampening", "weight_decay")
_FLAGS = ("nesterov", "maximize")


class SgdRule(Rule):
    name = "sgd"

    def state_names(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.group["momentum"] != 0 else ()

    def first_state(self, parameter: Tensor, state: dict[str, Any]) -> dict[str, Tensor]:
        """The kernel writes it without reading it."""
        missing = [name for name in self.state_names() if state.get(name) is None]
        return {name: torch.empty_like(parameter) for name in missing}

    def options(self) -> tuple[float | bool, ...]:
        return *[float(self.group[n]) for n in _NUMBERS], *[bool(self.group[n]) for n in _FLAGS]


class SGD(FusedOptimizer, torch.optim.SGD):
    """torch.optim.SGD with a fused step."""

    _rule_type, _stock = SgdRule, torch.optim.SGD
