"""What a block's recordings assume of it: the same modules, attributes, hooks and weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from xpufuse.backends import Backend
from xpufuse.llm.decoding.calls import Unrecognised
from xpufuse.llm.decoding.hooks import is_collecting, only_collects
from xpufuse.ops.eligibility import PLAIN_TYPES

_HOOKS = "_forward_hooks", "_forward_pre_hooks"
# Hooks for backward passes and checkpoints, and the like.
_IRRELEVANT = vars(nn.Module()).keys() - {"_parameters", "_buffers", *_HOOKS}


class BlockState:
    """Values may change in place, as recordings read each weight where it lives."""

    def __init__(self, block: nn.Module, backend: Backend) -> None:
        modules = list(block.modules())
        # The block's own hooks run around its forward, so they keep their effect.
        hooks = [
            each for one in modules[1:] for name in _HOOKS for each in vars(one)[name].values()
        ]
        hooks += [each.forward for each in modules[1:] if _is_wrapped(each)]
        self._has_hooks, self._all_collect = bool(hooks), all(map(only_collects, hooks))
        self._is_training = any(module.training for module in modules)
        self._containers = list({id(each): each for each in _containers(block, modules)}.values())
        self._snapshot = backend.kernels.Snapshot(self._containers)
        self._contents = self._snapshot.contents()
        self._kinds = list({type(module) for module in modules})
        self._forwards = [kind.forward for kind in self._kinds]
        tensors = {id(each): each for each in self._contents if isinstance(each, Tensor)}
        self.tensor_ids = set(tensors)
        # A quantized weight replaces its parts or writes to them, but never moves one.
        parts = {id(part) for each in tensors.values() for part in vars(each).values()}
        self._tensors = [
            each for key, each in tensors.items() if key not in parts and _has_own_memory(each)
        ]
        self._aliases = [each.detach() for each in self._tensors]

    def objection(self) -> str | None:
        """Why this call has to run the block's own code."""
        if self._has_hooks and (not self._all_collect or is_collecting()):
            return "a module in it has a hook or a wrapper"
        return "it is in training mode" if self._is_training else None

    def holds(self) -> bool:
        return (
            self._snapshot.holds()
            and all(map(Tensor.is_set_to, self._tensors, self._aliases))
            and [kind.forward for kind in self._kinds] == self._forwards
        )

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undoes what a traced call does to the block's attributes, and objects to that."""
        copies = [copy.copy(each) for each in self._containers]
        try:
            yield
        finally:
            if not self._snapshot.holds():
                for container, original in zip(self._containers, copies, strict=True):
                    _restore(container, original)
                raise Unrecognised("it changes its own attributes")


def _restore(container: Any, original: Any) -> None:
    if isinstance(container, list):
        container[:] = original
    else:
        for key in container.keys() - original.keys():
            del container[key]
        container.update(original)


def _is_wrapped(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is not type(module).forward


def _has_own_memory(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN_TYPES and not (tensor.is_meta or tensor.is_sparse)


def _containers(block: nn.Module, modules: list[nn.Module]) -> Iterator[Any]:
    for module in modules:
        yield from (vars(module), module._modules)
        for name, value in vars(module).items():
            is_the_blocks = module is block and name in ("forward", *_HOOKS)
            if name not in _IRRELEVANT and not is_the_blocks:
                yield from _within(value, depth=3)


def _within(value: object, depth: int) -> Iterator[Any]:
    """Such as an adapter's scales, a configuration's fields or the parts of a quantized weight."""
    if isinstance(value, nn.Module) or type(value) in PLAIN_TYPES or callable(value) or not depth:
        return
    container = value if isinstance(value, dict | list) else getattr(value, "__dict__", None)
    if isinstance(container, dict | list):
        yield container
        for each in container.values() if isinstance(container, dict) else container:
            yield from _within(each, depth - 1)
