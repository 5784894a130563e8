"""Copies a model together with its optimizer."""

import copy
import warnings
from typing import Any

from torch import nn
from torch.optim import Optimizer

from xpufuse.runtime.torch_internals import is_schedulers_wrapper


def copy_both(model: nn.Module, optimizer: Optimizer | None) -> tuple[nn.Module, Optimizer | None]:
    """The new optimizer has the old one's groups and state, for the new model's parameters."""
    copies: dict[int, Any] = {}
    new_model = copy.deepcopy(model, copies)
    if optimizer is None:
        return new_model, None

    # Parameters outside the model, such as a loss's, must go on learning where they are.
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            copies.setdefault(id(parameter), parameter)
    new_optimizer = copy.deepcopy(optimizer, copies)
    # PyTorch leaves out a subclass's attributes. A step on the instance is tied to the old one.
    for name in vars(optimizer).keys() - vars(new_optimizer).keys() - {"step"}:
        vars(new_optimizer)[name] = copy.deepcopy(vars(optimizer)[name], copies)

    if is_schedulers_wrapper(optimizer.step):
        warnings.warn(
            "ipex.optimize returns a copy of the optimizer, which the existing scheduler does not "
            "reach; make the scheduler afterwards, or pass inplace=True",
            stacklevel=3,
        )
    return new_model, new_optimizer
