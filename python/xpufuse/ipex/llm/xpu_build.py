"""Where IPEX's build for Intel GPUs means something else than its build for CPUs."""

import warnings
from functools import partial

import torch
from torch import Tensor

from xpufuse import functional
from xpufuse.errors import ArgumentError


def serves(tensor: Tensor) -> bool:
    """Every difference hangs on this, so that tests can have them without an Intel GPU."""
    return tensor.is_xpu


def rotate(query: Tensor, key: Tensor, sin: Tensor, cos: Tensor, width: int, half: bool) -> None:
    """In place. The tables are at the tokens' positions already, and broadcast."""
    width = min(width, query.shape[-1])
    if sin.dim() and 2 * sin.shape[-1] == width and not half:
        # IPEX lays them end to end, also where a pair is two neighbours.
        sin, cos = (torch.cat((each, each), -1) for each in (sin, cos))
    turn = partial(functional.rotary_embedding, interleaved=not half, rotary_dim=width)
    try:
        rotated = [turn(x, cos, sin, dtype=x.dtype) for x in (query, key)]
    except ArgumentError as error:
        error.add_note(
            "As in IPEX for Intel GPUs, position_ids is not read, so pass sin and cos at the "
            "tokens' positions, as in sin[position_ids].unsqueeze(-2)."
        )
        raise
    query.copy_(rotated[0])
    key.copy_(rotated[1])


def layer_norm_dtype(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> torch.dtype:
    """Under autocast, a 16-bit weight or bias narrows the result."""
    dtypes = [each.dtype for each in (x, weight, bias) if each is not None]
    narrow = [each for each in (torch.float16, torch.bfloat16) if each in dtypes]
    return narrow[0] if narrow and torch.is_autocast_enabled(x.device.type) else x.dtype


def flash_caches(key_cache: Tensor, value_cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views of them as [blocks, heads, block_size, features]."""
    if key_cache.dim() != 4 or value_cache.dim() != 4:
        raise _misfit(key_cache, value_cache, "[blocks, block_size, heads, features]")
    return key_cache.transpose(1, 2), value_cache.transpose(1, 2)


def flash_write(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For write_paged_cache."""
    if key.dim() == 3 and key_cache.shape[2:] != key.shape[1:]:
        _, heads, features = key.shape
        raise _misfit(key_cache, value_cache, f"[blocks, block_size, {heads}, {features}]")
    return key, value, *flash_caches(key_cache, value_cache)


def plain_caches(features: int, key_cache: Tensor, value_cache: Tensor) -> tuple[Tensor, Tensor]:
    """The same for the other kind, whose keys may have a last dimension of one."""
    keys = key_cache.squeeze(4) if key_cache.dim() == 5 else key_cache
    if keys.dim() != 4 or value_cache.dim() != 4 or keys.shape[2] != features:
        raise _misfit(key_cache, value_cache, f"[blocks, heads, {features}, block_size]")
    return keys.transpose(2, 3), value_cache.transpose(2, 3)


def plain_write(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For write_paged_cache. Keys may lie as [blocks, heads, features / x, block_size, x]."""
    if key_cache.dim() != 5 or key_cache.shape[4] == 1:
        return key, value, *plain_caches(key.shape[-1], key_cache, value_cache)
    blocks, heads, groups, block_size, x = key_cache.shape
    token = heads, groups * x
    shapes = key.shape[1:], value.shape[1:], value_cache.shape
    if shapes != (token, token, (blocks, *token, block_size)):
        form = "[blocks, heads, features / x, block_size, x] and [blocks, heads, features, "
        raise _misfit(key_cache, value_cache, f"{form}block_size], for a key of {list(key.shape)}")
    # Each x features stand in for a head.
    key, value = (each.reshape(len(each), heads * groups, x) for each in (key, value))
    keys = key_cache.view(blocks, heads * groups, block_size, x)
    values = value_cache.view(blocks, heads * groups, x, block_size).transpose(2, 3)
    return key, value, keys, values


def _misfit(key_cache: Tensor, value_cache: Tensor, form: str) -> ArgumentError:
    return ArgumentError(
        f"PagedAttention: the caches are {list(key_cache.shape)} and {list(value_cache.shape)}, "
        f"but on an Intel GPU they must be {form}"
    )


def warn_of_slopes(name: str, slopes: Tensor | None, is_causal: bool, window_right: int) -> None:
    """IPEX's kernels add slope · the key's position, or nothing, by the GPU and the block size."""
    if slopes is not None and not is_causal and window_right != 0:
        warnings.warn(
            f"{name}: alibi_slopes counts the distance to later keys too, whereas IPEX for Intel "
            "GPUs did not, so without is_causal the results differ",
            stacklevel=3,
        )
