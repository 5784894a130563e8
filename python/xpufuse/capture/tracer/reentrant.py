"""When a reentrant checkpoint may be in a graph.

Its function runs first without gradients and then with them, but is traced once, with them. And
its results need gradients by a rule of their own, which the trace's examples must agree with.
"""

from typing import Any

import torch
from torch import Tensor

from xpufuse.capture import dynamo

ASKS_ABOUT_GRADIENTS = "a reentrant checkpoint's function asks whether it has gradients"


def is_reentrant(options: dict[str, Any]) -> object:
    """None if the call does not say."""
    return dynamo.example_behind(options["use_reentrant"]) if "use_reentrant" in options else None


def has_two_modes(options: dict[str, Any]) -> bool:
    """Whether it is reentrant, and will be recomputed."""
    return torch.is_grad_enabled() and is_reentrant(options) is True


def why_not_arguments(args: list[Any]) -> str | None:
    values = map(dynamo.example_behind, args)
    if any(isinstance(each, Tensor) and each.requires_grad for each in values):
        return None
    return "no argument of a reentrant checkpoint needs a gradient"


def why_not_result(result: Any) -> str | None:
    value = dynamo.example_behind(result)
    for each in value if isinstance(value, tuple) else [value]:
        if not isinstance(each, Tensor | bool | int | float | None):
            return "a reentrant checkpoint gives no gradient to what a container holds"
        if isinstance(each, Tensor) and _could_need_gradient(each) and not each.requires_grad:
            return "a reentrant checkpoint makes a constant result need a gradient"
    return None


def _could_need_gradient(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
