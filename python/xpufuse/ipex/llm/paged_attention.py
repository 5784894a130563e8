"""`ipex.llm.modules.PagedAttention`"""

import warnings
from typing import Any

import torch
from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.ipex.llm import xpu_build
from xpufuse.ops.attention.paged_cache import write_paged_cache
from xpufuse.ops.attention.varlen import paged_attention


class PagedAttention:
    """The caches are [blocks, heads, block_size, features], except on an Intel GPU.

    There those of the flash methods are [blocks, block_size, heads, features], the others are
    [blocks, heads, features, block_size], and each method returns what it wrote to.
    """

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
    ) -> tuple[Tensor, Tensor] | None:
        _check_unscaled(kv_cache_dtype, k_scale, v_scale)
        on_xpu, tensors = xpu_build.serves(key), (key, value, key_cache, value_cache)
        write_paged_cache(*(xpu_build.plain_write(*tensors) if on_xpu else tensors), slot_mapping)
        return (key_cache, value_cache) if on_xpu else None

    @classmethod
    def reshape_and_cache_flash(
        cls,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str = "auto",
        k_scale: float = 1.0,
        v_scale: float = 1.0,
    ) -> tuple[Tensor, Tensor] | None:
        _check_unscaled(kv_cache_dtype, k_scale, v_scale)
        on_xpu, tensors = xpu_build.serves(key), (key, value, key_cache, value_cache)
        write_paged_cache(*(xpu_build.flash_write(*tensors) if on_xpu else tensors), slot_mapping)
        return (key_cache, value_cache) if on_xpu else None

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
        *options: Any,
        **named: Any,
    ) -> Tensor | None:
        """The options are window_size, k_scale, v_scale and softcap.

        On an Intel GPU kv_cache_dtype comes first. window_size counts the query's own token.
        """
        on_xpu, shape = xpu_build.serves(output), list(key_cache.shape)
        window, softcap = (_xpu_options if on_xpu else _cpu_options)(*options, **named)
        if on_xpu:
            key_cache, value_cache = xpu_build.plain_caches(query.shape[-1], key_cache, value_cache)
        if key_cache.dim() != 4 or key_cache.shape[2] != block_size:
            form = f"features, {block_size}" if on_xpu else f"{block_size}, features"
            raise ArgumentError(
                f"PagedAttention: key_cache is {shape}, but must be [blocks, heads, {form}]"
            )
        result = paged_attention(
            query,
            key_cache,
            value_cache,
            block_tables,
            context_lens,
            scale=scale,
            window=window,
            alibi_slopes=alibi_slopes,
            softcap=softcap,
        )
        output.copy_(result)
        return output if on_xpu else None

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
    ) -> Tensor | None:
        _check_unscaled(kv_cache_dtype, k_scale, v_scale)
        if on_xpu := xpu_build.serves(output):
            key_cache, value_cache = xpu_build.flash_caches(key_cache, value_cache)
            xpu_build.warn_of_slopes("PagedAttention", alibi_slopes, is_cusal, window_size_right)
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
        return output if on_xpu else None


def _cpu_options(
    window_size: int = -1, k_scale: float = 1.0, v_scale: float = 1.0, softcap: float = -1.0
) -> tuple[int | None, float | None]:
    _check_unscaled("auto", k_scale, v_scale)
    return window_size if window_size > 0 else None, softcap_or_none(softcap)


def _xpu_options(
    kv_cache_dtype: str = "auto",
    window_size: int = -1,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    softcap: float = -1.0,
) -> tuple[None, float | None]:
    _check_unscaled(kv_cache_dtype, k_scale, v_scale)
    if window_size > 0:
        warnings.warn(
            "PagedAttention: as in IPEX, single_query_cached_kv_attention ignores window_size on "
            "an Intel GPU; flash_attn_varlen_func has a window",
            stacklevel=3,
        )
    return None, softcap_or_none(softcap)


def softcap_or_none(softcap: float) -> float | None:
    return softcap if softcap > 0 else None


def _check_unscaled(kv_cache_dtype: str, k_scale: float, v_scale: float) -> None:
    if kv_cache_dtype != "auto" or k_scale != 1 or v_scale != 1:
        raise ArgumentError(
            f"PagedAttention: there are no fp8 caches here, so kv_cache_dtype must be 'auto' and "
            f"the scales 1, not {kv_cache_dtype!r}, {k_scale} and {v_scale}"
        )
