"""`ipex.llm.functional`"""

import torch
from torch import Tensor

from xpufuse import functional
from xpufuse.errors import ArgumentError
from xpufuse.ipex import successors
from xpufuse.ipex.llm import xpu_build
from xpufuse.ipex.llm.paged_attention import softcap_or_none
from xpufuse.ops.attention.varlen import varlen_attention as _varlen_attention

__getattr__ = successors.refusal(__name__)

GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


def rms_norm(hidden_states: Tensor, weight: Tensor, eps: float) -> Tensor:
    return add_rms_norm(None, hidden_states, weight, None, eps)


def fast_layer_norm(
    hidden_states: Tensor,
    normalized_shape: int | tuple[int, ...],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else normalized_shape
    x = hidden_states
    dtype = xpu_build.layer_norm_dtype(x, weight, bias) if xpu_build.serves(x) else x.dtype
    out: Tensor = functional.layer_norm(x, shape, weight, bias, eps, dtype=dtype)
    return out


def add_rms_norm(
    residual: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    add_back: bool = False,
) -> Tensor:
    """Of x + residual. With add_back, that sum overwrites the residual."""
    x, residual = _added_back(x, residual, add_back)
    out: Tensor = functional.rms_norm(
        x, x.shape[-1:], weight, eps, residual=residual, dtype=x.dtype
    )
    return out if bias is None else out + bias.to(out.dtype)


def add_layer_norm(
    residual: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    add_back: bool = False,
) -> Tensor:
    """Of x + residual. With add_back, that sum overwrites the residual."""
    x, residual = _added_back(x, residual, add_back)
    shape = x.shape[-1:]
    out: Tensor = functional.layer_norm(
        x, shape, weight, bias, eps, residual=residual, dtype=x.dtype
    )
    return out


def _added_back(x: Tensor, residual: Tensor | None, add_back: bool) -> tuple[Tensor, Tensor | None]:
    return (residual.add_(x), None) if add_back and residual is not None else (x, residual)


def silu_mul(x: Tensor, y: Tensor, out: Tensor | None = None) -> Tensor:
    return _gated("silu", x, y, out)


def gelu_mul(x: Tensor, y: Tensor, out: Tensor | None = None, approximate: str = "none") -> Tensor:
    if approximate not in GELUS:
        raise ArgumentError(f"gelu_mul: approximate is {approximate!r}, not 'none' or 'tanh'")
    return _gated(GELUS[approximate], x, y, out)


def _gated(activation: str, x: Tensor, y: Tensor, out: Tensor | None) -> Tensor:
    result = functional.pointwise(x, ((activation,), ("mul", y)))
    if out is not None:
        return out.copy_(result)
    return result.to(x.dtype) if xpu_build.serves(x) else result


def rotary_embedding(
    query: Tensor,
    key: Tensor,
    sin: Tensor,
    cos: Tensor,
    rotary_dim: int,
    rotary_half: bool,
    position_ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Overwrites query and key, which are [batch, tokens, heads, features] or have no batch.

    sin and cos have a row for each position. A single position id is the first token's. On an
    Intel GPU they broadcast against query and key instead, and position_ids is not read.
    """
    if xpu_build.serves(query):
        xpu_build.rotate(query, key, sin, cos, rotary_dim, rotary_half)
        return query, key
    if query.dim() not in (3, 4) or key.dim() != query.dim():
        raise ArgumentError(
            f"rotary_embedding: query is {list(query.shape)} and key {list(key.shape)}, but both "
            "must be [batch, tokens, heads, features] or [tokens, heads, features]"
        )
    tokens = query.shape[-3]
    positions = torch.arange(tokens, device=query.device)
    if position_ids is not None:
        is_start = position_ids.numel() == 1
        positions = positions + position_ids.flatten() if is_start else position_ids
    cos, sin = (each.reshape(-1, each.shape[-1])[:, : rotary_dim // 2] for each in (cos, sin))
    for x in (query, key):
        by_head = (x if x.dim() == 4 else x[None]).transpose(1, 2)
        rotated = functional.rotary_embedding(
            by_head,
            cos,
            sin,
            positions.reshape(-1, tokens),
            interleaved=not rotary_half,
            rotary_dim=rotary_dim,
        )
        by_head.copy_(rotated)
    return query, key


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    seqlen_q: Tensor,
    seqlen_k: Tensor,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    pdropout: float,
    softmax_scale: float | None,
    zero_tensors: bool,
    is_causal: bool,
    return_softmax: bool,
    gen_: torch.Generator | None,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = -1.0,
) -> Tensor:
    """seqlen_q and seqlen_k are where each sequence starts, and then the number of tokens."""
    if return_softmax or gen_ is not None:
        raise ArgumentError("varlen_attention: return_softmax must be False, and gen_ None")
    if xpu_build.serves(query):
        xpu_build.warn_of_slopes("varlen_attention", alibi_slopes, is_causal, window_size_right)
    result = _varlen_attention(
        query,
        key,
        value,
        seqlen_q,
        seqlen_k,
        is_causal=is_causal,
        scale=softmax_scale,
        window=(window_size_left, window_size_right),
        alibi_slopes=alibi_slopes,
        softcap=softcap_or_none(softcap),
        dropout_p=pdropout,
    )
    return out.copy_(result)
