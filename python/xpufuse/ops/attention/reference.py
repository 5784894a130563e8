"""What attention means, in plain PyTorch, whichever way its keys are stored."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.ops.attention.arguments import UNBOUNDED, AttentionArgs
from xpufuse.ops.attention.dropout import kept
from xpufuse.ops.attention.stock_dropout import unpacked
from xpufuse.runtime.backends import stock
from xpufuse.runtime.backends.stock_attention import Call, stock_attention
from xpufuse.runtime.eligibility import any_requires_grad


def attend(args: AttentionArgs, spelled_out: bool = False) -> Tensor:
    """`spelled_out` avoids PyTorch's fused kernels, which lack second and forward derivatives."""
    if args.is_dense:
        return _attend_dense(args, 0, None, spelled_out)
    outs = [args.value.new_empty(0, args.x.shape[1], args.value.shape[-1])]
    for sequence, rows in _sequences(args):
        # The last query stands at the last key.
        offset = sequence.key.shape[-2] - sequence.x.shape[-2]
        outs.append(_attend_dense(sequence, offset, rows, spelled_out)[0].transpose(0, 1))
    return torch.cat(outs)


def _sequences(args: AttentionArgs) -> Iterator[tuple[AttentionArgs, Tensor | None]]:
    """Each as a dense batch of one, with the numbers that its rows have for dropout."""
    tokens, heads, _ = args.x.shape
    starts = range(tokens + 1) if args.query_starts is None else args.query_starts.tolist()
    rows = torch.arange(heads * tokens, device=args.x.device).view(heads, tokens)
    pairs = zip(pairwise(starts), _histories(args, args.key), _histories(args, args.value))  # noqa: B905
    for index, ((first, last), key, value) in enumerate(pairs):
        x, key, value = [each.transpose(0, 1)[None] for each in (args.x[first:last], key, value)]
        slopes = None if args.slopes is None else args.slopes[index]
        yield args._replace(x=x, key=key, value=value, slopes=slopes), rows[:, first:last]


def _histories(args: AttentionArgs, stored: Tensor) -> Iterator[Tensor]:
    """Each sequence's keys or values, as [tokens, heads, features]."""
    if args.key_starts is not None:
        yield from (stored[first:last] for first, last in pairwise(args.key_starts.tolist()))
    elif args.block_tables is not None and args.context_lengths is not None:
        for table, length in zip(args.block_tables, args.context_lengths.tolist(), strict=True):
            blocks = stored[table[: math.ceil(length / stored.shape[2])]]
            yield blocks.transpose(1, 2).flatten(0, 1)[:length]


def _attend_dense(
    args: AttentionArgs, offset: int, rows: Tensor | None, spelled_out: bool
) -> Tensor:
    """Query i stands at key i + offset."""
    has_mask_to_drop = args.seed is not None or args.kept is not None
    if spelled_out or args.softcap or has_mask_to_drop or args.slopes is not None:
        return _spell_out(args, _bias(args, offset), rows)
    query, key, value = args.x, args.key, args.value
    mask, is_causal, grouped = stock_options(args, offset)
    is_narrow, is_masked = query.element_size() == 2, mask is not None and not _is_triangle(args)
    if grouped and not stock.sdpa_shares_key_heads(query, is_masked):
        if mask is not None and is_narrow and any_requires_grad((key, value)):
            return attend_by_key_head(args, mask)
        key, value, grouped = for_each_head(query, key), for_each_head(query, value), False
    call = Call(query, key, value, mask, args.dropout, is_causal, args.scale, grouped)
    return stock_attention(call)


def stock_options(args: AttentionArgs, offset: int = 0) -> tuple[Tensor | None, bool, bool]:
    """`attn_mask`, `is_causal` and `enable_gqa`, with which PyTorch's function does the same."""
    query, key, value = args.x, args.key, args.value
    is_triangle = _is_triangle(args)
    is_causal = False
    if is_triangle and offset == 0:  # Only a branch resolves a SymBool.
        is_causal = True
    grouped = min(query.dim(), key.dim(), value.dim()) > 2 and (
        _is_grouped(query, key) or _is_grouped(query, value)
    )
    mask: Tensor | None = None
    if is_triangle and offset > 0 and stock.sdpa_takes_causal_bias(query):
        from torch.nn.attention.bias import causal_lower_right  # It imports the compiler.

        mask = causal_lower_right(query.shape[-2], key.shape[-2])
    elif not is_causal:
        mask = _bias(args, offset)
        mask = mask.view(1, -1) if mask is not None and mask.dim() < 2 else mask
    return mask, is_causal, grouped


