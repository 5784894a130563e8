"""python -m benchmarks.attention_on_gpu: our bf16 kernels, forced, beside PyTorch's.

The times include the host's. PyTorch takes sequences of different lengths one call at a time.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
import typer
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import xpufuse
from benchmarks.harness import Case, measure, passes
from xpufuse.functional import scaled_dot_product_attention, varlen_attention

# Batch, heads, key heads, tokens, features.
DENSE = [(16, 12, 12, 1024, 64), (2, 32, 8, 4096, 128)]
# The tokens are those of an average sequence.
RAGGED = [(64, 12, 12, 128, 64), (16, 32, 8, 1024, 128), (4, 32, 8, 4096, 128)]


def _name(shape: tuple[int, ...]) -> str:
    return "{}×{}/{}×{}×{}".format(*shape)


def _inputs(tokens: tuple[int, ...], shape: tuple[int, ...], device: str) -> list[Tensor]:
    _, heads, key_heads, _, features = shape
    random = partial(torch.randn, *tokens, dtype=torch.bfloat16, device=device)
    return [random(each, features) for each in (heads, key_heads, key_heads)]


def dense_cases(shape: tuple[int, ...], device: str) -> Iterator[Case]:
    batch, heads, key_heads, tokens, _ = shape
    inputs = [each.transpose(1, 2) for each in _inputs((batch, tokens), shape, device)]
    ours = partial(scaled_dot_product_attention, enable_gqa=heads != key_heads)
    theirs = partial(F.scaled_dot_product_attention, enable_gqa=heads != key_heads)
    triangle = torch.ones(batch, 1, tokens, tokens, dtype=torch.bool, device=device).tril()
    masked, stock_masked = (partial(each, attn_mask=triangle) for each in (ours, theirs))
    causal = partial(ours, is_causal=True)
    pairs: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
        "causal": (causal, partial(theirs, is_causal=True)),
        "masked": (masked, stock_masked),
        "masked, math path": (masked, sdpa_kernel(SDPBackend.MATH)(stock_masked)),
        "window of a quarter": (
            partial(causal, window=tokens // 4),
            partial(theirs, attn_mask=triangle.triu(1 - tokens // 4)),
        ),
    }
    for label, pair in pairs.items():
        yield from passes(f"{_name(shape)} {label}", *pair, inputs)


def ragged_cases(shape: tuple[int, ...], device: str) -> Iterator[Case]:
    sequences, heads, key_heads, tokens, _ = shape
    lengths = torch.linspace(tokens / 2, tokens * 3 / 2, sequences).int().tolist()
    starts = [0, *accumulate(lengths)]
    table = torch.tensor(starts)
    ours = partial(varlen_attention, cu_seqlens_q=table, cu_seqlens_k=table, is_causal=True)
    attend = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=heads != key_heads)

    @sdpa_kernel(SDPBackend.FLASH_ATTENTION)
    def theirs(*inputs: Tensor) -> Tensor:
        parts = zip(*(each.transpose(0, 1)[None].split(lengths, 2) for each in inputs), strict=True)
        return torch.cat([attend(*each)[0].transpose(0, 1) for each in parts])

    return passes(f"{_name(shape)} ragged", ours, theirs, _inputs((starts[-1],), shape, device))


def main(device: str = "cuda") -> None:
    xpufuse.force_kernels()
    print(xpufuse.backend_info(device))
    for shapes, cases in ((DENSE, dense_cases), (RAGGED, ragged_cases)):
        for shape in shapes:
            for case in cases(shape, device):
                ours, theirs, speedup = measure(case, device, 0.1)
                times = f"{ours * 1e6:>8.0f} µs   PyTorch{theirs * 1e6:>8.0f} µs"
                print(f"{case.name:<52}{times}{speedup:>6.2f}×")


if __name__ == "__main__":
    typer.run(main)
