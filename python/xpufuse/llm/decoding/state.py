"""What a module's recordings assume of it: the same modules, attributes, hooks and weights."""

import importlib
import sys
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from xpufuse.capture.entries import Entry
from xpufuse.capture.forward import Forward
from xpufuse.llm.decoding.leftovers import is_idle_hook
from xpufuse.llm.decoding.likeness import are_alike, contents_of
from xpufuse.llm.decoding.lookups import COLLECTING_MODULE, HOOKS, Lookups, Reads
from xpufuse.runtime.backends.device_graphs import bytes_spanned
from xpufuse.runtime.eligibility import PLAIN_TYPES
from xpufuse.runtime.torch_internals import CALL_SLOT

_native: Any = importlib.import_module("xpufuse._plans")

_OWNERS = "_modules", "_parameters", "_buffers"


class ModuleState:
    """Values may change in place, as recordings read each weight where it lives."""

    def __init__(self, module: nn.Module) -> None:
        """The module's own hooks run around its forward, so they do not matter."""
        _, *inner = module.modules()
        hooks = [each for one in inner for name in HOOKS for each in vars(one)[name].values()]
        hooks = [each for each in hooks if not is_idle_hook(each)]
        hooks += [each.forward for each in inner if _is_wrapped(each)]
        self._has_hooks = bool(hooks)
        self._all_collect = all(getattr(x, "__module__", None) == COLLECTING_MODULE for x in hooks)
        self._kind, self._is_allocated = type(module), True
        self._weights = weights_of(module)
        self._placements: list[Any] = []
        owners = [vars(each)[name] for each in (module, *inner) for name in _OWNERS]
        self._owners = _native.Snapshot(owners, kept := [*owners]), kept
        # The snapshots of all else, and what they need alive. A thread takes both at once.
        self._watched: tuple[list[Any], list[Any]] = [], []
        # Each item of those snapshots, with what it held at first.
        self._contents: dict[Hashable, tuple[Any, tuple[Any, ...]]] = {}
        self._lookalikes: dict[int, Any] = {}
        self.reads: Reads = {}
        # The recordings that were made in this state, by family and by call.
        self.families: dict[Hashable, dict[Hashable, Any]] = {}
        self.watch(Lookups(module).reads)

    def objection(self) -> str | None:
        """Why this call has to run the module's own code."""
        if self._has_hooks and (not self._all_collect or _may_be_collecting()):
            return "a module in it has a hook or a wrapper"
        return None if self._is_allocated else "a weight's storage is too small for it"

    def holds(self, module: nn.Module) -> bool:
        snapshots, _kept = self._watched
        return type(module) is self._kind and _all_hold(snapshots) and _all_hold(self._placements)

    def has_same_weights(self) -> bool:
        """Quick enough to ask at each training step."""
        return bool(self._owners[0].holds()) and _all_hold(self._placements)

    def may_return(self, weights: set[int]) -> bool:
        """Whether it is worth keeping for a module with these. It must keep no old one alive."""
        return bool(self.families) and self._weights <= weights and _all_hold(self._placements)

    def resumes(self, module: nn.Module) -> bool:
        """Whether everything has its old value again. If so, the state holds from now on."""
        lookalikes: dict[int, Any] = {}
        pairs = [*self._contents.values()]
        if not all(are_alike(old, contents_of(item), lookalikes) for item, old in pairs):
            return False
        # The whole model's state takes over its blocks' reads.
        for key in self._lookalikes.keys() - self._contents.keys():
            self.reads.pop(key, None)
        self.reads.update(lookalikes.items())
        self._lookalikes, kept = lookalikes, [*lookalikes.values()]
        self._watched = [_native.Snapshot([item for item, _ in pairs] + kept, kept)], kept
        return self.holds(module)

    def watch(self, reads: Reads) -> None:
        tensors, others = [], {}
        for key, each in reads.items():
            if not isinstance(each, Tensor):
                if key not in self._contents:
                    others[key] = each, contents_of(each)
            elif key not in self.reads and _has_own_memory(each):
                tensors.append(each)
        self.reads |= {key: each for key, each in reads.items() if key not in self.reads}
        self._contents |= others
        self._is_allocated &= all(map(_is_allocated, tensors))
        snapshots, kept = self._watched
        if tensors:
            self._placements.append(_native.Snapshot(tensors, kept))
        if others:
            snapshots.append(_native.Snapshot([each for each, _ in others.values()], kept))


def weights_of(module: nn.Module) -> set[int]:
    return {*map(id, module.parameters()), *map(id, module.buffers())}


def _all_hold(snapshots: list[Any]) -> bool:
    return all(map(_native.Snapshot.holds, snapshots))


def _may_be_collecting() -> bool:
    """transformers adds its hooks on the first call that asks for hidden states or attention
    weights, and never removes them. Between such calls they do nothing."""
    collector = getattr(sys.modules[COLLECTING_MODULE], "_active_collector", None)
    return collector is None or bool(collector.get())


def _is_wrapped(module: nn.Module) -> bool:
    if not isinstance(vars(module).get(CALL_SLOT), Entry | None):  # By Module.compile().
        return True
    if isinstance(forward := module.forward, Forward):
        return forward.settings is not None
    return getattr(forward, "__func__", None) is not type(module).forward


def _has_own_memory(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and not (tensor.is_meta or tensor.is_sparse)


def _is_allocated(tensor: Tensor) -> bool:
    """It is not after `untyped_storage().resize_(0)`, by which offloading frees a weight."""
    end = int(tensor.storage_offset()) * tensor.itemsize + bytes_spanned(tensor)
    return not tensor.numel() or end <= tensor.untyped_storage().nbytes()
