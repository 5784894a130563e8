"""Reaches the output layer and the loss of a model whose outermost code is not captured."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from xpufuse.capture.losses.lazy_logits import Layer, LazyLogits
from xpufuse.capture.losses.logits import LogitsViews
from xpufuse.runtime.torch_internals import has_output_hooks, is_recomputed, tree_map_only


class Head:
    """A model's last Linear, during one training call."""

    def __init__(self, module: nn.Module, keep_logits: bool) -> None:
        self.module, self.keep_logits = module, keep_logits
        self.views = LogitsViews()
        self.lazy_layers: list[Layer] = []

    def watch(self, run_model: Callable[[], Any]) -> Any:
        outer, current.head = current.head, self
        try:
            out = run_model()
        finally:
            current.head = outer
            self.views.unmark()
        for layer in self.lazy_layers:
            layer.settle()
        return _replace_lazy(_value_unless_spent, out) if self.lazy_layers else out

    def logits(self, x: Tensor, run_layer: Callable[[], Tensor]) -> Tensor:
        module: Any = self.module
        if has_output_hooks(module) or is_recomputed():
            return run_layer()
        if self.keep_logits or not torch.is_grad_enabled():
            self.views.mark(out := run_layer())
            return out
        logits = LazyLogits.linear(x, module.weight, module.bias)
        self.lazy_layers.append(logits.layer)
        return logits

    def settled(self, arguments: Any) -> Any:
        """As plain tensors, for a part of the model that comes after its head."""
        self.views.unmark()
        return _replace_lazy(LazyLogits.value, arguments) if self.lazy_layers else arguments


class _Current(threading.local):
    head: Head | None = None


current = _Current()


def _value_unless_spent(logits: LazyLogits) -> Tensor | None:
    layer = logits.layer
    layer.is_dropped = not layer.is_computed
    return None if layer.is_dropped else logits.value()


def _replace_lazy(replace: Callable[[LazyLogits], Any], tree: Any) -> Any:
    # Other containers, such as a key-value cache, would not come back whole.
    return tree_map_only(
        LazyLogits, replace, tree, is_leaf=lambda each: not isinstance(each, dict | list | tuple)
    )
