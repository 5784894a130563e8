"""python -m benchmarks.attention_memory: both passes' peak memory, at ten times the length."""

import multiprocessing
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import typer

from xpufuse import force_kernels
from xpufuse.functional import scaled_dot_product_attention

HEADS, FEATURES = 4, 64
LENGTHS = (1000, 10000)
# Whether it is ours, and its options.
VARIANTS: dict[str, tuple[bool, dict[str, Any]]] = {
    "causal": (True, {}),
    "causal, dropout": (True, {"dropout_p": 0.1}),
    "causal, window 256": (True, {"window": 256}),
    "PyTorch, causal": (False, {}),
    "PyTorch, causal, dropout": (False, {"dropout_p": 0.1}),
}


def resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def peak_bytes(variant: str, tokens: int, device: str) -> int:
    """Of the inputs, the results, the gradients and the workspace. Needs a fresh process."""
    is_ours, options = VARIANTS[variant]
    attend = scaled_dot_product_attention if is_ours else F.scaled_dot_product_attention
    force_kernels()

    def train(tokens: int) -> None:
        *inputs, grad = [torch.randn(1, HEADS, tokens, FEATURES, device=device) for _ in range(4)]
        query, key, value = [each.requires_grad_() for each in inputs]
        attend(query, key, value, is_causal=True, **options).backward(grad)

    train(32)  # Loads the code and starts the threads.
    if device == "cpu":
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        train(tokens)
        return resident("VmHWM") - before
    module = torch.get_device_module(device)
    module.reset_peak_memory_stats()
    train(tokens)
    return int(module.max_memory_allocated())


def main(device: str = "cpu", peers: bool = True) -> None:
    """Exits non-zero if ours grows more than twelve times, beside dropout's bit for each weight.

    PyTorch's dropout needs 7 GB.
    """
    print(f"1×{HEADS}×tokens×{FEATURES} in fp32, at {' and '.join(map(str, LENGTHS))} tokens")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["xpufuse"])
    worst = 0.0
    with context.Pool(1, maxtasksperchild=1) as pool:
        for variant, (is_ours, options) in VARIANTS.items():
            if is_ours or peers:
                short, long = [pool.apply(peak_bytes, (variant, each, device)) for each in LENGTHS]
                print(
                    f"{variant:<26}{short / 1e6:>8.1f} MB{long / 1e6:>8.1f} MB{long / short:>7.1f}×"
                )
                bits = [HEADS * each**2 / 8 * ("dropout_p" in options) for each in LENGTHS]
                worst = max(worst, (long - bits[1]) / (short - bits[0]) * is_ours)
    raise typer.Exit(worst > 12)


if __name__ == "__main__":
    typer.run(main)
