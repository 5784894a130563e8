"""Gives an optimizer that already exists the fused step, by changing its class."""

import functools
import sys
from typing import Any, cast

from torch.optim import Optimizer, lr_scheduler

from xpufuse import pickles
from xpufuse.optim.adam import Adam, AdamW
from xpufuse.optim.sgd import SGD
from xpufuse.runtime.private_names import warn_if_unsupported
from xpufuse.runtime.torch_internals import hook_step, is_schedulers_wrapper

_given_classes: dict[type, type[Optimizer]] = {each: each._stock for each in (SGD, Adam, AdamW)}


def adopt(optimizer: Optimizer) -> bool:
    """Whether the optimizer now has the fused step. If not, it is unchanged.

    It takes PyTorch's SGD, Adam and AdamW, and their subclasses, unless the step was replaced.
    """
    given: type = type(unwrapped(optimizer))
    fused = _fused_class(given)
    return not warn_if_unsupported() and fused is not None and _change_class(optimizer, fused)


def release(optimizer: Optimizer) -> None:
    """Gives the optimizer its own class and step again."""
    if given := _given_classes.get(type(unwrapped(optimizer))):
        _change_class(optimizer, given)


def _change_class(wrapper: Optimizer, new: type[Optimizer]) -> bool:
    optimizer = unwrapped(wrapper)
    old = type(optimizer)
    if new is old:
        return True
    # A scheduler and accelerate each leave the old class's step on the instance.
    own_step = vars(optimizer).get("step")
    if own_step is not None and _function_behind(own_step) is not old.step:
        return False

    optimizer.__class__ = new
    hook_step(optimizer)
    vars(optimizer).pop("step", None)
    if is_schedulers_wrapper(own_step):
        # A scheduler warns without its wrapper. One with no groups makes that, and sets no rate.
        groups, optimizer.param_groups = optimizer.param_groups, []
        lr_scheduler.ConstantLR(optimizer)
        optimizer.param_groups = groups
    if wrapper is not optimizer:
        # With a GradScaler the wrapper remembers the step, and this makes it look again.
        wrapper.__setstate__({})
    return True


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside accelerate's wrapper, or the one given."""
    accelerate = sys.modules.get("accelerate.optimizer")
    while accelerate and isinstance(optimizer, accelerate.AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


@functools.cache
def _fused_class(given: Any) -> type[Optimizer] | None:
    # AdamW comes before Adam, from which it derives.
    fused = next((each for each in (SGD, AdamW, Adam) if issubclass(given, each._stock)), None)
    if fused is None:
        return None
    stock = fused._stock
    if given is stock:
        return fused
    if _without_hooks(given.step) is _without_hooks(fused.step):
        return cast(type[Optimizer], given)
    if _without_hooks(given.step) is not _without_hooks(stock.step):
        return None

    # Pickle cannot find a class that is made here by its name.
    def reduce(optimizer: Optimizer) -> tuple[object, ...]:
        return *pickles.reduction("optimizer subclass", given), optimizer.__getstate__()

    namespace = {"__reduce__": reduce}
    if given.zero_grad is not stock.zero_grad:
        namespace["zero_grad"] = given.zero_grad
    derived = type(given.__name__, (fused, given), namespace)
    _given_classes[derived] = given
    return derived


def _blank(given: Any) -> object:
    return object.__new__(_fused_class(given) or given)


def _without_hooks(step: Any) -> object:
    """PyTorch wraps a class's step, even an inherited one, when the first instance is made."""
    hooked = Optimizer.profile_hook_step(step).__code__
    while getattr(step, "__code__", None) is hooked:
        step = step.__wrapped__
    return step


def _function_behind(step: Any) -> object:
    if is_schedulers_wrapper(step):
        return step.__wrapped__
    return getattr(step, "__func__", None)
