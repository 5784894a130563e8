"""The dropout mask that PyTorch's math path would draw, kept as a bit for each weight."""

import functools
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.runtime.backends import Backend, backend_for, stock
from xpufuse.runtime.eligibility import is_observed
from xpufuse.runtime.recorder import each_time

KEYS_PER_WORD = 32


@each_time
def draw_kept(like: Tensor, shape: Sequence[int], p: float) -> Tensor:
    """Leaves the generator as F.dropout would on weights of that shape, [..., keys].

    The result is int32 [..., words], as include/xpufuse/attention.h describes it.
    """
    if p == 1 or math.prod(shape) == 0:  # PyTorch draws nothing.
        return like.new_zeros((*shape[:-1], _words(shape[-1])), dtype=torch.int32)
    if not like.is_cpu:
        weights = like.new_ones(shape, dtype=stock.sdpa_dropout_dtype(like))
        return packed(F.dropout(weights, p) != 0)
    backend = None if is_observed() else backend_for("cpu")
    if isinstance(backend, Backend) and _draws_as_pytorch_does(backend):
        kept = _draw_natively(backend, torch.default_generator, shape, p)
        if kept is not None:
            return kept
    return packed(like.new_empty(shape, dtype=torch.bool).bernoulli_(1 - p))


def packed(keep: Tensor) -> Tensor:
    words = _words(keep.shape[-1])
    bits = F.pad(keep, (0, words * KEYS_PER_WORD - keep.shape[-1])).view(torch.uint8)
    places = torch.arange(8, dtype=torch.uint8, device=keep.device)
    bits = torch.unflatten(bits, -1, (-1, 8)) << places
    return bits.sum(-1, dtype=torch.uint8).view(torch.int32)


def unpacked(kept: Tensor, keys: int) -> Tensor:
    bits = kept[..., None] >> torch.arange(KEYS_PER_WORD, dtype=torch.int32, device=kept.device)
    keep: Tensor = (bits & 1).bool()
    return keep.flatten(-2)[..., :keys]


def _words(keys: int) -> int:
    return (keys + KEYS_PER_WORD - 1) // KEYS_PER_WORD


def _draw_natively(
    backend: Backend, generator: torch.Generator, shape: Sequence[int], p: float
) -> Tensor | None:
    """bernoulli_ draws one number at a time, into a byte each. None if another thread drew too."""
    before = generator.get_state()
    state = before.clone()
    kept = state.new_empty((*shape[:-1], _words(shape[-1])), dtype=torch.int32)
    backend.on(state).draw_dropout_mask(
        state.view(torch.int64), 1 - p, shape[-1], kept.flatten(0, -2)
    )
    if not torch.equal(generator.get_state(), before):
        return None
    generator.set_state(state)
    return kept


@functools.cache
def _draws_as_pytorch_does(backend: Backend) -> bool:
    """Neither bernoulli_'s method nor the form of the state is promised to stay as it is."""
    if not hasattr(backend.kernels, "draw_dropout_mask"):
        return False
    ours, theirs = (torch.Generator().manual_seed(0) for _ in range(2))
    shape = (50, 70)
    keep = torch.empty(shape, dtype=torch.bool, device="cpu").bernoulli_(0.7, generator=theirs)
    try:
        kept = _draw_natively(backend, ours, shape, 1 - 0.7)
    except (ValueError, RuntimeError):
        return False
    is_same_mask = kept is not None and torch.equal(kept, packed(keep))
    return is_same_mask and torch.equal(ours.get_state(), theirs.get_state())
