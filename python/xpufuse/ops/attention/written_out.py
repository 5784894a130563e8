"""Attention that a model wrote as two products and a softmax, with that formula's results.

The kernel never reads what is hidden, and gives zeros to a query that sees nothing. The formula
multiplies hidden values by zero, gives NaN to such a query, and may weigh a place that has a finite
fill. So the kernel runs only on values for which the two agree, and the formula on the others.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.ops.attention.arguments import AttentionArgs
from xpufuse.ops.attention.dense import DENSE, attend_dense, why_pytorchs
from xpufuse.ops.attention.reference import for_each_head
from xpufuse.ops.attention.scores import Adjustment, Scores
from xpufuse.runtime.autocast import autocast, autocast_dtype
from xpufuse.runtime.backends.stock_attention import Call
from xpufuse.runtime.choice import announce_declined, choose
from xpufuse.runtime.eligibility import any_requires_grad
from xpufuse.switches import switches

# A score this far below the highest has a weight of exactly zero in fp32.
_UNDERFLOW = 104
# With fewer weights than this, checking the values costs more than the kernel saves.
_FEWEST_WEIGHTS = 1 << 16


def written_out_attention(
    *factors: Tensor, scale: float, attn_mask: Tensor | None, **options: Any
) -> Tensor:
    """dropout(softmax(query · keyᵀ · scale + attn_mask)) · value, which decoding knows too."""
    return _attend(factors, Scores(scale, attn_mask), **options)


def adjusted_attention(
    *factors: Tensor, adjustments: Sequence[Adjustment], **options: Any
) -> Tensor:
    """dropout(softmax(adjusted(query · keyᵀ))) · value"""
    return _attend(factors, Scores.after(adjustments), **options)


def _attend(
    factors: Sequence[Tensor],
    scores: Scores,
    dtype: torch.dtype,
    dropout_p: float = 0.0,
    enable_gqa: bool = False,
) -> Tensor:
    """`dtype` is the softmax's."""
    query, key, value = factors
    # Autocast rounds the formula's factors, but not its mask.
    if narrow := autocast_dtype(query):
        query, key, value = (autocast(each, narrow) for each in (query, key, value))
    with torch.autocast(query.device.type, enabled=False):
        objection = _why_not_kernel(query, key, value, scores, dropout_p)
        found = objection or _for_kernel(query, key, value, scores)
        if not isinstance(found, str):
            call = Call(found[0], key, value, found[1], dropout_p, False, scores.scale, enable_gqa)
            return attend_dense(call, is_written_out=True)
        announce_declined(DENSE, found)
        weights = scores.softmax(query @ for_each_head(query, key).mT, dtype)
        weights = F.dropout(weights, dropout_p) if dropout_p else weights
        return weights.to(value.dtype) @ for_each_head(query, value)


def _why_not_kernel(
    query: Tensor, key: Tensor, value: Tensor, scores: Scores, dropout: float
) -> str | None:
    """From the signature alone, so that a call which the kernel declines has a plan."""
    weights = math.prod(query.shape[:-1]) * key.shape[-2]
    if not weights * value.numel() or (
        _is_checked(query, scores) and weights < _FEWEST_WEIGHTS and not switches.force_kernels
    ):
        return "the problem is too small"
    if not scores.fill < -_UNDERFLOW:
        return "the fill does not hide a key"
    trains = any_requires_grad((query, key, value, scores.mask))
    learns_mask = any_requires_grad((scores.mask,))
    args = AttentionArgs(
        query, key, value, scores.mask, dropout=dropout, trains=trains, learns_mask=learns_mask
    )
    if objection := why_pytorchs(args, dropout > 0):
        return objection
    choice = choose(DENSE, args._replace(x=_as_heads(query), key=_as_heads(key)), tries=False)
    return None if choice.implementation else choice.declined[0][1]


def _is_checked(query: Tensor, scores: Scores) -> bool:
    """Not in a step of decoding with an added mask, which would then read its cache twice."""
    is_decoding = query.shape[-2] == 1 and not torch.is_grad_enabled()
    return scores.hidden is not None or (scores.mask is not None and not is_decoding)


def _as_heads(x: Tensor) -> Tensor:
    """A stand-in with the four dimensions that a plan asks about."""
    return x if x.dim() == 4 else x.new_empty(()).expand(1, math.prod(x.shape[:-2]), *x.shape[-2:])


def _for_kernel(
    query: Tensor, key: Tensor, value: Tensor, scores: Scores
) -> tuple[Tensor, Tensor | None] | str:
    """The query and the mask with which the kernel has the formula's results, or why none do."""
    scale, mask, hidden, fill = scores
    if not _is_checked(query, scores):
        return query, mask
    reach = abs(scale) * _longest_row(query) * _longest_row(key)
    if not math.isfinite(reach + _longest_row(value)):
        return "the queries, keys or values are not finite"
    if hidden is not None:
        blind = hidden.view(torch.uint8).amin(-1, keepdim=True).bool()
        if blind.any():
            if fill == -math.inf:
                return "a query sees no key"
            # Equal scores that pass on no gradient are also what a query of zeros has.
            query, hidden = query.masked_fill(blind, 0), hidden & ~blind
            mask = None if mask is None else mask.where(~blind, 0)
        mask = ~hidden if mask is None else mask.where(~hidden, -math.inf)
    assert mask is not None
    # Each query has a key whose score is at least this.
    least = (float(mask.detach().amax(-1).amin()) if mask.is_floating_point() else 0) - reach
    if not fill < least - _UNDERFLOW:
        return "a query may have no score far enough above the hidden ones"
    return query, mask


def _longest_row(x: Tensor) -> float:
    return float(torch.linalg.vector_norm(x.detach(), dim=-1).amax())
