"""What a module's recordings assume of it: the same modules, attributes, hooks and weights."""

import importlib
import sys
from typing import Any

from torch import Tensor, nn

from xpufuse.capture.forward import Forward
from xpufuse.llm.decoding.lookups import COLLECTING_MODULE, HOOKS, Lookups, Reads
from xpufuse.runtime.backends.device_graphs import bytes_spanned
from xpufuse.runtime.eligibility import PLAIN_TYPES

_native: Any = importlib.import_module("xpufuse._plans")


class ModuleState:
    """Values may change in place, as recordings read each weight where it lives."""

    def __init__(self, module: nn.Module) -> None:
        """The module's own hooks run around its forward, so they do not matter."""
        _, *inner = modules = [*module.modules()]
        hooks = [each for one in inner for name in HOOKS for each in vars(one)[name].values()]
        hooks += [each.forward for each in inner if _is_wrapped(each)]
        self._has_hooks = bool(hooks)
        self._all_collect = all(getattr(x, "__module__", None) == COLLECTING_MODULE for x in hooks)
        self._is_training = any(each.training for each in modules)
        self._kind, self._is_allocated = type(module), True
        self._snapshots: list[Any] = []
        self._kept: list[Any] = []
        self.reads: Reads = {}
        self.watch(Lookups(module).reads)

    def objection(self) -> str | None:
        """Why this call has to run the module's own code."""
        if self._has_hooks and (not self._all_collect or _may_be_collecting()):
            return "a module in it has a hook or a wrapper"
        if not self._is_allocated:
            return "a weight's storage is too small for it"
        return "it is in training mode" if self._is_training else None

    def holds(self, module: nn.Module) -> bool:
        return type(module) is self._kind and all(map(_native.Snapshot.holds, self._snapshots))

    def watch(self, reads: Reads) -> None:
        fresh = {key: each for key, each in reads.items() if key not in self.reads}
        self.reads |= fresh
        items = [x for x in fresh.values() if not isinstance(x, Tensor) or _has_own_memory(x)]
        self._is_allocated &= all(_is_allocated(x) for x in items if isinstance(x, Tensor))
        if items:
            self._snapshots.append(_native.Snapshot(items, self._kept))


def _may_be_collecting() -> bool:
    """transformers adds its hooks on the first call that asks for hidden states or attention
    weights, and never removes them. Between such calls they do nothing."""
    collector = getattr(sys.modules[COLLECTING_MODULE], "_active_collector", None)
    return collector is None or bool(collector.get())


def _is_wrapped(module: nn.Module) -> bool:
    if isinstance(forward := module.forward, Forward):
        return forward.settings is not None
    return getattr(forward, "__func__", None) is not type(module).forward


def _has_own_memory(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and not (tensor.is_meta or tensor.is_sparse)


def _is_allocated(tensor: Tensor) -> bool:
    """It is not after `untyped_storage().resize_(0)`, by which offloading frees a weight."""
    end = int(tensor.storage_offset()) * tensor.itemsize + bytes_spanned(tensor)
    return not tensor.numel() or end <= tensor.untyped_storage().nbytes()
