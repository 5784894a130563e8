"""Adam, and AdamW with its decoupled weight decay."""

from typing import Any

import torch
from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.optim.fused_optimizer import FusedOptimizer
from xpufuse.optim.rule import Rule
from xpufuse.runtime.backends.device_graphs import is_capturing

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class AdamRule(Rule):
    name = "adam"
    counter_name = "step"

    def __init__(self, optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> None:
        super().__init__(optimizer, group)
        # Every route to a step makes a rule first, so a refusal here has changed nothing.
        if torch.compiler.is_compiling() or not is_capturing():
            return
        if not all(each["capturable"] for each in optimizer.param_groups):
            raise ArgumentError("adam: a step in a device graph needs capturable=True")
        for parameter in group["params"]:
            state = optimizer.state.get(parameter)
            if state and state["step"].device != parameter.device:
                raise ArgumentError(
                    "adam: a device graph would replay one step number, because state['step'] is "
                    f"not on {parameter.device}; set capturable=True before the first step"
                )

    def state_names(self) -> tuple[str, ...]:
        return _MOMENTS if self.group["amsgrad"] else _MOMENTS[:2]

    def first_state(self, parameter: Tensor, state: dict[str, Any]) -> dict[str, Tensor]:
        """PyTorch's format, whose step is on the device only where its own step wants it there."""
        if state:
            return {}
        wide = torch.get_default_dtype() == torch.float64 and not self.group["fused"]
        device = parameter.device if self.group["capturable"] or self.group["fused"] else "cpu"
        step = torch.zeros((), dtype=torch.float64 if wide else torch.float32, device=device)
        return {"step": step} | {name: torch.zeros_like(parameter) for name in self.state_names()}

    def options(self) -> tuple[float | bool, ...]:
        group = self.group
        numbers = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
        decoupled = isinstance(self.optimizer, AdamW) or group.get("decoupled_weight_decay")
        return *map(float, numbers), *map(bool, (decoupled, group["amsgrad"], group["maximize"]))


class Adam(FusedOptimizer, torch.optim.Adam):
    """torch.optim.Adam with a fused step."""

    _rule_type, _stock = AdamRule, torch.optim.Adam


class AdamW(FusedOptimizer, torch.optim.AdamW):
    """torch.optim.AdamW with a fused step."""

    _rule_type, _stock = AdamRule, torch.optim.AdamW
