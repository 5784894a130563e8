"""Checks that the fused model's gradient of every parameter is stock PyTorch's."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from xpu_bench.core.modes import EAGER, Mode
from xpu_bench.core.options import Precision
from xpu_bench.core.trainer import Trainer
from xpu_bench.core.workload import Workload

# Large enough to keep fp16 gradients from underflowing. Not a power of two, so that even in fp32
# a scaled pass rounds differently from the reference.
LOSS_SCALE = 768.0


@dataclass(frozen=True)
class Tolerance:
    relative: float  # of the gradient's own L2 norm
    noise_multiple: float  # of stock's rounding error, which is all there is to a zero gradient


TOLERANCES = {
    Precision.FP32: Tolerance(relative=1e-4, noise_multiple=32),
    Precision.FP16: Tolerance(relative=2e-3, noise_multiple=3),
    Precision.BF16: Tolerance(relative=1.5e-2, noise_multiple=3),
}


@dataclass(frozen=True)
class GradientCheck:
    """One parameter. The three figures are L2 norms."""

    parameter: str
    norm: float
    error: float | None  # None if the gradient is missing or not finite
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error is not None and self.error <= self.allowed

    def describe(self) -> str:
        if self.error is None:
            return f"{self.parameter} is missing or not finite"
        return (
            f"{self.parameter} is off by {self.error:.2e} in a norm of {self.norm:.2e}, "
            f"where {self.allowed:.2e} is allowed"
        )


def check_gradients(workload: Workload, mode: Mode) -> list[GradientCheck]:
    """Hold `mode` against eager fp32 on the first batch.

    One model lives at a time, so this needs no more memory than training does.
    """
    precision = workload.run.precision
    tolerance = TOLERANCES[precision]
    reference = dict(
        _gradients(workload, replace(EAGER, tf32=False), Precision.FP32, loss_scale=1.0)
    )

    def errors_of(candidate: Mode) -> dict[str, float]:
        return {
            name: _norm(gradient.sub_(reference[name]))
            for name, gradient in _gradients(workload, candidate, precision, LOSS_SCALE)
        }

    noise, errors = errors_of(EAGER), errors_of(mode)
    checks = []
    for name, gradient in reference.items():
        norm, error = _norm(gradient), errors.get(name, math.nan)
        # Where stock itself overflows, its error is no yardstick.
        stock_error = noise[name] if math.isfinite(noise[name]) else 0.0
        allowed = tolerance.relative * norm + tolerance.noise_multiple * stock_error
        checks.append(GradientCheck(name, norm, error if math.isfinite(error) else None, allowed))
    return checks


def _gradients(
    workload: Workload, mode: Mode, precision: Precision, loss_scale: float
) -> Iterator[tuple[str, Tensor]]:
    trainer = Trainer(workload, mode, precision)
    torch.autograd.backward(trainer.loss(trainer.batch(0)) * loss_scale)
    for name, parameter in trainer.model.named_parameters():
        if parameter.grad is not None:
            yield name, parameter.grad.div_(loss_scale)
        # Freed now, whenever the garbage collector gets to the model.
        parameter.grad = None
        parameter.data = parameter.new_empty(0)


def _norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor))
