"""What SGD, Adam and AdamW add to PyTorch's classes."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer

from xpufuse.optim.rule import STOCK_STEPS, Rule
from xpufuse.optim.stepping import step_group
from xpufuse.runtime.torch_internals import is_profiling, may_have_step_hooks

# The attribute of an optimizer that steps in backward.
EARLY_STEPS = "_xpufuse_early_steps"


class FusedOptimizer(Optimizer):
    """PyTorch's profiler scopes cost more than a small model's step, so idle ones are skipped."""

    _rule_type: ClassVar[type[Rule]]
    _stock: ClassVar[type[Optimizer]]

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Takes an optional closure, and returns its loss."""
        is_watched = torch.compiler.is_compiling() or is_profiling() or may_have_step_hooks(self)
        return (_step_with_hooks if is_watched else _step)(self, *args, **kwargs)

    # Or PyTorch would wrap it in the hooks again.
    vars(step)["hooked"] = True

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none or torch.compiler.is_compiling() or is_profiling():
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None


def _step(optimizer: FusedOptimizer, closure: Callable[[], Any] | None = None) -> Any:
    if (early := getattr(optimizer, EARLY_STEPS, None)) is not None:
        with torch.no_grad():
            early.finish(closure is not None)
    loss = None
    if closure is not None:
        with torch.enable_grad():
            loss = closure()
    if torch.compiler.is_compiling():  # Dynamo knows PyTorch's own step.
        with torch.set_grad_enabled(optimizer.defaults["differentiable"]):
            STOCK_STEPS[optimizer._stock](optimizer)
    else:
        for group in optimizer.param_groups:
            step_group(optimizer._rule_type(optimizer, group), group["params"])
    return loss


_step_with_hooks = Optimizer.profile_hook_step(_step)
