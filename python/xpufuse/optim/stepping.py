"""Shares a parameter group between the back ends' kernels and PyTorch's own step."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xpufuse import recording
from xpufuse.optim.batch import Batch
from xpufuse.optim.rule import Factors, Rule
from xpufuse.optim.trial import why_not_by_trial
from xpufuse.runtime import backends, deferred_checks
from xpufuse.runtime.backends import Backend, backend_for
from xpufuse.runtime.eligibility import MOST_DIMENSIONS, device_type, is_observed, why_not_plain
from xpufuse.runtime.finite import RETIRED, checked
from xpufuse.runtime.private_names import warn_if_unsupported
from xpufuse.runtime.torch_internals import UNSUPPORTED, is_in_backward
from xpufuse.runtime.verdicts.ledger import budget
from xpufuse.switches import switches


def step_group(rule: Rule, parameters: Sequence[Tensor]) -> None:
    """The parameters are the rule's group's, or some of them."""
    objection = _why_not_group(rule)
    batches: dict[torch.device, Batch] = {}
    # In a warm step, this takes every parameter with one native call for each device.
    while not objection and parameters and (device := parameters[0].device) not in batches:
        backend = backends.loaded.get(device_type(parameters[0]), "")
        if isinstance(backend, str) or backend.retired or switches.check_finite:
            break
        if backend.why_not(parameters[0], f"{rule.name}_step"):
            break
        if why_not_by_trial(rule, backend, parameters[0]):
            break
        batches[device] = Batch(rule, backend, parameters[0])
        parameters = batches[device].add_ready(parameters)
    if parameters:
        with torch.set_grad_enabled(rule.optimizer.defaults.get("differentiable", False)):
            _share_out(rule, parameters, objection, batches)
    for batch in batches.values():
        batch.launch()
    if not objection and budget.spent and not is_in_backward():  # A training step is over.
        budget.renew()


def step_parameter(rule: Rule, parameter: Tensor, gradient: Tensor | Factors) -> None:
    """Factors are for a contiguous fp32 matrix, and a product that has a kernel."""
    deferred_checks.finish()
    if isinstance(gradient, Factors):
        backend = _why_not_group(rule) or _backend_of(rule, parameter, parameter)
        if not (isinstance(backend, str) or switches.check_finite):
            batch = Batch(rule, backend, parameter)
            is_declined = why_not_by_trial(rule, backend, parameter, gradient)
            if not is_declined and batch.add(parameter, gradient):
                return batch.launch("from factors")
        gradient = gradient.product()
    parameter.grad = gradient
    step_group(rule, [parameter])


def objections_to_group(rule: Rule) -> list[str]:
    """Why PyTorch would now step some of the group's parameters."""
    if objection := _why_not_group(rule):
        return [objection]
    trained = (each for each in rule.group["params"] if each.requires_grad)
    found = (_backend_of(rule, each, each) for each in trained)
    return [each for each in found if isinstance(each, str)]


def _share_out(
    rule: Rule, parameters: Sequence[Tensor], objection: str | None, batches: dict[Any, Batch]
) -> None:
    """Adds each parameter to its device's batch, and gives the rest PyTorch's step."""
    declined: dict[str, list[Tensor]] = {}
    for parameter in parameters:
        if (grad := parameter.grad) is None:
            continue
        backend = objection or _backend_of(rule, parameter, grad)
        if isinstance(backend, str):
            declined.setdefault(backend, []).append(parameter)
            continue
        batch = batches.get(parameter.device) or Batch(rule, backend, parameter)
        if not batch.add(parameter, grad):
            declined.setdefault("the state is not in PyTorch's usual form", []).append(parameter)
        elif switches.check_finite:
            _launch_checked(batch, parameter)
        else:
            batches[parameter.device] = batch
    for reason, own in declined.items():
        recording.announce(rule.name, "torch", "reference", [("fused", reason)])
        rule.reference(own, rule.optimizer.state)


def _launch_checked(batch: Batch, parameter: Tensor) -> None:
    """Steps a batch of one parameter, and keeps a copy on which PyTorch can redo that."""
    rule, twin = batch.rule, parameter.detach().clone()
    state = rule.optimizer.state.get(parameter, {})
    twin.grad, twins_state = parameter.grad, copy.deepcopy(state)

    def reference() -> list[Tensor]:
        rule.reference([twin], {twin: twins_state})
        return [twin, *(twins_state[name] for name in rule.state_names())]

    batch.launch()
    ours = [parameter, *(state[name] for name in rule.state_names())]
    if (right := checked(batch.backend, rule.name, "fused", ours, reference)) is not ours:
        for tensor, value in zip(ours, right, strict=True):
            tensor.copy_(value)


def _why_not_group(rule: Rule) -> str | None:
    group, optimizer = rule.group, rule.optimizer
    if UNSUPPORTED:
        warn_if_unsupported()
        return UNSUPPORTED
    if is_observed():
        return "a dispatch mode is active"
    if group.get("differentiable"):
        return "the step is differentiable"
    for number in (group["lr"], *group.get("betas", ())):
        if isinstance(number, Tensor) and not number.is_cpu:
            return "the rate or a beta is on the device, and reading it would wait"
    if group.get("capturable") and any(parameter.is_cpu for parameter in group["params"]):
        return "the step is capturable, but a parameter is on the CPU"
    if any(getattr(optimizer, name, None) is not None for name in ("grad_scale", "found_inf")):
        return "with fused=True, GradScaler leaves the unscaling to PyTorch's step"
    return None


def _backend_of(rule: Rule, parameter: Tensor, grad: Tensor) -> Backend | str:
    """The back end whose kernel can step the parameter, or why none can."""
    if reason := why_not_plain((parameter, grad)):
        return reason
    if grad.dtype != parameter.dtype or grad.device != parameter.device or grad.is_neg():
        return "the gradient is stored differently from its parameter"
    rank = parameter.dim()
    if rank > MOST_DIMENSIONS or not (
        parameter.is_contiguous() or (rank > 1 and parameter.movedim(1, -1).is_contiguous())
    ):
        return "the parameter is neither contiguous nor channels-last"
    backend = backend_for(device_type(parameter))
    if isinstance(backend, str):
        return backend
    if backend.is_retired(rule.name, "fused"):
        return RETIRED
    lack = backend.why_not(parameter, f"{rule.name}_step")
    return lack or why_not_by_trial(rule, backend, parameter) or backend
