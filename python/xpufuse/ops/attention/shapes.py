"""Dense attention broadcasts any number of leading dimensions, where a kernel takes two."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from xpufuse.ops.arguments import broadcast, refusal, replaced
from xpufuse.ops.attention.arguments import AttentionArgs
from xpufuse.runtime.layout import broadcasts_to


def batch_shape(
    operator: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, grouped: bool
) -> Sequence[int] | None:
    """The output's leading dimensions, or None if the tensors suit a kernel as they are."""
    q, k, v = query.shape, key.shape, value.shape
    if min(len(q), len(k), len(v)) < 2 or q[-1] != k[-1] or k[-2] != v[-2]:
        forms = "[..., keys, features] as key and [..., keys, any] as value"
        must = f"be [..., queries, features], with {forms}"
        raise refusal(operator, "query", q, must, key=k, value=v)
    batch: Sequence[int] | None = q[:-2]
    for shape in (k, v):
        batch = None if batch is None else _with_batch_of(batch, shape, grouped)
    if batch is None:
        must = "broadcast with key and value, or with enable_gqa have a multiple of their heads"
        raise refusal(operator, "query", q, must, key=k, value=v)
    scores = *batch, q[-2], k[-2]
    if mask is not None and not broadcasts_to(mask.shape, scores):
        raise refusal(operator, "attn_mask", mask.shape, f"broadcast to {list(scores)}")
    is_batch = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0]
    return None if is_batch and k[1] == v[1] != 0 and (grouped or q[1] == k[1]) else batch


def _with_batch_of(
    batch: Sequence[int], shape: Sequence[int], grouped: bool
) -> tuple[int, ...] | None:
    """The queries' leading dimensions, broadcast with those of keys or values if they can be."""
    if not (grouped and len(shape) > 2):
        return broadcast(batch, shape[:-2])
    heads, shared = batch[-1] if len(batch) else 1, shape[-3]
    is_multiple = heads == shared or (shared != 0 and heads % shared == 0)
    return broadcast(batch, (*shape[:-3], 1)) if is_multiple else None


def weights_shape(query: Tensor, key: Tensor, grouped: bool) -> tuple[int, ...]:
    """Of query · keyᵀ, which dropout sees before it is broadcast to the values' batch."""
    batch: Any = _with_batch_of(query.shape[:-2], key.shape, grouped)
    return *batch, query.shape[-2], key.shape[-2]


def as_batch(batch: Sequence[int], args: AttentionArgs) -> AttentionArgs:
    """As [batch, heads, tokens, features], in fp32 at least, as on PyTorch's math path.

    Autograd sums the gradients of what is expanded here, which must happen before they are rounded.
    """
    *outer, heads = batch or [1]
    wide, mask = torch.promote_types(args.x.dtype, torch.float32), args.mask
    query, key, value = [each.to(wide) for each in (args.x, args.key, args.value)]
    if mask is not None and mask.is_floating_point():
        mask = mask.to(wide)

    def merged(tensor: Tensor, heads: int) -> Tensor:
        matrix = tensor.shape[-2:]
        return tensor.expand(*outer, heads, *matrix).reshape(math.prod(outer), heads, *matrix)

    key, value = [each[None] if each.dim() == 2 else each for each in (key, value)]
    shared = key.shape[-3]
    if key.shape[-3] != value.shape[-3]:
        shared = heads
        key, value = [each.repeat_interleave(heads // each.shape[-3], -3) for each in (key, value)]
    if mask is not None and mask.dim() > 3 and len(outer) > 1:
        mask = merged(mask, mask.shape[-3])
    query, key, value = merged(query, heads), merged(key, shared), merged(value, shared)
    return replaced(args, x=query, key=key, value=value, mask=mask)
