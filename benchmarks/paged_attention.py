"""python -m benchmarks.paged_attention: decoding and chunked prefill from shuffled blocks.

PyTorch is given the same keys and values already gathered and contiguous. On an NVIDIA GPU the
times are the device's alone.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
import typer
from torch.nn.attention.bias import causal_lower_right

import xpufuse
from benchmarks.gpu_timing import device_seconds
from benchmarks.harness import Case, measure
from xpufuse.functional import paged_attention

BLOCK_SIZE = 16
# Sequences, heads, key heads, features, queries, keys.
SHAPES = [
    (1, 9, 3, 64, 1, 512),
    (1, 32, 8, 128, 1, 32768),
    (16, 32, 8, 128, 1, 2048),
    (16, 12, 12, 64, 1, 2048),
    (1, 32, 8, 128, 128, 1024),
]
GPU_SHAPES = [
    (64, 32, 8, 128, 1, 4096),
    (64, 64, 8, 128, 1, 4096),
    (100, 32, 8, 128, 1, 3008),
    (4, 32, 8, 128, 512, 8192),
]


def case(shape: tuple[int, ...], dtype: torch.dtype, device: str) -> tuple[Case, int]:
    """With the bytes of its keys and values."""
    sequences, heads, key_heads, features, queries, keys = shape
    random = partial(torch.randn, dtype=dtype, device=device)
    blocks = sequences * keys // BLOCK_SIZE
    query, caches = (
        random(sequences * queries, heads, features),
        random(2, blocks, key_heads, BLOCK_SIZE, features),
    )
    tables = torch.randperm(blocks, device=device).view(sequences, -1)
    lengths = torch.full((sequences,), keys, device=device)
    starts = None if queries == 1 else torch.arange(sequences + 1, device=device) * queries
    gathered = [each[tables].transpose(1, 2).flatten(2, 3) for each in caches]

    # One token's heads are rows against their shared keys, which PyTorch then reads only once.
    theirs: Callable[[], object]
    attend: Callable[..., object] = F.scaled_dot_product_attention
    if queries == 1:
        theirs = partial(attend, query.view(sequences, key_heads, -1, features), *gathered)
    else:
        rows = query.unflatten(0, (sequences, queries)).transpose(1, 2)
        theirs = partial(
            attend, rows, *gathered, causal_lower_right(queries, keys), enable_gqa=True
        )
    name = f"{sequences}×{heads}/{key_heads}×{features}, {queries} of {keys}"
    ours = partial(paged_attention, query, caches[0], caches[1], tables, lengths, starts)
    return Case(name, ours, theirs), caches.nbytes


def _seconds(work: Case, device: str) -> tuple[float, float]:
    if device == "cuda":
        return device_seconds(work.ours), device_seconds(work.theirs)
    return measure(work, device, 0.3)[:2]


def main(device: str = "cpu") -> None:
    xpufuse.force_kernels()
    large = torch.ones(2, 2**26, device=device)
    read, _ = _seconds(Case("read", large.sum, large.sum), device)
    print(f"{xpufuse.backend_info(device)}: a sum reads {large.nbytes / read / 1e9:.0f} GB/s")
    for dtype in (torch.float32, torch.bfloat16):
        for shape in SHAPES + GPU_SHAPES * (device != "cpu"):
            work, size = case(shape, dtype, device)
            ours, theirs = _seconds(work, device)
            print(
                f"{dtype!s:<15}{work.name:<28}{ours * 1e6:>8.0f} µs{size / ours / 1e9:>7.0f} GB/s"
                f"   PyTorch{theirs * 1e6:>8.0f} µs{theirs / ours:>6.2f}×"
            )


if __name__ == "__main__":
    typer.run(main)
