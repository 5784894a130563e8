"""Attention within each of several sequences, whose queries lie one after another.

Their keys and values do too, or lie in the blocks of a cache.
"""

from typing import Any

from torch import Tensor

from xpufuse.ops.arguments import check_matches, refusal
from xpufuse.ops.attention.arguments import AttentionArgs, Window, checked_options
from xpufuse.ops.attention.dropout import draw_seed
from xpufuse.ops.attention.operator import Attention
from xpufuse.ops.attention.tables import check_table
from xpufuse.runtime.autocast import autocast_all
from xpufuse.runtime.dispatch import register, route
from xpufuse.runtime.eligibility import any_requires_grad
from xpufuse.runtime.plans import prepared

_VARLEN = register(Attention("varlen_attention"))
_PAGED = register(Attention("paged_attention"))


@prepared
def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    window: Window = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """Attention on [tokens, heads, features], where sequence s has the tokens from cu_seqlens[s].

    A sequence's last query stands at its last key. Keys may have fewer heads than queries. A score
    is softcap · tanh(query · key · scale / softcap) - alibi_slopes[head] · distance.
    """
    name = _VARLEN.name
    query, key, value = autocast_all(query, key, value)
    _check_tensors(name, query, key, value, paged=False)
    check_table(name, "cu_seqlens_q", cu_seqlens_q, query, "[sequences + 1]")
    check_table(name, "cu_seqlens_k", cu_seqlens_k, query, "[sequences + 1]")
    sequences = cu_seqlens_q.shape[0] - 1
    if sequences < 0 or cu_seqlens_k.shape[0] != sequences + 1:
        must = "have one more entry than there are sequences, as must cu_seqlens_k"
        raise refusal(name, "cu_seqlens_q", cu_seqlens_q, must, cu_seqlens_k=cu_seqlens_k)
    fields = checked_options(name, query, scale, window, is_causal, dropout_p)
    fields.update(_bending(name, query, sequences, alibi_slopes, softcap))
    fields.update(dict(query_starts=cu_seqlens_q, key_starts=cu_seqlens_k))
    seed, trains = draw_seed(query) if dropout_p else None, any_requires_grad((query, key, value))
    return route(_VARLEN, AttentionArgs(query, key, value, seed=seed, trains=trains, **fields))[0]


@prepared
def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    context_lengths: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    is_causal: bool = True,
    scale: float | None = None,
    window: Window = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    """varlen_attention, with caches of [blocks, heads, block_size, features].

    Sequence s has context_lengths[s] keys, those of its queries included, in the blocks
    block_tables[s]. Without cu_seqlens_q each sequence has one query.
    """
    name = _PAGED.name
    _check_tensors(name, query, key_cache, value_cache, paged=True)
    check_table(name, "block_tables", block_tables, query, "[sequences, blocks]")
    check_table(name, "context_lengths", context_lengths, query, "[sequences]")
    sequences, source = query.shape[0], "token of the query"
    if cu_seqlens_q is not None:
        check_table(name, "cu_seqlens_q", cu_seqlens_q, query, "[sequences + 1]")
        sequences, source = cu_seqlens_q.shape[0] - 1, "sequence of cu_seqlens_q"
    tables = dict(block_tables=block_tables, context_lengths=context_lengths)
    for kind, table in tables.items():
        if table.shape[0] != sequences:
            raise refusal(name, kind, table.shape, f"have {sequences} rows, one for each {source}")
    if key_cache.shape[2] == 0:
        raise refusal(name, "key_cache", key_cache.shape, "not have empty blocks")
    fields = checked_options(name, query, scale, window, is_causal, 0.0)
    fields.update(_bending(name, query, sequences, alibi_slopes, softcap))
    fields.update(tables)
    args = AttentionArgs(query, key_cache, value_cache, query_starts=cu_seqlens_q, **fields)
    tensors = query, key_cache, value_cache
    objection = "the kernels for caches have no backward pass"
    return route(_PAGED, args, objection if any_requires_grad(tensors) else None)[0]


def _check_tensors(operator: str, query: Tensor, key: Tensor, value: Tensor, paged: bool) -> None:
    form = "[blocks, heads, block_size, features]" if paged else "[tokens, heads, features]"
    key_name, value_name = ("key_cache", "value_cache") if paged else ("key", "value")
    if query.dim() != 3 or not query.is_floating_point():
        raise refusal(operator, "query", query, "be floats, [tokens, heads, features]")
    check_matches(operator, key_name, key, query, x_name="query")
    check_matches(operator, value_name, value, query, x_name="query")
    if key.dim() != 3 + paged or key.shape[-1] != query.shape[-1]:
        raise refusal(operator, key_name, key.shape, f"be {form}", query=query.shape)
    if value.shape[:-1] != key.shape[:-1]:
        must = f"differ from {key_name}'s {list(key.shape)} only in features"
        raise refusal(operator, value_name, value.shape, must)
    if key.shape[1] == 0 or query.shape[1] % key.shape[1] != 0:
        must = f"have a multiple of {key_name}'s {key.shape[1]} heads"
        raise refusal(operator, "query", query.shape, must)


def _bending(
    operator: str, query: Tensor, sequences: int, slopes: Tensor | None, softcap: float | None
) -> dict[str, Any]:
    """The softcap, and the slopes as float32 [sequences, heads], which get no gradient."""
    if softcap is not None and not 0 < softcap < float("inf"):
        raise refusal(operator, "softcap", softcap, "be positive, or None")
    if slopes is not None:
        heads = query.shape[1]
        if slopes.shape not in ((heads,), (sequences, heads)) or not slopes.is_floating_point():
            must = f"be floats, [{heads}] or [{sequences}, {heads}]"
            raise refusal(operator, "alibi_slopes", slopes, must)
        slopes = slopes.detach().float().to(query.device).expand(sequences, heads)
    return dict(slopes=slopes, softcap=float(softcap or 0))
