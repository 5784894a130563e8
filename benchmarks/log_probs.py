"""python -m benchmarks.log_probs: linear_log_probs beside TRL's chunked function."""

import importlib
import multiprocessing
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import typer
from torch import Tensor

from benchmarks.attention_memory import resident
from xpufuse.functional import linear_log_probs

# Rows, features and classes: SmolLM2-135M's output layer, and Qwen3-0.6B's.
CPU_HEADS = [(rows, 576, 49152) for rows in (500, 4000)]
GPU_HEADS = [(rows, 1024, 151936) for rows in (2048, 16384)]
# TRL's own width of a chunk, and a narrower one, which takes less memory.
TRL_CHUNKS = (32768, 4096)
TEMPERATURE = 0.8


class Trial(NamedTuple):
    device: str
    head: tuple[int, int, int]
    is_frozen: bool
    trl_chunk: int | None  # None for ours.


def _scoring(trl_chunk: int | None) -> Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]]:
    """Both give all five outputs."""
    if trl_chunk is None:
        return partial(linear_log_probs, temperature=TEMPERATURE)
    theirs = importlib.import_module("trl.kernels").ChunkedLogProbFunction.apply
    return lambda x, weight, target: theirs(x, weight, None, target, TEMPERATURE, trl_chunk)


def measure(trial: Trial, repeats: int) -> tuple[float, int]:
    """The best time, and the peak in bytes, gradients included. A CPU needs a fresh process."""
    (rows, features, classes), is_cpu = trial.head, trial.device == "cpu"
    random = partial(
        torch.randn, dtype=torch.float32 if is_cpu else torch.bfloat16, device=trial.device
    )
    x = random(rows, features).requires_grad_()
    weight = random(classes, features).div_(features**0.5).requires_grad_(not trial.is_frozen)
    target = torch.randint(classes, (rows,), device=trial.device)
    score, module = _scoring(trial.trl_chunk), torch.get_device_module(trial.device)

    def step(x: Tensor, weight: Tensor, target: Tensor) -> float:
        module.synchronize()
        start = time.perf_counter()
        loss = score(x, weight, target)[0].sum()
        torch.autograd.grad(loss, [x] if trial.is_frozen else [x, weight])
        module.synchronize()
        return time.perf_counter() - start

    if is_cpu:
        step(x[:8], weight[:8].detach().requires_grad_(), target[:8] % 8)  # Loads the code.
        Path("/proc/self/clear_refs").write_text("5")
    else:
        module.reset_peak_memory_stats()
    before = resident("VmRSS") if is_cpu else module.memory_allocated()
    seconds = min(step(x, weight, target) for _ in range(repeats))
    return seconds, (resident("VmHWM") if is_cpu else module.max_memory_allocated()) - before


def main(device: str = "cpu", repeats: int = 5) -> None:
    """In fp32 on the CPU, and in bf16 on a GPU."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["xpufuse", "trl.kernels"])
    with context.Pool(1, maxtasksperchild=1 if device == "cpu" else None) as pool:
        for head in CPU_HEADS if device == "cpu" else GPU_HEADS:
            for is_frozen in (True, False):
                print("{} × {} → {},".format(*head), "frozen" if is_frozen else "trained")
                for chunk in (None, *TRL_CHUNKS):
                    trial = Trial(device, head, is_frozen, chunk)
                    seconds, peak = pool.apply(measure, (trial, repeats))
                    name = "ours" if chunk is None else f"TRL, chunks of {chunk}"
                    print(f"  {name:<22}{seconds * 1e3:>10.2f} ms{peak / 1e6:>8.0f} MB")


if __name__ == "__main__":
    typer.run(main)
