"""Checks of the integer tensors that say where each sequence's tokens lie."""

from contextvars import ContextVar
from itertools import pairwise

import torch
from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.ops.arguments import refusal
from xpufuse.ops.attention.arguments import AttentionArgs
from xpufuse.runtime.backends import device_graphs
from xpufuse.runtime.recorder import each_time, setting

PADDING_SLOT = -1

# Set by decoding, whose tables are right by construction, and whose caches autograd never sees.
is_own_cache = ContextVar("is_own_cache", default=False)


def check_table(operator: str, name: str, table: Tensor, like: Tensor, form: str) -> None:
    """`form` names the dimensions. A table may stay on the CPU, where checking it needs no wait."""
    if (
        table.dtype not in (torch.int32, torch.int64)
        or table.dim() != form.count(",") + 1
        or not (table.is_cpu or table.device == like.device)
    ):
        raise refusal(operator, name, table, f"be int32 or int64 {form} on {like.device}")


def check_contents(operator: str, args: AttentionArgs) -> None:
    if not (args.is_dense or setting(is_own_cache.get)):
        _check_tables(operator, args)


@each_time
def _check_tables(operator: str, args: AttentionArgs) -> None:
    if is_capturing(args.x):
        return
    if args.query_starts is not None:
        _check_starts(operator, "cu_seqlens_q", args.query_starts, args.x.shape[0])
    if args.key_starts is not None:
        _check_starts(operator, "cu_seqlens_k", args.key_starts, args.key.shape[0])
    if args.block_tables is not None and args.context_lengths is not None:
        _check_blocks(operator, args.block_tables.cpu(), args.context_lengths.cpu(), args.key)


@each_time
def check_slots(operator: str, slots: Tensor, cache: Tensor) -> None:
    if is_capturing(cache):
        return
    capacity = cache.shape[0] * cache.shape[2]
    tokens: dict[int, int] = {}
    for token, slot in enumerate(slots.tolist()):
        if not PADDING_SLOT <= slot < capacity:
            raise refusal(operator, f"slots[{token}]", slot, f"be -1, or one of {capacity} slots")
        if slot != PADDING_SLOT and (first := tokens.setdefault(slot, token)) != token:
            raise ArgumentError(f"{operator}: slots[{first}] and slots[{token}] are both {slot}")


def is_capturing(tensor: Tensor) -> bool:
    """While a device graph is captured nothing may wait. The kernels stay in bounds regardless."""
    return not tensor.is_cpu and setting(device_graphs.is_capturing)


def _check_starts(operator: str, name: str, table: Tensor, tokens: int) -> None:
    starts = table.tolist()
    if starts[0] != 0 or starts[-1] != tokens:
        raise ArgumentError(
            f"{operator}: {name} runs from {starts[0]} to {starts[-1]} but must run from 0 to "
            f"the number of tokens, {tokens}"
        )
    for index, (before, start) in enumerate(pairwise(starts), 1):
        if start < before:
            raise refusal(operator, f"{name}[{index}]", start, f"not fall below {before}")


def _check_blocks(operator: str, tables: Tensor, lengths: Tensor, cache: Tensor) -> None:
    blocks, _, block_size, _ = cache.shape
    width = tables.shape[1]
    for sequence, length in enumerate(lengths.tolist()):
        if not 0 <= length <= width * block_size:
            must = f"be from 0 to {width * block_size}, for {width} blocks of {block_size}"
            raise refusal(operator, f"context_lengths[{sequence}]", length, must)
    lowest, highest = tables.aminmax() if tables.numel() else (0, 0)
    if int(lowest) >= 0 and int(highest) < blocks:
        return
    # What lies beyond a sequence's length is padding, and may be anything.
    used = torch.arange(width, device="cpu") * block_size < lengths[:, None]
    for sequence, index in (used & ((tables < 0) | (tables >= blocks))).nonzero()[:1].tolist():
        name, block = f"block_tables[{sequence}, {index}]", int(tables[sequence, index])
        raise refusal(operator, name, block, f"be one of the cache's {blocks} blocks")
