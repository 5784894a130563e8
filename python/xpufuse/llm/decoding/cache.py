"""Adds tokens' keys and values to a cache of transformers, without copying the earlier ones."""

import math
from typing import Any, NamedTuple, SupportsIndex

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer

# Capacities are multiples of this, so that most generations can use the same recordings.
LEAST_CAPACITY = 256
# Layers share allocations of up to this size. PyTorch's allocator is likely to give a later cache
# the same few addresses, and then the same device graph serves it.
MOST_SHARED_BYTES = 128 << 20


class Form(NamedTuple):
    """All that describes a layer's keys and values, but their number."""

    batch: int
    heads: int
    features: tuple[int, int]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, keys: Tensor, values: Tensor) -> "Form | None":
        if keys.dim() != 4 or keys.shape[:3] != values.shape[:-1] or keys.dtype != values.dtype:
            return None
        batch, heads, _, features = keys.shape
        return cls(batch, heads, (features, values.shape[3]), keys.dtype, keys.device)


class Room(NamedTuple):
    """Memory for `capacity` tokens in each head. It has zeros after the layer's own."""

    keys: Tensor
    values: Tensor
    form: Form
    capacity: int
    addresses: tuple[int, int]


class Extent(NamedTuple):
    """What some layers hold, and the room that they need for their next tokens."""

    form: Form
    length: int
    capacity: int
    has_room: bool


def _settling(name: str) -> property:
    """An attribute that turns its layer back into transformers' own before it is read or set."""
    return property(
        lambda layer: getattr(layer.settled(), name),
        lambda layer, value: setattr(layer.settled(), name, value),
        lambda layer: delattr(layer.settled(), name),
    )


class GrowingLayer(DynamicLayer):  # type: ignore[misc]
    """What a DynamicLayer is while nothing but our recordings looks at its tokens.

    Whoever else does gets dense tensors of their own, as transformers would have made.
    """

    keys, values = _settling("keys"), _settling("values")
    kind: Any = DynamicLayer
    room: Room
    length: int

    def tokens(self, start: int = 0) -> tuple[Tensor, Tensor]:
        room, count = self.room, self.length - start
        return room.keys.narrow(2, start, count), room.values.narrow(2, start, count)

    def attributes(self, keys: Tensor, values: Tensor) -> dict[str, Any]:
        """Those that transformers' own layer would have."""
        others = {name: each for name, each in vars(self).items() if name not in ("room", "length")}
        counts = {"cumulative_length": self.length} if self.is_sliding else {}
        return others | counts | {"keys": keys, "values": values}

    def settled(self) -> Any:
        copies = (each.clone(memory_format=torch.contiguous_format) for each in self.tokens())
        self.__dict__.update(self.attributes(*copies))
        self.__class__ = self.kind
        del self.room, self.length
        return self

    def get_seq_length(self, *_: object) -> int:
        return self.length

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if beam_idx.shape != (self.room.form.batch,):
            self.settled().reorder_cache(beam_idx)
            return
        for each in self.tokens():
            each.copy_(each.index_select(0, beam_idx.to(each.device)))

    def crop(self, *args: Any, **kwargs: Any) -> None:
        """Versions of transformers differ in what the argument means, so we ask theirs. Assisted
        decoding gives a tensor, for whose value they would wait several times."""
        plain = object.__new__(self.kind)
        plain.__dict__ = self.attributes(*self.tokens())
        plain.crop(*map(int, args), **kwargs)
        if (length := plain.keys.shape[2]) < self.length:
            for each in self.tokens(length):
                each.zero_()
            self.length = length

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.settled().__reduce_ex__(protocol)


class GrowingWindow(GrowingLayer, DynamicSlidingWindowLayer):  # type: ignore[misc]
    """Until its window is full, such a layer only appends too."""

    kind = DynamicSlidingWindowLayer
    cumulative_length = _settling("cumulative_length").getter(GrowingLayer.get_seq_length)


_GROWING = {each: kind for kind in (GrowingLayer, GrowingWindow) for each in (kind, kind.kind)}


def update_cache(
    cache: Any, key: Tensor, value: Tensor, index: int, *args: Any, **more: Any
) -> Any:
    """`cache.update`, with results that may have gaps and must not reach the caller."""
    tokens, part = key.shape[-2], slice(index, index + 1)
    extent = extent_for(cache, part, tokens)
    if not extent or extent.form != Form.of(key, value):
        return cache.update(key, value, index, *args, **more)
    (room,), layer = make_room(cache.layers[part], extent), cache.layers[index]
    room.keys.narrow(2, extent.length, tokens).copy_(key)
    room.values.narrow(2, extent.length, tokens).copy_(value)
    layer.length += tokens
    return layer.tokens()


def extent_for(cache: Any, part: slice, tokens: int) -> Extent | None:
    """Of these layers, if they are alike, and an update would only append to each."""
    if type(cache).update is not Cache.update or "update" in vars(cache) or cache.offloading:
        return None
    contents = {_contents(each, tokens) for each in cache.layers[part]}
    if len({each[:2] for each in contents}) != 1:
        return None
    form, length, capacity = contents.pop()
    if not (form and length):
        return None
    if not contents and length + tokens <= capacity:
        return Extent(form, length, capacity, True)
    step = max(LEAST_CAPACITY, 1 << (length + tokens).bit_length() >> 3)
    return Extent(form, length, math.ceil((length + tokens) / step) * step, False)


def make_room(layers: list[Any], extent: Extent) -> list[Room]:
    if not extent.has_room:
        _move(layers, *extent[:3])
    return [each.room for each in layers]


def _contents(layer: Any, tokens: int) -> tuple[Form | None, int, int]:
    """Its form, length and capacity. It has no form if it would do more than append the tokens."""
    kind = type(layer)  # isinstance() is slow with an abstract base class.
    if kind not in _GROWING or "update" in vars(layer):
        return None, 0, 0
    # Assisted decoding may crop a window by a tensor, and leave its length as one.
    length = int(layer.get_seq_length())
    if layer.is_sliding and length + tokens >= layer.sliding_window:
        return None, 0, 0
    if kind is _GROWING[kind]:
        return layer.room.form, length, layer.room.capacity
    form = Form.of(layer.keys, layer.values) if length else None
    return form if form and layer.keys.shape[2] == length else None, length, 0


def _tokens(layer: Any) -> tuple[Tensor, Tensor]:
    return layer.tokens() if isinstance(layer, GrowingLayer) else (layer.keys, layer.values)


def _move(layers: list[Any], form: Form, length: int, capacity: int) -> None:
    rows = form.batch, form.heads, capacity
    sizes = [math.prod(rows) * features for features in form.features]
    most = max(1, MOST_SHARED_BYTES // (sum(sizes) * form.dtype.itemsize or 1))
    for start in range(0, len(layers), most):
        group = layers[start : start + most]
        with torch.inference_mode(False):
            memory = torch.zeros(len(group) * sum(sizes), dtype=form.dtype, device=form.device)
        parts = memory.split([len(group) * size for size in sizes])
        halves = [
            part.view(len(group), *rows, features).unbind()
            for part, features in zip(parts, form.features, strict=True)
        ]
        for layer, keys, values in zip(group, *halves, strict=True):
            for new, old in zip((keys, values), _tokens(layer), strict=True):
                new.narrow(2, 0, length).copy_(old)
            room = Room(keys, values, form, capacity, (keys.data_ptr(), values.data_ptr()))
            vars(layer).update(room=room, length=length)
            layer.__class__ = _GROWING[type(layer)]
            vars(layer).pop("keys", None)
            vars(layer).pop("values", None)
