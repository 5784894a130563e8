"""Adds a token's keys and values to a cache of transformers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from xpufuse.llm.decoding.buffers import Buffer

# The attribute by which the newest view of the keys, and no older one, may grow into the rest of
# their memory. It holds the view of the values, the number of spare places, and the token's form.
_ROOM = "_xpufuse_room"
_NO_ROOM = None, 0, None
SPARE_TOKENS = 64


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
        """`cache.update`, which would copy all the earlier tokens."""
        layer = _dynamic_layer(cache, args[0]) if args and self.form else None
        if layer is None or not self._lengthen(layer):
            return cache.update(self.key.clone(), self.value.clone(), *args, **kwargs)
        self.key_buffer.store(layer.keys)
        self.value_buffer.store(layer.values)
        return layer.keys, layer.values

    def _lengthen(self, layer: Any) -> bool:
        """By one place, unless the token does not fit the layer."""
        keys, values = layer.keys, layer.values
        own_values, spare, form = vars(keys).pop(_ROOM, _NO_ROOM)
        if not (spare and values is own_values and (form is self.form or form == self.form)):
            if not keys.numel() or (_form(keys), _form(values)) != self.form:
                return False
            spare = max(keys.shape[2] // 8, SPARE_TOKENS)
            keys, values = _with_room(keys, spare), _with_room(values, spare)
        layer.keys, layer.values = _one_longer(keys), _one_longer(values)
        vars(layer.keys)[_ROOM] = layer.values, spare - 1, self.form
        return True


def update_cache(cache: Any, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Stands for `cache.update` in a graph."""
    return Token(key, value).add_to(cache, *args, **kwargs)


def _dynamic_layer(cache: Any, index: int) -> Any:
    if type(cache).update is not Cache.update or "update" in vars(cache) or cache.offloading:
        return None
    layer: Any = cache.layers[index] if index < len(cache.layers) else None
    if type(layer) is not DynamicLayer or "update" in vars(layer):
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
