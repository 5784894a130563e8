"""Traces a model's whole forward, in which each block is one call of its own recording.

To the model's code the cache looks like a static one of transformers: it has a fixed number of
places, and its length is a tensor. So one graph serves until the cache outgrows its room.
"""

import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from traceback import walk_stack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from transformers.cache_utils import DynamicCache, DynamicLayer
from transformers.utils import ModelOutput

from xpufuse.graph.effects import storages
from xpufuse.llm.decoding.cache import Form
from xpufuse.llm.decoding.calls import Call, Unrecognised, is_mask
from xpufuse.llm.decoding.leftovers import is_in_idle_hook
from xpufuse.llm.decoding.recording import Recording
from xpufuse.llm.decoding.static import Pages
from xpufuse.llm.decoding.tracing import Request, Tracer
from xpufuse.runtime.torch_internals import without_innermost_function_mode

MASK = "attention_mask"


class Layout(NamedTuple):
    """Of a cache, and of the tokens that a call adds to it."""

    form: Form
    capacity: int
    is_sliding: tuple[bool, ...]
    tokens: int


class _StaticLayer(DynamicLayer):  # type: ignore[misc]
    """It has no keys to show."""

    def __init__(self, is_sliding: bool, length: Tensor, capacity: int, needs_mask: bool) -> None:
        self.is_sliding, self.is_initialized, self.is_compileable = is_sliding, True, needs_mask
        self.get_seq_length, self.get_mask_sizes = lambda: length, lambda _: (capacity, 0)


class ModelTracer(Tracer):
    """The graph takes Pages for the cache. Among the fields that it gives, that is None."""

    def __init__(self, request: Request, layout: Layout, adds_mask: bool = False) -> None:
        self._layout, self._cache = layout, DynamicCache()
        self._needs_mask = adds_mask or layout.tokens > 1 or request.call[1].get(MASK) is not None
        self._padding: Tensor | None = None
        self._masks: dict[Tensor, Tensor] = {}
        forward = partial(self._call_model, request.forward, adds_mask)
        super().__init__(request._replace(forward=forward))

    def _stand_in(self, cache: object, place: int) -> DynamicCache:
        form, capacity, is_sliding, _ = self._layout
        self.cache_place, self._pages = place, self._placeholder(place)
        length = torch.zeros((), dtype=torch.int64, device=form.device)
        node = self.graph.call_function(Pages.first_slot, (self._pages,))
        fake = self._bind(node, *self._fakes(length, ()))
        # Given a length without data, transformers would make a mask where none is needed.
        self._length = fake if self._needs_mask else length
        self._nodes[id(self._length)] = node
        facts = self._length, capacity, self._needs_mask
        self._cache.layers = [_StaticLayer(each, *facts) for each in is_sliding]
        return self._cache

    def _call_model(
        self, forward: Callable[..., Any], adds_mask: bool, /, *args: Any, **kwargs: Any
    ) -> tuple[Tensor | None, ...]:
        if adds_mask:
            kwargs[MASK] = self._length.new_ones(self._layout.form.batch, self._layout.capacity)
        self._padding = kwargs.get(MASK)
        out = forward(*args, **kwargs)
        if any(self._cache.layers):
            raise Unrecognised("its blocks leave out a layer of the cache")
        names, fields = (
            zip(*out.items(), strict=True) if isinstance(out, ModelOutput) else ((), out)
        )
        self.output: tuple[type, tuple[str, ...]] = type(out), names
        is_plain = all(isinstance(each, Tensor) or each is self._cache for each in fields)
        if type(fields) is not tuple or not is_plain:
            raise Unrecognised("it returns more than tensors and its cache")
        return tuple(None if each is self._cache else each for each in fields)

    def call_block(self, find: Callable[[Call], tuple[Recording, list[Any]]], call: Call) -> Any:
        with without_innermost_function_mode(), self._follower.in_traced_call():
            self._check_settings()
            recording, inputs = find(call)
        static, constants = recording.program.static, recording.constants
        if static is None or static.form not in (None, self._layout.form):
            raise Unrecognised("a block cannot be replayed on a cache of a fixed size")
        for cache, index in recording.layers(inputs):
            if cache is not self._cache or not cache.layers[index]:
                raise Unrecognised("its blocks do not update each layer of its cache once")
            cache.layers[index] = None  # What it would tell from now on is out of date.
        self._lookups.reads |= recording.reads

        def block(*inputs: Any) -> Tensor:
            return static.function(*inputs, *constants)

        inputs = [self._without_spare_places(each) if is_mask(each) else each for each in inputs]
        with without_innermost_function_mode(), self._follower.in_traced_call():
            node = self.graph.call_function(block, tuple(map(self._argument, inputs)))
            result = self._bind(node, *self._fakes(inputs[0].contiguous(), inputs[0].shape))
        return result if static.after_result is None else (result, *static.after_result)

    def unshared_weights(self) -> set[Node]:
        """The passes would not know that a write to one of the others changes two."""
        owners = Counter(storage for each in self.constants for storage in storages(each))
        unshared = [x for x in self.constants if all(owners[each] == 1 for each in storages(x))]
        return {self._nodes[id(each)] for each in unshared}

    def _without_spare_places(self, mask: Tensor) -> Tensor:
        """A causal mask hides them already, but another might not."""
        if mask not in self._masks:
            places = torch.arange(self._layout.capacity, device=mask.device)
            hidden = -torch.inf if mask.is_floating_point() else 0
            is_spare = places >= self._length + self._layout.tokens
            self._masks[mask] = mask.masked_fill(is_spare, hidden)
        return self._masks[mask]

    def _add_call(self, func: Any, name: str, given: Any) -> Any:
        args, batch = given[0], self._layout.form.batch
        if name == "view" and args[0] is self._padding and args[1:] == (batch, -1):
            return self._padding  # GPT-2's, which changes nothing.
        if name == "requires_grad_" and is_in_idle_hook():
            return args[0]
        result = super()._add_call(func, name, given)
        # An idle cast gives the very tensor, which LongRoPE then stores where it was.
        is_idle = name == "to" and self._nodes[id(result)] is self._nodes[id(args[0])]
        return args[0] if is_idle else result

    def _argument(self, value: Any) -> Any:
        if value is not None and value is self._padding:
            callers = (frame.f_globals["__name__"] for frame, _ in walk_stack(sys._getframe()))
            if "transformers.masking_utils" not in callers:  # Only that expects the spare places.
                raise Unrecognised(f"it reads its {MASK} itself")
        return self._pages if value is self._cache else super()._argument(value)
