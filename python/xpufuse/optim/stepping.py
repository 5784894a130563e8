"""Shares a parameter group between a back end's kernel and PyTorch's own step."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpufuse.backends import Backend, backend_for
from xpufuse.errors import ArgumentError
from xpufuse.ops.arguments import describe
from xpufuse.ops.eligibility import MOST_DIMENSIONS, is_observed, why_not_plain
from xpufuse.ops.finite import RETIRED, is_finite, is_kernel_at_fault, retire
from xpufuse.ops.operator import Choice
from xpufuse.switches import switches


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


def step(
    optimizer: torch.optim.Optimizer, rule_type: type[Rule], closure: Callable[[], Any] | None
) -> Any:
    with torch.enable_grad():
        loss = None if closure is None else closure()
    with torch.set_grad_enabled(optimizer.defaults.get("differentiable", False)):
        for group in optimizer.param_groups:
            _step_group(rule_type(optimizer, group))
    return loss


def _step_group(rule: Rule) -> None:
    if torch.compiler.is_compiling():
        rule.reference(rule.slots())
        return
    reason = _why_not_group(rule)
    shares: dict[torch.device | str, list[Slot]] = defaultdict(list)
    for slot in rule.slots():
        shares[reason or _why_not_slot(slot) or slot.parameter.device].append(slot)

    for where, slots in shares.items():
        backend = where if isinstance(where, str) else backend_for(where.type)
        if isinstance(backend, str) or (rule.name, "fused") in backend.retired:
            Choice({"fused": backend if isinstance(backend, str) else RETIRED}).announce(rule.name)
            rule.reference(slots)
            continue
        Choice({}, "fused", backend).announce(rule.name)
        if switches.check_finite:
            for slot in slots:
                _run_checked(backend, rule, slot)
        else:
            _run_kernel(backend, rule, slots)


def _why_not_group(rule: Rule) -> str | None:
    if rule.group.get("differentiable") or rule.group.get("capturable"):
        return "the step is differentiable or capturable"
    if any(value is not None for value in rule.scaler_state().values()):
        return "with fused=True, GradScaler leaves the unscaling to PyTorch's step"
    if is_observed():
        return "a dispatch mode is active"
    return None


def _why_not_slot(slot: Slot) -> str | None:
    parameter, grad, _ = slot
    if reason := why_not_plain((parameter, grad)):
        return reason
    if grad.dtype != parameter.dtype or grad.is_neg():
        return "the gradient is stored differently from its parameter"
    if parameter.dim() > MOST_DIMENSIONS or not (
        parameter.is_contiguous()
        or (parameter.dim() > 1 and parameter.movedim(1, -1).is_contiguous())
    ):
        return "the parameter is neither contiguous nor channels-last"
    return None


def _run_kernel(backend: Backend, rule: Rule, slots: Sequence[Slot]) -> None:
    names = rule.state_names()
    unused = [None] * (3 - len(names))
    for parameter, _, state in slots:
        for name in names:
            # A checkpoint may come from a model in the other layout.
            if state.get(name) is not None:
                state[name] = _laid_out_like(parameter, name, state[name])
    grads = [_laid_out_like(slot.parameter, "grad", slot.grad) for slot in slots]
    fields = [
        (parameter, grad, [state[name] for name in names] + unused, count)
        for (parameter, _, state), grad, count in zip(
            slots, grads, rule.count_steps(slots), strict=True
        )
    ]
    kernel = getattr(backend.kernels, f"{rule.name}_step")
    kernel(backend.stream(slots[0].parameter), fields, rule.options())
    # So that autograd notices a graph that saved the old values.
    torch.autograd.graph.increment_version([slot.parameter for slot in slots])


def _laid_out_like(parameter: Tensor, name: str, tensor: Tensor) -> Tensor:
    if tensor.shape != parameter.shape or tensor.device != parameter.device:
        raise ArgumentError(
            f"optimizer: {name} is {describe(tensor)} but its parameter is {describe(parameter)}"
        )
    if tensor.stride() == parameter.stride() and tensor.dtype == parameter.dtype:
        return tensor
    return torch.empty_like(parameter).copy_(tensor)


def _run_checked(backend: Backend, rule: Rule, slot: Slot) -> None:
    """Steps one parameter, keeping a copy from which PyTorch can redo the step."""
    if (rule.name, "fused") in backend.retired:
        rule.reference([slot])
        return

    def results(of: Slot) -> list[Tensor]:
        return [of.parameter, *(of.state[name] for name in rule.state_names())]

    state = {name: v.clone() if isinstance(v, Tensor) else v for name, v in slot.state.items()}
    before = Slot(slot.parameter.detach().clone(), slot.grad, state)
    _run_kernel(backend, rule, [slot])
    if all(map(is_finite, results(slot))):
        return
    rule.reference([before])
    if is_kernel_at_fault(results(slot), results(before)):
        retire(backend, rule.name, "fused")
        for ours, theirs in zip(results(slot), results(before), strict=True):
            ours.copy_(theirs)
