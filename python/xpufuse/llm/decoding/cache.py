"""Adds a token's keys and values to a cache of transformers, without copying the earlier ones."""

from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from xpufuse.llm.decoding.buffers import Buffer

SPARE_TOKENS = 64


class _Room:
    """Keys and values in memory that has spare places after each head's tokens."""

    __slots__ = "form", "keys", "spare", "values"

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.form = _form(keys), _form(values)
        self.spare = max(keys.shape[2] // 8, SPARE_TOKENS)
        self.keys, self.values = _with_room(keys, self.spare), _with_room(values, self.spare)


class _Settling:
    """An attribute that turns its layer back into a DynamicLayer before it is read or set."""

    def __set_name__(self, _: type, name: str) -> None:
        self.name = name

    def __get__(self, layer: Any, _: type) -> Any:
        return self if layer is None else getattr(layer.settled(), self.name)

    def __set__(self, layer: Any, value: object) -> None:
        setattr(layer.settled(), self.name, value)

    def __delete__(self, layer: Any) -> None:
        delattr(layer.settled(), self.name)


class GrowingLayer(DynamicLayer):  # type: ignore[misc]
    """What a DynamicLayer is while nothing but replays looks at its tokens.

    Whoever else does gets dense tensors of their own, as transformers would have made.
    """

    keys, values = _Settling(), _Settling()
    _room: _Room

    @classmethod
    def convert(cls, layer: Any) -> None:
        layer._room = _Room(layer.keys, layer.values)
        layer.__class__ = cls
        del vars(layer)["keys"], vars(layer)["values"]

    def settled(self) -> Any:
        return self._settle(lambda each: each.clone(memory_format=torch.contiguous_format))

    def get_seq_length(self, *_: object) -> int:
        return self._room.keys.shape[2]

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Beam search does this at every step, and the selection is a dense copy already."""
        self._settle(lambda each: each.index_select(0, beam_idx.to(each.device)))

    def _settle(self, copied: Callable[[Tensor], Tensor]) -> Any:
        self.__dict__.update(keys=copied(self._room.keys), values=copied(self._room.values))
        self.__class__ = DynamicLayer
        del self._room
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.settled().__reduce_ex__(protocol)


class Token:
    """A key and a value, whose memory each step overwrites."""

    __slots__ = "form", "key", "key_buffer", "value", "value_buffer"

    def __init__(
        self, key: Tensor, value: Tensor, buffer_of: Callable[[Tensor], Any] = Buffer
    ) -> None:
        self.key, self.value = key, value
        self.key_buffer, self.value_buffer = buffer_of(key), buffer_of(value)
        is_one = all(each.dim() == 4 and each.shape[2] == 1 for each in (key, value))
        self.form = (_form(key), _form(value)) if is_one else None

    def add_to(self, cache: Any, *args: Any, **kwargs: Any) -> Any:
        """`cache.update`, with results that may have gaps and must not reach the caller."""
        room = self._room_in(_dynamic_layer(cache, args[0])) if args and self.form else None
        if room is None:
            return cache.update(self.key.clone(), self.value.clone(), *args, **kwargs)
        keys, values = _one_longer(room.keys), _one_longer(room.values)
        self.key_buffer.store(keys)
        self.value_buffer.store(values)
        room.keys, room.values, room.spare = keys, values, room.spare - 1
        return keys, values

    def _room_in(self, layer: Any) -> _Room | None:
        """With a spare place, unless the token does not fit the layer."""
        if type(layer) is DynamicLayer:
            if not layer.keys.numel() or (_form(layer.keys), _form(layer.values)) != self.form:
                return None
            GrowingLayer.convert(layer)
        elif layer is None:
            return None
        room: _Room = layer._room
        if not room.spare:
            room = layer._room = _Room(room.keys, room.values)
        if room.form is not self.form:
            if room.form != self.form:
                return None
            room.form = self.form  # The next comparison is quicker.
        return room


def update_cache(cache: Any, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Stands for `cache.update` in a graph."""
    return Token(key, value).add_to(cache, *args, **kwargs)


def _dynamic_layer(cache: Any, index: int) -> Any:
    if type(cache).update is not Cache.update or "update" in vars(cache) or cache.offloading:
        return None
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    if type(layer) not in (GrowingLayer, DynamicLayer) or "update" in vars(layer):
        return None
    return layer if layer.is_initialized else None


def _form(tokens: Tensor) -> tuple[object, ...]:
    """All but their number."""
    return *tokens.shape[:2], *tokens.shape[3:], tokens.dtype, tokens.device


def _with_room(past: Tensor, spare: int) -> Tensor:
    batch, heads, length, features = past.shape
    with torch.inference_mode(False):
        memory = past.new_empty(batch, heads, length + spare, features)
    return memory[:, :, :length].copy_(past)


def _one_longer(past: Tensor) -> Tensor:
    batch, heads, length, features = past.shape
    return past.as_strided((batch, heads, length + 1, features), past.stride())
