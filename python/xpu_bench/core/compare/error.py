"""How far a mode's gradients are from the exact ones."""

import copy
import math

import torch

from xpu_bench.core.trainer import Trainer
from xpu_bench.core.workload import Batch

# Keeps fp16 gradients from underflowing, and rounds nothing.
LOSS_SCALE = 1024.0


def gradient_error(trainer: Trainer, batch: Batch) -> float:
    """The relative L2 error of all the gradients together, against the same model in fp64.

    In fp64, xpufuse's operators are PyTorch's.
    """
    trainer.optimizer.zero_grad()
    exact_model = copy.deepcopy(trainer.model).double()
    exact_batch = (each.double() if each.is_floating_point() else each for each in batch)
    # Timing every fp64 algorithm would take longer than this one pass.
    with torch.backends.cudnn.flags(enabled=True, benchmark=False):
        torch.autograd.backward(trainer.workload.loss(exact_model, *exact_batch))
    torch.autograd.backward(trainer.loss(batch) * LOSS_SCALE)

    errors, norms = [], []
    for own, exact in zip(trainer.model.parameters(), exact_model.parameters(), strict=True):
        assert own.grad is not None and exact.grad is not None  # every layer is trained
        errors.append(float((own.grad / LOSS_SCALE - exact.grad).norm()))
        norms.append(float(exact.grad.norm()))
    return math.hypot(*errors) / math.hypot(*norms)
