"""Made-up attention of a call's class, for its trial."""

import math
from itertools import accumulate

import torch
from torch import Tensor

from xpufuse.ops.attention.arguments import AttentionArgs
from xpufuse.ops.attention.stock_dropout import KEYS_PER_WORD
from xpufuse.runtime.verdicts.samples import Sampler

# Lengths differ by up to this share, so that sequences end inside tiles and blocks.
_RAGGED = 1 / 8


def count_scores(args: AttentionArgs) -> int:
    """Those that the reference may hold at a time."""
    if args.is_dense:
        return math.prod(args.x.shape[:3]) * args.key.shape[2]
    _, queries, keys = _lengths(args)
    return args.x.shape[1] * keys * (queries if args.block_tables is not None else len(args.x))


def sample(args: AttentionArgs, draw: Sampler) -> AttentionArgs:
    key_heads = draw.few(args.key.shape[1])
    heads = key_heads * (args.x.shape[1] // args.key.shape[1])
    made = (_dense if args.is_dense else _packed)(args, draw, heads, key_heads)
    # With neither a seed nor a mask, the reference would draw from PyTorch's generator.
    has_seed = args.dropout > 0 and args.kept is None
    return made._replace(
        seed=draw.integers((2,), 2**31, torch.int32) if has_seed else None,
        trains=draw.trains and args.block_tables is None,
    )


def _dense(args: AttentionArgs, draw: Sampler, heads: int, key_heads: int) -> AttentionArgs:
    batch, queries, keys = draw.few(len(args.x)), *(draw.size(x.shape[2]) for x in args[:2])
    mask, kept = draw.broadcast(args.mask, (batch, heads, queries, keys)), args.kept
    if kept is not None:
        kept = draw.integers(
            (batch * heads * queries, -(-keys // KEYS_PER_WORD)), 2**31, kept.dtype
        )
    if mask is not None and mask.dtype == torch.bool and mask.dim():
        mask[(*(slice(None if stride else 1) for stride in mask.stride()[:-1]), slice(1))] = True
    return args._replace(
        x=_with(draw, args.x, batch, heads, queries),
        key=_with(draw, args.key, batch, key_heads, keys),
        value=_with(draw, args.value, batch, key_heads, keys),
        mask=mask,
        kept=kept,
    )


def _packed(args: AttentionArgs, draw: Sampler, heads: int, key_heads: int) -> AttentionArgs:
    sequences, queries, keys = _lengths(args)
    sequences, queries, keys = draw.few(sequences), draw.size(queries), draw.size(keys)
    shares = [1 - _RAGGED * (at % 3) / 2 for at in range(sequences)]
    of_queries, of_keys = ([math.ceil(size * x) for x in shares] for size in (queries, keys))
    slopes = draw.like(args.slopes, (sequences, heads), 1 / 16, positive=True)
    args = args._replace(
        x=_with(draw, args.x, sum(of_queries), heads),
        query_starts=_table(args.query_starts, [0, *accumulate(of_queries)]),
        slopes=slopes,
    )
    if args.block_tables is None:
        key, value = (_with(draw, each, sum(of_keys), key_heads) for each in args[1:3])
        starts = _table(args.key_starts, [0, *accumulate(of_keys)])
        return args._replace(key=key, value=value, key_starts=starts)

    block_size = args.key.shape[2]
    width = -(-keys // block_size)
    key, value = (_with(draw, each, sequences * width, key_heads, block_size) for each in args[1:3])
    blocks = torch.arange(sequences * width, dtype=args.block_tables.dtype).flip(0)
    return args._replace(
        key=key,
        value=value,
        block_tables=blocks.view(width, sequences).T.contiguous().to(args.block_tables.device),
        context_lengths=_table(args.context_lengths, of_keys),
    )


def _lengths(args: AttentionArgs) -> tuple[int, int, int]:
    """The number of sequences, and the queries and keys of a typical one."""
    tokens = len(args.x)
    sequences = max(tokens if args.query_starts is None else len(args.query_starts) - 1, 1)
    if args.block_tables is None:
        return sequences, -(-tokens // sequences), -(-len(args.key) // sequences)
    return sequences, -(-tokens // sequences), args.block_tables.shape[1] * args.key.shape[2]


def _with(draw: Sampler, tensor: Tensor, *sizes: int) -> Tensor:
    """Its own features after these sizes."""
    made: Tensor = draw.like(tensor, (*sizes, tensor.shape[-1]))
    return made


def _table(like: Tensor | None, values: list[int]) -> Tensor | None:
    return None if like is None else torch.tensor(values, dtype=like.dtype, device=like.device)
