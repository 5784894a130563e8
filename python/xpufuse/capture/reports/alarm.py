"""Warns, once for a model, if it trains with little of its work on our kernels, and need not.

A forward pass does not say whether it is part of training, and there may be none that we see. So
the warning waits for a gradient, in a hook on one parameter.
"""

import warnings
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from xpufuse.capture.reports import tally
from xpufuse.capture.reports.census import Member, flops_of, members
from xpufuse.capture.reports.notes import listed
from xpufuse.errors import FallbackWarning

# Of the products' FLOPs, or of the parameters.
LITTLE = 0.5

_REMEDIES = {
    tally.GLOBAL_HOOK: "Remove it, or register it on the modules that need it",
    tally.DISPATCH_MODE: "Train outside that mode",
}


class Trouble(NamedTuple):
    text: str
    # It matters only if these train.
    parameters: Sequence[Tensor]


class Alarm:
    """Holds neither the model nor a parameter."""

    def __init__(self, model: nn.Module, may_hook: bool) -> None:
        self._model, self._may_hook = weakref.ref(model), may_hook
        self._hook: RemovableHandle | None = None
        # Whoever takes this warns.
        self._permit = [True]

    def __del__(self) -> None:
        self.disarm()

    def arm(self, parameters: Iterable[Tensor]) -> None:
        """Looks for trouble when the largest of them next gets a gradient."""
        self.disarm()
        largest = max(_trained(parameters), key=Tensor.numel, default=None)
        if largest is not None and self._may_hook:
            hook = partial(_on_gradient, weakref.ref(self))
            with suppress(RuntimeError):  # Not every tensor takes a hook.
                self._hook = largest.register_post_accumulate_grad_hook(hook)

    def disarm(self) -> None:
        hook, self._hook = self._hook, None
        if hook is not None:
            hook.remove()

    def consider(self) -> None:
        """After a call with gradients."""
        if trouble := self._trouble():
            if self._may_hook:
                self.arm(trouble.parameters)
            else:
                self.warn(trouble.text)

    def notice_gradient(self, parameter: Tensor) -> None:
        self.disarm()
        if trouble := self._trouble():
            if any(each is parameter for each in trouble.parameters):
                self.warn(trouble.text)
            else:
                self.arm(trouble.parameters)

    def warn(self, text: str) -> None:
        try:
            self._permit.pop()
        except IndexError:
            return
        message = f"optimize: {text}. xpufuse.report(model) has the details."
        warnings.warn(message, FallbackWarning, stacklevel=1)

    def _trouble(self) -> Trouble | None:
        model = self._model()
        if model is None or not self._permit:
            return None
        found = [each for each in members(model) if each.region.optimized.ledger.alarm is self]
        trained, name = _trained(model.parameters()), type(model).__name__
        if not (found and trained):
            return None
        if why := _why_little_is_captured(found, trained):
            return Trouble(f"{name} trains with {why}", trained)
        if bypassed := _bypassed(found, trained):
            parameters = _trained(x for each in bypassed for x in each.module.parameters())
            names = listed([each.name or name for each in bypassed])
            text = (
                f"{name} trains, but no call that we can capture reaches most of it ({names}). "
                "Call the modules, as in layer(x), rather than their forward() or functions of "
                "their weights, and not through DataParallel or TorchScript"
            )
            return Trouble(text, parameters)
        return None


def warn_of_failure(module: nn.Module, failure: str) -> None:
    """At once, and as the one warning of the model that the module is part of."""
    alarms = (each.region.optimized.ledger.alarm for each in members(module))
    alarm = next(alarms, None) or Alarm(module, may_hook=False)
    alarm.warn(f"part of the model runs unchanged: {failure}")


def _on_gradient(reference: "weakref.ref[Alarm]", parameter: Tensor) -> None:
    if alarm := reference():
        alarm.notice_gradient(parameter)


def _trained(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [each for each in parameters if each.requires_grad and not is_lazy(each)]


def _are_most(some: Iterable[Tensor], of: Iterable[Tensor]) -> bool:
    return sum(map(Tensor.numel, some)) > (1 - LITTLE) * sum(map(Tensor.numel, of))


def _why_little_is_captured(found: list[Member], trained: list[Tensor]) -> str | None:
    tallies = [each.region.tally for each in found]
    kinds = [kind for each in tallies if (kind := each.training_kind)]
    if kinds and _are_most((each for each in trained if each.dtype == torch.float64), trained):
        return (
            "float64 parameters, for which there are no kernels. Use float32, as in model.float()"
        )
    flops, reasons = flops_of(kinds), {each.reason for each in tallies}
    if not flops.total or flops.share >= LITTLE or reasons & {tally.IDLE, tally.ONE_TOKEN}:
        return None
    cause = _cause(found, reasons)
    return cause and f"{flops.share:.0%} of its products' FLOPs captured, because {cause}"


def _cause(found: list[Member], reasons: set[str | None]) -> str | None:
    for reason, remedy in _REMEDIES.items():
        if reason in reasons:
            return f"{reason}. {remedy}"
    if any(isinstance(each.module, nn.RNNBase) and each.called for each in found):
        return None  # Dynamo traces no recurrent layer, and we have no kernels for one.
    # Those of the modules that lost their whole graph come first.
    regions = sorted((each.region for each in found), key=lambda each: each.tally.reason is None)
    if refusal := next((why for each in regions for why in each.refusals), None):
        return (
            f"some Python runs uncaptured: {refusal}. Rewrite that line or move it out of "
            "forward, or put the products around it in submodules"
        )
    if tally.CACHE in reasons:
        return "its blocks are given a key-value cache or another object. Pass use_cache=False"
    is_compiled = any(each.is_unreached and each.is_traced for each in found)
    if is_compiled or tally.TRACED in reasons:
        return None
    return (
        "most are in code around its submodules, which is not captured. Call layers as in "
        "layer(x), and move other products into a submodule"
    )


def _bypassed(found: list[Member], trained: list[Tensor]) -> list[Member]:
    """The layers that no call has come near, if they are most of the model."""
    if not any(each.called for each in found):
        return [] if found[0].is_traced else found[:1]
    # A trainer may hand the last layer's weight to our loss.
    *layers, _ = [each for each in found if each.is_layer] or found
    layers = [each for each in layers if not each.called and not each.is_traced]
    parameters = _trained(x for each in layers for x in each.module.parameters())
    return layers if _are_most(parameters, trained) else []