def attend_by_key_head(args: AttentionArgs, mask: Tensor) -> Tensor:
    """The query heads that share a key head become one long head.

    Repeating the keys would round each copy's gradient to 16 bits before they are summed.
    """
    batch, heads, queries, features = args.x.shape
    key_heads, keys = args.key.shape[1:3]
    group = heads // key_heads
    mask = mask[(None,) * (4 - mask.dim())]
    if mask.shape[1] != 1 or mask.shape[2] != 1:
        own_heads = 1 if mask.shape[1] == 1 else key_heads
        mask = mask.expand(-1, own_heads * group, queries, keys)
        mask = mask.reshape(mask.shape[0], own_heads, group * queries, keys)
    query = args.x.reshape(batch, key_heads, group * queries, features)
    call = Call(query, args.key, args.value, mask, args.dropout, False, args.scale, False)
    out = torch.unflatten(stock_attention(call), 2, (group, queries))
    # Tokens before heads, as PyTorch's kernel lays them out.
    return out.movedim(3, 1).flatten(2, 3).transpose(1, 2)


def _is_triangle(args: AttentionArgs) -> bool:
    return args.left == UNBOUNDED and args.right == 0 and args.mask is None


def for_each_head(query: Tensor, shared: Tensor) -> Tensor:
    if min(query.dim(), shared.dim()) > 2 and _is_grouped(query, shared):
        return shared.repeat_interleave(query.shape[-3] // shared.shape[-3], -3)
    return shared


def _is_grouped(query: Tensor, shared: Tensor) -> bool:
    if shared.shape[-3] < query.shape[-3]:  # noqa: SIM103 (only a branch resolves a SymBool)
        return True
    return False


def _bias(args: AttentionArgs, offset: int) -> Tensor | None:
    """The mask, the window and ALiBi as one mask."""
    mask, left, right = args.mask, args.left, args.right
    if left == UNBOUNDED and right == UNBOUNDED and args.slopes is None:
        return mask
    queries = torch.arange(args.x.shape[-2], device=args.x.device)
    ahead = torch.arange(args.key.shape[-2], device=args.x.device) - (queries[:, None] + offset)
    if args.slopes is not None:
        wide = torch.promote_types(args.x.dtype, torch.float32)
        mask = (-args.slopes.to(wide)[:, None, None] * ahead.abs())[None]
    if left == UNBOUNDED and right == UNBOUNDED:
        return mask
    visible = ahead <= right if left == UNBOUNDED else ahead >= -left
    if left != UNBOUNDED and right != UNBOUNDED:
        visible = visible & (ahead <= right)
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else mask.where(visible, -math.inf)


def _spell_out(args: AttentionArgs, mask: Tensor | None, rows: Tensor | None) -> Tensor:
    wide = torch.promote_types(args.x.dtype, torch.float32)
    query, key, value = [each.to(wide) for each in (args.x, args.key, args.value)]
    key, value = for_each_head(query, key), for_each_head(query, value)
    with torch.autocast(query.device.type, enabled=False):
        scores = query @ key.mT * args.scale
        if args.softcap:
            scores = args.softcap * torch.tanh(scores / args.softcap)
        if mask is not None:
            scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
        blind = (scores == -math.inf).all(-1, keepdim=True)
        weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
        return (_dropped(args, weights, rows) @ value).to(args.x.dtype)


def _dropped(args: AttentionArgs, weights: Tensor, rows: Tensor | None) -> Tensor:
    if args.kept is not None:
        keep = unpacked(args.kept, weights.shape[-1]).reshape(weights.shape)
    elif args.seed is not None:
        keep = kept(args.seed, args.dropout, weights.shape, rows)
    else:
        return F.dropout(weights, args.dropout)
    return weights * keep * (1 / (1 - args.dropout) if args.dropout < 1 else 0)
