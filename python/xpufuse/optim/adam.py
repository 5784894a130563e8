"""Adam, and AdamW with its decoupled weight decay."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.adam import adam
from torch.optim.adamw import adamw

from xpufuse.optim.rule import Rule, Slot
from xpufuse.optim.stepping import step

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
_SHARED_OPTIONS = (
    "lr", "weight_decay", "eps", "amsgrad", "maximize", "foreach", "capturable", "differentiable", "fused",
)  # fmt: skip


class AdamRule(Rule):
    name = "adam"

    @property
    def decoupled(self) -> bool:
        return isinstance(self.optimizer, torch.optim.AdamW) or bool(
            self.group.get("decoupled_weight_decay")
        )

    def slots(self) -> list[Slot]:
        parameters: list[torch.Tensor] = []
        grads: list[torch.Tensor] = []
        # PyTorch makes the state, so that it has this version's format.
        self.optimizer._init_group(self.group, parameters, grads, [], [], [], [])  # type: ignore[attr-defined]
        return [Slot(p, g, self.optimizer.state[p]) for p, g in zip(parameters, grads, strict=True)]

    def state_names(self) -> Sequence[str]:
        return _MOMENTS if self.group["amsgrad"] else _MOMENTS[:2]

    def count_steps(self, slots: Sequence[Slot]) -> list[int]:
        counters = [slot.state["step"] for slot in slots]
        torch._foreach_add_(
            counters, torch.ones((), dtype=counters[0].dtype, device="cpu"), alpha=1
        )
        return [int(counter.item()) for counter in counters]

    def options(self) -> tuple[float | bool, ...]:
        group = self.group
        numbers = (group["lr"], *group["betas"], group["eps"], group["weight_decay"])
        return *map(float, numbers), self.decoupled, bool(group["amsgrad"]), bool(group["maximize"])

    def reference(self, slots: Sequence[Slot]) -> None:
        def column(name: str) -> list[torch.Tensor]:
            return [slot.state[name] for slot in slots if name in slot.state]

        (adamw if self.decoupled else adam)(
            [slot.parameter for slot in slots],
            [slot.grad for slot in slots],
            column("exp_avg"),
            column("exp_avg_sq"),
            column("max_exp_avg_sq"),
            column("step"),
            has_complex=any(slot.parameter.is_complex() for slot in slots),
            beta1=self.group["betas"][0],
            beta2=self.group["betas"][1],
            **{name: self.group[name] for name in _SHARED_OPTIONS},
            **self.scaler_state(),
        )


class Adam(torch.optim.Adam):
    """torch.optim.Adam with a fused step."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return step(self, AdamRule, closure)


class AdamW(torch.optim.AdamW):
    """torch.optim.AdamW with a fused step."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        return step(self, AdamRule, closure)
