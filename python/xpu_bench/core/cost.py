"""What a step will cost, found on meta tensors before anything is allocated."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from xpu_bench.core.console import format_bytes
from xpu_bench.core.devices import available_memory
from xpu_bench.core.errors import BenchError, one_line
from xpu_bench.core.options import Precision
from xpu_bench.core.workload import Workload


@dataclass(frozen=True)
class StepCost:
    parameters: int
    flops: int  # nominal: products and direct convolutions, forward and backward
    optimizer_traffic_bytes: int
    memory_bytes: int


def step_cost(workload: Workload) -> StepCost:
    """Count a step's work, and refuse a model that cannot exist or does not fit."""
    try:
        return _count(workload)
    except (RuntimeError, ValueError) as error:
        raise BenchError(f"these sizes are impossible: {one_line(error)}") from None


def _count(workload: Workload) -> StepCost:
    with torch.device("meta"):
        model = workload.build_model(fused=False)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    states = workload.optimizer().states_per_parameter
    state_bytes = 4 * parameters * (2 + states)  # weights, gradients and the optimizer's state
    _require_memory(workload, parameters, state_bytes)

    # By storage, as a tensor may be saved twice, or as a view.
    saved: set[torch.UntypedStorage] = set()

    def note_saved(tensor: Tensor) -> Tensor:
        saved.add(tensor.untyped_storage())
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(note_saved, lambda tensor: tensor)
    with FlopCounterMode(display=False) as counter, hooks:
        workload.loss(model, *workload.meta_batch()).backward()
    saved -= {parameter.untyped_storage() for parameter in model.parameters()}
    activation_bytes = sum(storage.nbytes() for storage in saved)
    if workload.run.precision != Precision.FP32:
        activation_bytes //= 2
    _require_memory(workload, parameters, state_bytes + activation_bytes)

    return StepCost(
        parameters=parameters,
        flops=counter.get_total_flops(),
        # It reads the gradient, and reads and writes the weight and each state.
        optimizer_traffic_bytes=4 * parameters * (3 + 2 * states),
        memory_bytes=state_bytes + activation_bytes,
    )


def _require_memory(workload: Workload, parameters: int, needed: int) -> None:
    available = available_memory(workload.device)
    if needed > available:
        raise BenchError(
            f"the model does not fit: {parameters:,} parameters at batch {workload.batch_size} "
            f"need at least {format_bytes(needed)}, and {workload.device} has "
            f"{format_bytes(available)} available"
        )
