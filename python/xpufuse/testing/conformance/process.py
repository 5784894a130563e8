"""The library as one part of a process: memory, threads, workers and importing."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch
from torch.utils.data import DataLoader, Dataset

from xpufuse.switches import force_kernels
from xpufuse.testing.conformance.cases import OPERATORS, PATHS
from xpufuse.testing.conformance.check import Section, Target, require
from xpufuse.testing.conformance.harness import (
    FORWARD,
    evaluate,
    expecting,
    require_same_results,
    run,
    verify,
)
from xpufuse.testing.conformance.problems import (
    ALL_IMAGES,
    Problem,
    Tensors,
    conv2d,
    group_norm,
    linear,
)

section = Section("process")

# Large enough that the kernels share the work among threads, and take memory from a pool.
THREADED = {
    "linear": linear((300, 290), 280),
    "conv2d": conv2d((3, 40, 30, 29), 36, padding=1, channels_last=ALL_IMAGES),
    "conv2d_few_tiles": conv2d((1, 140, 8, 7), 150, padding=1),
    "conv2d_depthwise": conv2d((3, 70, 20, 29), 70, padding=1, groups=70, channels_last=ALL_IMAGES),
    "conv2d_vendor": conv2d((3, 4, 60, 59), 36, stride=2, vendor=True),
    "group_norm": group_norm((3, 40, 30, 29), 4, channels_last=ALL_IMAGES),
    "group_norm_contiguous": group_norm((3, 40, 30, 29), 4),
}
# About 4 MB for each tensor, at a batch of 1000.
BATCHED = {
    "linear": linear((1, 16), 1024),
    "conv2d": conv2d((1, 4, 8, 8), 16, padding=1, channels_last=ALL_IMAGES),
    "group_norm": group_norm((1, 16, 8, 8), 4),
}


@section.check(THREADED)
def results_repeat(target: Target, problem: Problem) -> None:
    first = verify(target, problem)
    # Whatever this leaves in the workspace must not matter.
    tensors = problem.sample(target.device)
    run(target, problem, {name: each * torch.nan for name, each in tensors.items()})
    for _ in range(3):
        require_same_results(run(target, problem, tensors), first, "on a later call")


@section.check(THREADED)
def several_threads(target: Target, problem: Problem) -> None:
    samples = [problem.sample(target.device, seed) for seed in range(4)]
    expected = [run(target, problem, tensors) for tensors in samples]
    threads = (torch.get_num_threads(),)
    with (
        expecting(target, problem, None),
        ThreadPoolExecutor(4, initializer=torch.set_num_threads, initargs=threads) as pool,
    ):
        results = list(pool.map(lambda tensors: evaluate(problem.fused, tensors), 3 * samples))
    for actual, alone in zip(results, 3 * expected, strict=True):
        require_same_results(actual, alone, "among other threads")


@section.check(BATCHED, slow=True)
def memory_levels_off(target: Target, problem: Problem) -> None:
    largest = problem.with_batch(1000).sample(target.device)

    def train_on(batches: range) -> int:
        for batch in batches:
            tensors = {n: t if n in ("weight", "bias") else t[:batch] for n, t in largest.items()}
            run(target, problem, tensors)
        return _memory_held(target)

    settled = train_on(range(1000, 980, -1))
    growth = train_on(range(900, 980)) - settled
    # Keeping even one tensor for each shape would take 300 MB.
    require(growth < 64 << 20, f"80 new shapes took another {growth >> 20} MB")


def _memory_held(target: Target) -> int:
    held = int(psutil.Process().memory_info().rss)
    if target.device_type != "cpu":
        held += getattr(torch, target.device_type).memory_reserved(target.device)
    return held


class _Results(Dataset[Tensors]):
    def __init__(self, target: Target, problems: list[Problem]) -> None:
        self.target, self.problems = target, problems

    def __len__(self) -> int:
        return len(self.problems)

    def __getitem__(self, index: int) -> Tensors:
        problem = self.problems[index]
        with force_kernels(), expecting(self.target, problem, (FORWARD,)):
            out = problem.fused(problem.sample(self.target.device))
        return {"out": out.cpu()}


@section.check(slow=True)
def data_loader_workers(target: Target) -> None:
    problems = [THREADED[name] for name in OPERATORS] + [PATHS["linear_vendor"]]
    # First, so that the workers are forked from a process whose threads have started.
    expected = [verify(target, problem)["out"].cpu() for problem in problems]
    loader = DataLoader(
        _Results(target, problems),
        batch_size=None,
        num_workers=2,
        timeout=120,
        multiprocessing_context="fork" if target.backend == "cpu" else "spawn",
    )
    for results, out in zip(loader, expected, strict=True):
        # A worker has one thread, which may sum in another order.
        torch.testing.assert_close(results["out"], out)


@section.check(slow=True)
def import_leaves_no_trace(target: Target) -> None:
    probe = Path(__file__).with_name("import_probe.py")
    # -P keeps this folder's modules from hiding those of the same name elsewhere.
    child = subprocess.run(
        [sys.executable, "-P", str(probe)], capture_output=True, text=True, timeout=300
    )
    output = child.stdout.partition("importing xpufuse\n")[2]
    require(child.returncode == 0 and not output, f"importing gave: {output or child.stderr}")
