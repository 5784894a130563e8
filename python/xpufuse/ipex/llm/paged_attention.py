"""`ipex.llm.modules.PagedAttention`"""

import torch
from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.ops.attention.paged_cache import write_paged_cache
from xpufuse.ops.attention.varlen import paged_attention


class PagedAttention:
    """The caches are [blocks, heads, block_size, features]."""

    @classmethod
    def reshape_and_cache(
        cls,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str = "auto",
        k_scale: float = 1.0,
        v_scale: float = 1.0,
    ) -> None:
        _check_unscaled(kv_cache_dtype, k_scale, v_scale)
        write_paged_cache(key, value, key_cache, value_cache, slot_mapping)

    reshape_and_cache_flash = reshape_and_cache

    @classmethod
    def single_query_cached_kv_attention(
        cls,
        output: Tensor,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        head_mapping: Tensor | None,
        scale: float,
        block_tables: Tensor,
        context_lens: Tensor,
        block_size: int,
        max_context_len: int,
        alibi_slopes: Tensor | None,
        window_size: int = -1,
        k_scale: float = 1.0,
        v_scale: float = 1.0,
        softcap: float = -1.0,
    ) -> None:
        """window_size counts the query's own token."""
        _check_unscaled("auto", k_scale, v_scale)
        if key_cache.dim() != 4 or key_cache.shape[2] != block_size:
            raise ArgumentError(
                f"PagedAttention: key_cache is {list(key_cache.shape)}, but must be "
                f"[blocks, heads, {block_size}, features]"
            )
        result = paged_attention(
            query,
            key_cache,
            value_cache,
            block_tables,
            context_lens,
            scale=scale,
            window=window_size if window_size > 0 else None,
            alibi_slopes=alibi_slopes,
            softcap=softcap_or_none(softcap),
        )
        output.copy_(result)

    @classmethod
    def flash_attn_varlen_func(
        cls,
        output: Tensor,
        query: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_kv: Tensor,
        max_seqlen_q: int,
        max_seqlen_kv: int,
        scale: float,
        is_cusal: bool,  # IPEX's spelling.
        block_tables: Tensor,
        alibi_slopes: Tensor | None,
        window_size_left: int = -1,
        window_size_right: int = -1,
        kv_cache_dtype: str = "auto",
        k_scale: float = 1.0,
        v_scale: float = 1.0,
        softcap: float = -1.0,
    ) -> None:
        _check_unscaled(kv_cache_dtype, k_scale, v_scale)
        result = paged_attention(
            query,
            key_cache,
            value_cache,
            block_tables,
            torch.diff(cu_seqlens_kv),
            cu_seqlens_q,
            is_causal=is_cusal,
            scale=scale,
            window=(window_size_left, window_size_right),
            alibi_slopes=alibi_slopes,
            softcap=softcap_or_none(softcap),
        )
        output.copy_(result)


def softcap_or_none(softcap: float) -> float | None:
    return softcap if softcap > 0 else None


def _check_unscaled(kv_cache_dtype: str, k_scale: float, v_scale: float) -> None:
    if kv_cache_dtype != "auto" or k_scale != 1 or v_scale != 1:
        raise ArgumentError(
            f"PagedAttention: there are no fp8 caches here, so kv_cache_dtype must be 'auto' and "
            f"the scales 1, not {kv_cache_dtype!r}, {k_scale} and {v_scale}"
        )
