"""Stores new tokens' keys and values in the blocks of a cache."""

import torch
from torch import Tensor

from xpufuse.ops.arguments import check_matches, refusal
from xpufuse.ops.attention.tables import PADDING_SLOT, check_slots, check_table, is_own_cache
from xpufuse.runtime.backends import Backend, backend_for
from xpufuse.runtime.choice import Choice
from xpufuse.runtime.eligibility import is_observed, why_not_eager, why_not_plain
from xpufuse.runtime.gradients import Tensors
from xpufuse.runtime.plans import prepared
from xpufuse.runtime.recorder import each_time, setting
from xpufuse.runtime.verdicts import ledger
from xpufuse.runtime.verdicts.classes import describe
from xpufuse.runtime.verdicts.samples import Sampler
from xpufuse.runtime.verdicts.verdict import Verdict

NAME = "write_paged_cache"


@prepared
def write_paged_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    """cache[slots[t] // block_size, :, slots[t] % block_size] = new[t], outside autograd.

    key and value are [tokens, heads, features], and the caches [blocks, heads, block_size,
    features]. A token whose slot is -1 is padding, and is not stored.
    """
    check_table(NAME, "slots", slots, key_cache, "[tokens]")
    for name, new, cache in (("key", key, key_cache), ("value", value, value_cache)):
        if cache.dim() != 4 or cache.shape[:3] != key_cache.shape[:3]:
            must = "be [blocks, heads, block_size, features], as the other is but for its features"
            raise refusal(NAME, f"{name}_cache", cache.shape, must)
        shape = (slots.shape[0], cache.shape[1], cache.shape[3])
        if new.shape != shape:
            must = f"be {list(shape)}, for {shape[0]} slots and a cache of {list(cache.shape)}"
            raise refusal(NAME, name, new.shape, must)
    for name, tensor in (("value", value), ("key_cache", key_cache), ("value_cache", value_cache)):
        check_matches(NAME, name, tensor, key, x_name="key")
    tensors = key, value, key_cache, value_cache, slots
    if is_observed() and not why_not_plain(tensors[:4]):
        torch.ops.xpufuse.write_paged_cache(key.detach(), value.detach(), *tensors[2:])
    else:
        _write(*tensors)


def _write(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    if not (is_own := setting(is_own_cache.get)):
        check_slots(NAME, slots, key_cache)
    slots = slots.to(key.device, non_blocking=True)
    tensors = key, value, key_cache, value_cache
    backend = why_not_eager(tensors) or backend_for(key.device.type)
    if not isinstance(backend, str):
        backend = backend.why_not(key, NAME) or _why_not_by_trial(backend, tensors) or backend
    if isinstance(backend, str):
        Choice((("fused", backend),)).announce(NAME)
        _reference(*tensors, slots)
        return
    Choice((), "fused", backend).announce(NAME)
    _launch(backend, *tensors, slots)
    if not is_own:
        _count_writes(key_cache, value_cache)


def _reference(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    real, block_size = slots != PADDING_SLOT, key_cache.shape[2]
    with torch.no_grad():
        for new, cache in ((key, key_cache), (value, value_cache)):
            cache[slots[real] // block_size, :, slots[real] % block_size] = new[real]


def _launch(backend: Backend, *tensors: Tensor) -> None:
    key, value, key_cache, value_cache, slots = tensors
    keys, values = dict(tokens=key, cache=key_cache), dict(tokens=value, cache=value_cache)
    backend.on(key).write_paged_cache(keys, values, slots)


def _why_not_by_trial(backend: Backend, tensors: Tensors) -> str | None:
    """It is only checked. The reference waits for the device, so it is no rival."""
    key, value, key_cache, _ = tensors
    if not (key.numel() and key_cache.numel() and ledger.is_measuring(backend, key)):
        return None

    def trial(is_timed: bool) -> Verdict:
        draw, block_size = Sampler(key.device, 256, 0, False), min(key_cache.shape[2], 256)
        new = [draw.like(each, (block_size + 1, *each.shape[1:])) for each in (key, value)]
        ours = [draw.like(x, (2, x.shape[1], block_size, x.shape[3])) for x in tensors[2:]]
        theirs = [each.clone() for each in ours]
        slots = torch.arange(block_size + 1, device=key.device).flip(0) * 2 - 1
        _launch(backend, *new, *ours, slots)
        _reference(new[0], new[1], theirs[0], theirs[1], slots)
        if all(map(torch.equal, ours, theirs)):
            return Verdict("ours", "it stores what PyTorch does")
        return Verdict("wrong", "it stores other values than PyTorch does")

    problem = f"{NAME}: fused, {describe((key.dtype, key.shape[1:], value.shape[1:]))}"
    return ledger.verdict_on(backend, key, problem, trial, has_rival=False).objection


@each_time
def _count_writes(*caches: Tensor) -> None:
    for cache in caches:
        if not cache.is_inference():
            torch.autograd.graph.increment_version(cache)


_library = torch.library.Library("xpufuse", "FRAGMENT")
_library.define(
    f"{NAME}(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, Tensor slots)"
    " -> ()"
)
_library.impl(NAME, _write, "CompositeExplicitAutograd")
torch.library.register_fake(f"xpufuse::{NAME}", lambda *_: None, lib=_library)
