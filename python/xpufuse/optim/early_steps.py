"""Steps an optimizer's weights as their gradients arrive, and refuses loops that need them later.

A step that has been taken cannot be undone. So the first steps are a trial: they refuse the same
things, but wait for optimizer.step(). A loop that clips or accumulates fails with its model intact.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpufuse.optim.freed_gradient import SECOND_GRADIENT, SpentGradient, refusal
from xpufuse.optim.rule import Factors, Rule
from xpufuse.optim.stepping import step_parameter
from xpufuse.runtime import torch_internals
from xpufuse.runtime.eligibility import PLAIN_TYPES

# Two span a whole turn of a loop, wherever in it the step is.
TRIAL_STEPS = 2

# By the id of a parameter, which its owner keeps alive. So a copy of a model is in no way enabled.
_owners: "weakref.WeakValueDictionary[int, EarlySteps]" = weakref.WeakValueDictionary()


def owner_of(parameter: Tensor | None) -> "EarlySteps | None":
    return _owners.get(id(parameter))


class _Arrival(NamedTuple):
    waiting: Tensor | Factors | None
    settings: tuple[object, ...]


class EarlySteps:
    """Belongs to one optimizer. Vectors are left to its step(), which takes them in one call."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer: Any = weakref.proxy(optimizer)
        self._trials_left = TRIAL_STEPS
        self._groups: dict[Tensor, int] = {}  # The index of each weight's.
        self._arrivals: dict[Tensor, _Arrival] = {}
        self._called: set[Tensor] = set()
        self._used: set[Tensor] = set()
        self._enrol()

    def __reduce__(self) -> tuple[object, ...]:
        """A copy of the optimizer steps in the ordinary way."""
        return type(None), ()

    def note_call(self, parameter: Tensor) -> None:
        """A layer's second call may end in a refusal, so it makes this step a trial."""
        recomputed = torch_internals.is_in_backward()
        if parameter in self._called and not recomputed:
            self._trials_left = max(self._trials_left, 1)
        self._called.add(parameter)

    def note_use(self, parameter: Tensor) -> None:
        """A layer's second gradient is refused whether or not a kernel takes its size."""
        if parameter in self._used:
            raise refusal(SECOND_GRADIENT)
        self._used.add(parameter)

    def takes(self, parameter: Tensor, factors: Factors) -> bool:
        """Whether the step needs nothing but these, and no one else wants their product."""
        is_hooked = torch_internals.gradient_hooks(parameter) or _is_watched(parameter)
        if is_hooked or parameter.grad is not None or not parameter.is_contiguous():
            return False
        # A trial keeps them until the step, and so only if they are smaller than their product.
        return not self._trials_left or sum(map(Tensor.numel, factors)) < parameter.numel()

    def arrive(self, parameter: Tensor, gradient: Tensor | Factors) -> None:
        if parameter in self._arrivals:
            raise refusal(SECOND_GRADIENT)
        rule = self._rule(parameter)
        waiting: Tensor | Factors | None = None
        if not self._trials_left:
            step_parameter(rule, parameter, gradient)
        elif isinstance(gradient, Factors):
            # One is the layer's input, which may be a buffer that the next batch fills.
            waiting = Factors(*(factor.detach().clone() for factor in gradient))
        else:
            waiting = gradient
        self._arrivals[parameter] = _Arrival(waiting, _settings(rule))
        parameter.grad = SpentGradient(parameter)

    def finish(self, has_closure: bool) -> None:
        """The weights' share of optimizer.step(), after which they have no gradient."""
        if has_closure:
            raise refusal("optimizer.step() takes no closure; call backward() before it")
        try:
            for parameter, arrival in self._arrivals.items():
                if not isinstance(parameter.grad, SpentGradient):
                    raise refusal("a gradient was cleared or replaced after backward()")
                if arrival.settings != _settings(self._rule(parameter)):
                    raise refusal("the rate or another setting changed after backward()")
            for parameter, arrival in self._arrivals.items():
                if arrival.waiting is not None:
                    step_parameter(self._rule(parameter), parameter, arrival.waiting)
            if self._arrivals and self._trials_left:
                self._trials_left -= 1
        finally:
            self._forget_arrivals()
        self._enrol()

    def close(self) -> None:
        self._forget_arrivals()
        for parameter in self._groups:
            if owner_of(parameter) is self:
                del _owners[id(parameter)]
                _remove_hook(parameter)

    def _enrol(self) -> None:
        """Takes on the weights that are new to the optimizer, or no longer frozen."""
        for index, group in enumerate(self._optimizer.param_groups):
            for parameter in group["params"]:
                if parameter in self._groups or parameter.dim() < 2 or not parameter.requires_grad:
                    continue
                if type(parameter) in PLAIN_TYPES:
                    _remove_hook(parameter)  # An earlier optimizer's would count as a user's.
                    parameter.register_post_accumulate_grad_hook(_after_accumulation)
                    self._groups[parameter], _owners[id(parameter)] = index, self

    def _forget_arrivals(self) -> None:
        for parameter in self._arrivals:
            parameter.grad = None
        self._arrivals.clear()
        self._called.clear()
        self._used.clear()

    def _rule(self, parameter: Tensor) -> Rule:
        group = self._optimizer.param_groups[self._groups[parameter]]
        rule: Rule = self._optimizer._rule_type(self._optimizer, group)
        return rule


def _remove_hook(parameter: Tensor) -> None:
    hooks = torch_internals.accumulation_hooks(parameter)
    for key in [key for key, hook in hooks.items() if hook is _after_accumulation]:
        del hooks[key]


def _after_accumulation(parameter: Tensor) -> None:
    early, grad = owner_of(parameter), parameter.grad
    if early is None or grad is None or isinstance(grad, SpentGradient):
        return
    if torch.is_grad_enabled():
        raise refusal("backward(create_graph=True) needs the weights to stay as they are")
    if not _is_watched(parameter):
        early.arrive(parameter, grad)


def _is_watched(parameter: Tensor) -> bool:
    """Whether a hook of the user's reads .grad. Such a weight waits for optimizer.step()."""
    return len(torch_internals.accumulation_hooks(parameter)) > 1


def _settings(rule: Rule) -> tuple[object, ...]:
    """Reading a rate that is on the device would wait for it."""
    values = map(rule.group.get, rule.optimizer.defaults)
    return tuple(
        torch_internals.version(each) if isinstance(each, Tensor) else each for each in values
    )
