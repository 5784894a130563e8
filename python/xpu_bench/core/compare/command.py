"""`xpu-bench compare WORKLOAD`: check the gradients, measure the machine, time the modes."""

import math
from dataclasses import replace

import torch

from xpu_bench.core.compare.gradients import check_gradients
from xpu_bench.core.compare.machine import measure_machine
from xpu_bench.core.compare.results import Comparison, ModeResult
from xpu_bench.core.compare.rounds import Rounds
from xpu_bench.core.compare.table import print_comparison
from xpu_bench.core.console import console
from xpu_bench.core.cost import step_cost
from xpu_bench.core.devices import available_memory, release_memory
from xpu_bench.core.errors import BenchError
from xpu_bench.core.modes import TF32, TUNED, Mode
from xpu_bench.core.options import CompareOptions, Precision, RunOptions, Tf32, WorkloadOptions
from xpu_bench.core.outputs import write_json
from xpu_bench.core.summary import print_setup
from xpu_bench.core.workload import Workload

# What a process needs beyond its counted tensors: temporaries, and PyTorch itself.
MEMORY_MARGIN = 1.1
PROCESS_BYTES = 600 << 20


def compare(model: WorkloadOptions, run: RunOptions, options: CompareOptions) -> None:
    """Compare and report. However the run ends, the rounds that were finished are reported."""
    workload = model.load(run)
    cost = step_cost(workload)
    modes = _modes_for(workload, options)
    print_setup(workload, cost, fused=any(mode.uses_xpufuse for mode in modes))
    setup = {**workload.setup(), "cuda_graphs": modes[0].cuda_graph}
    if modes[0].cuda_graph:
        console.print("Graphs:  every mode replays its step as a CUDA graph")
    comparison = Comparison(setup, cost, [ModeResult(mode) for mode in modes])
    try:
        for mode in modes:
            if mode.uses_xpufuse:
                _require_stock_gradients(workload, mode, comparison)
        release_memory(workload.device)
        comparison.machine = measure_machine(workload.device, run.precision)
        release_memory(workload.device)

        rounds = Rounds(model, run, options, errors=workload.device.type == "cuda")
        for group in _groups_that_fit(comparison, workload.device):
            comparison.groups.append([result.mode.name for result in group])
            rounds.measure(group)
        _require_results(comparison)
        comparison.status = "complete"
    except KeyboardInterrupt:
        comparison.status = "interrupted"
        raise
    finally:
        _report(comparison, options)


def _modes_for(workload: Workload, options: CompareOptions) -> list[Mode]:
    run, on_cuda = workload.run, workload.device.type == "cuda"
    modes = options.chosen_modes()
    if not on_cuda or run.precision != Precision.FP32 or run.tf32 == Tf32.ON:
        modes = [mode for mode in modes if mode != TF32]
    if not modes:
        raise BenchError("--modes: tf32 needs CUDA, fp32, and a --tf32 that is not already on")
    # GradScaler waits for the device, which a graph cannot.
    graphs = on_cuda and options.cuda_graphs and run.precision != Precision.FP16
    return [replace(mode, cuda_graph=graphs) for mode in modes]


def _require_stock_gradients(workload: Workload, mode: Mode, comparison: Comparison) -> None:
    console.print(f"Checking the {mode.name} gradients against stock PyTorch's...")
    checks = comparison.gradients[mode.name] = check_gradients(workload, mode)
    if wrong := [check for check in checks if not check.passed]:
        raise BenchError(
            f"{len(wrong)} of {len(checks)} {mode.name} gradients disagree with stock PyTorch's, "
            f"so nothing was timed: {wrong[-1].describe()}"
        )
    error = math.hypot(*(check.error or 0.0 for check in checks))
    norm = math.hypot(*(check.norm for check in checks)) or 1.0
    console.print(f"All {len(checks)} agree (relative L2 error {error / norm:.1e} overall).")


def _groups_that_fit(comparison: Comparison, device: torch.device) -> list[list[ModeResult]]:
    """All the modes as one group if memory allows, or else as many at a time as it does."""
    results = comparison.results
    each = MEMORY_MARGIN * comparison.cost.memory_bytes + PROCESS_BYTES
    size = max(1, int(available_memory(device) / each))
    if size >= len(results):
        return [results]
    # The turns that matter most are between xpufuse and its likeliest rival.
    results = sorted(
        results, key=lambda row: (not row.mode.uses_xpufuse, row.mode.name != TUNED.name)
    )
    console.print(
        f"Memory holds {size} of the {len(results)} modes at a time, so not all will alternate.",
        style="yellow",
    )
    return [results[first : first + size] for first in range(0, len(results), size)]


def _require_results(comparison: Comparison) -> None:
    """A peer that cannot run is a result. Our own mode failing, or every mode, is an error."""
    for result in comparison.results:
        if result.failure is not None and (result.mode.uses_xpufuse or not comparison.timed):
            raise BenchError(f"the {result.mode.name} mode could not run: {result.failure}")


def _report(comparison: Comparison, options: CompareOptions) -> None:
    if comparison.status == "interrupted":
        console.print("Interrupted.", style="yellow")
    if comparison.timed:
        print_comparison(comparison)
    if options.json is not None:
        write_json(options.json, comparison.to_json())
    if options.plot is not None and comparison.timed:
        from xpu_bench.core.compare.plot import save_plot  # matplotlib is optional

        save_plot(comparison, options.plot)
