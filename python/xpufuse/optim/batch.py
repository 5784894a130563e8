"""The parameters of a group that one call of a back end's kernel steps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xpufuse import recording
from xpufuse.ops.arguments import refusal
from xpufuse.optim.rule import Factors, Rule
from xpufuse.runtime import torch_internals
from xpufuse.runtime.backends import Backend
from xpufuse.runtime.eligibility import device_type


class Batch:
    """Nothing is written before launch(). It lasts for one step, so it keeps no tensor alive."""

    def __init__(self, rule: Rule, backend: Backend, like: Tensor) -> None:
        self.rule, self.backend, self._like = rule, backend, like
        self._native = backend.kernels.ParameterBatch(
            device_type(like), like.get_device(), rule.state_names(), rule.counter_name
        )
        self._first_states: list[tuple[dict[str, Any], dict[str, Tensor]]] = []

    def add_ready(self, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        """Adds those that the kernel takes as they are, and returns the others with a gradient."""
        others: list[Tensor] = self._native.add_ready(parameters, self.rule.optimizer.state)
        return others

    def add(self, parameter: Tensor, gradient: Tensor | Factors) -> bool:
        """Whether it was added, if need be with its state started or in the parameter's layout."""
        names = self.rule.state_names()
        state = self.rule.optimizer.state[parameter] if names else {}
        if self._native.add(parameter, gradient, state, False):
            return True
        first = self.rule.first_state(parameter, state)
        # A checkpoint may come from a model in the other layout.
        for name in () if first else names:
            state[name] = _laid_out_like(parameter, name, state[name])
        if isinstance(gradient, Tensor):
            gradient = _laid_out_like(parameter, "grad", gradient)
        added: bool = self._native.add(parameter, gradient, state | first, bool(first))
        if added:
            self._first_states.append((state, first))
        return added

    def launch(self, kernel: str = "fused") -> None:
        native, backend, name = self._native, self.backend, self.rule.name
        if not native.parameters:
            return
        if recording.listeners:
            recording.announce(name, backend.name, kernel)
        options, stream = self.rule.options(), backend.stream(self._like)
        with torch_internals.profiler_scope(f"xpufuse::{name}_step"):
            if native.device_counters:
                torch_internals.add_to_each(native.device_counters, 1)
            getattr(backend.kernels, f"{name}_step")(stream, native, options)
        for state, first in self._first_states:
            state.update(first)
        # So that autograd notices a graph that saved the old values.
        torch.autograd.graph.increment_version(native.parameters)


def _laid_out_like(parameter: Tensor, name: str, tensor: Tensor) -> Tensor:
    if tensor.shape != parameter.shape or tensor.device != parameter.device:
        raise refusal("optimizer", name, tensor, "be like its parameter", parameter=parameter)
    if tensor.layout != torch.strided or (
        tensor.stride() == parameter.stride() and tensor.dtype == parameter.dtype
    ):
        return tensor
    return torch.empty_like(parameter).copy_(tensor)
