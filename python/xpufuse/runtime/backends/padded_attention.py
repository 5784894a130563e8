"""cuDNN's attention on lengths that are rounded up, so that many of them share one plan."""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.runtime import torch_internals
from xpufuse.runtime.backends.device_graphs import is_capturing
from xpufuse.runtime.recorder import each_time

TILE = 64
# cuDNN numbers its draws by tiles of this many queries, so filling the last one changes none.
DROPOUT_TILE = 16
# The generator's offset moves by a multiple of this.
PHILOX_WORDS = 4


class Call(NamedTuple):
    """The arguments of PyTorch's scaled_dot_product_attention."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout: float
    is_causal: bool
    scale: float | None
    grouped: bool


def attend(call: Call) -> Tensor:
    query, key, value, mask, dropout, is_causal, scale, grouped = call
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=grouped
    )


@each_time
def attend_padded(call: Call) -> Tensor:
    """For a call that cuDNN takes. It drops the same weights, and leaves the same generator."""
    query, queries, keys = call.query, call.query.shape[2], call.key.shape[2]
    tile = DROPOUT_TILE if call.dropout else TILE
    if queries % tile == keys % tile == 0 or (call.is_causal and queries > keys):
        return attend(call)
    # A device graph cannot set the generator back, and it makes up for a plan of its own.
    if is_capturing():
        return attend(call)
    if not call.dropout:
        return _padded(call, tile)
    return _padded_with_dropout(call) if _keeps_dropout(query.device, query.dtype) else attend(call)


def _padded_with_dropout(call: Call) -> Tensor:
    generator = torch.cuda.default_generators[call.query.get_device()]
    start = generator.get_offset()
    out = _padded(call, DROPOUT_TILE)
    if generator.get_offset() != start:  # A selective checkpoint recomputes without drawing.
        weights = math.prod(call.query.shape[:3]) * call.key.shape[2]
        generator.set_offset(start + _round_up(weights, PHILOX_WORDS))
    return out


def _padded(call: Call, tile: int) -> Tensor:
    queries, keys = call.query.shape[2], call.key.shape[2]
    rows, columns = _round_up(queries, tile), _round_up(keys, tile)
    query, key = _with_tokens(call.query, rows), _with_tokens(call.key, columns)
    # PyTorch finds a backward plan by the inputs' strides, though the plan holds those of the
    # output's gradient too. A spare token keeps ours apart from the plans of unpadded calls.
    value = _with_tokens(call.value, columns + 1)[:, :, :columns]
    # No query that counts is late enough to see the added keys of a causal call.
    mask = None if call.is_causal else _padded_mask(call, rows, columns)
    out = attend(Call(query, key, value, mask, *call[4:]))
    return torch.empty_like(call.query).copy_(out.transpose(1, 2)[:, :queries].transpose(1, 2))


def _with_tokens(x: Tensor, tokens: int) -> Tensor:
    return F.pad(x.transpose(1, 2), (0, 0, 0, 0, 0, tokens - x.shape[2])).transpose(1, 2)


def _padded_mask(call: Call, rows: int, columns: int) -> Tensor:
    """Hides the added keys. The added queries see every key, so that their results are finite."""
    query, keys = call.query, call.key.shape[2]
    mask = query.new_zeros(1, 1, 1, keys) if call.mask is None else call.mask
    if mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), _bias_for_false(query.device, query.dtype))
    mask = F.pad(mask.expand(*mask.shape[:-1], keys), (0, columns - keys), value=-math.inf)
    return mask if mask.shape[-2] == 1 else F.pad(mask, (0, 0, 0, rows - mask.shape[-2]))


@functools.cache
def _bias_for_false(device: torch.device, dtype: torch.dtype) -> float:
    """Some versions give cuDNN a finite one, so a query that sees no key attends to them all."""
    with torch_internals.unobserved():
        ones = torch.ones(1, 1, TILE, TILE, dtype=dtype, device=device)
        out = attend(Call(ones, ones, ones, ones == 0, 0.0, False, None, False))
        return torch.finfo(torch.float16).min if (out > 0).any() else -math.inf


@functools.cache
def _keeps_dropout(device: torch.device, dtype: torch.dtype) -> bool:
    """Neither cuDNN's numbering nor PyTorch's count of the draws is promised to stay as it is."""
    generator = torch.cuda.default_generators[device.index]
    start, found = generator.get_offset(), []
    with torch_internals.unobserved():
        # With equal scores and these values, the output is the mask itself.
        value = torch.eye(33, 64, dtype=dtype, device=device).repeat(3, 3, 1, 1)
        query = value.new_zeros(3, 3, 129, 64)
        for function in attend, _padded_with_dropout:
            try:
                out = function(Call(query, value, value, None, 0.5, False, None, False))
                found.append((out != 0, generator.get_offset()))
            finally:
                generator.set_offset(start)
        return torch.equal(found[0][0], found[1][0]) and found[0][1] == found[1][1]


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
