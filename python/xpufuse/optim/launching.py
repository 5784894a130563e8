"""Hands parameters and their state to a back end's kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xpufuse.backends import Backend
from xpufuse.errors import ArgumentError
from xpufuse.ops.arguments import describe
from xpufuse.ops.finite import is_finite, is_kernel_at_fault, retire
from xpufuse.optim.rule import Rule, Slot


def run_kernel(backend: Backend, rule: Rule, slots: Sequence[Slot]) -> None:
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


def run_checked(backend: Backend, rule: Rule, slot: Slot) -> None:
    """Steps one parameter, keeping a copy from which PyTorch can redo the step."""
    if (rule.name, "fused") in backend.retired:
        rule.reference([slot])
        return

    def results(of: Slot) -> list[Tensor]:
        return [of.parameter, *(of.state[name] for name in rule.state_names())]

    state = {name: v.clone() if isinstance(v, Tensor) else v for name, v in slot.state.items()}
    before = Slot(slot.parameter.detach().clone(), slot.grad, state)
    run_kernel(backend, rule, [slot])
    if all(map(is_finite, results(slot))):
        return
    rule.reference([before])
    if is_kernel_at_fault(results(slot), results(before)):
        retire(backend, rule.name, "fused")
        for ours, theirs in zip(results(slot), results(before), strict=True):
            ours.copy_(theirs)
