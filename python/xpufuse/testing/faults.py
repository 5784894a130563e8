"""Breaks a kernel on purpose, to exercise the non-finite fallback and the tests themselves."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from xpufuse.runtime.backends import backend_for
from xpufuse.runtime.plans import forget_plans
from xpufuse.runtime.recorder import each_time
from xpufuse.runtime.torch_internals import tree_leaves
from xpufuse.switches import measure_kernels

# Spoils one of a kernel's results in place.
Fault = Callable[[Tensor], object]

_sleep = each_time(time.sleep)
_NAMED_INPUTS = "grad_out", "second_grad_out", "grad_sum", "residual"


def all_nan(result: Tensor) -> None:
    result.fill_(torch.nan)


def one_wrong_element(result: Tensor) -> None:
    """The last is off by its own size and a typical element's."""
    if result.numel():
        last = result[(-1,) * result.dim()]
        last += last.abs() + result.float().square().mean().sqrt()


def slowed(result: Tensor) -> None:
    """Leaves it as it is, and keeps its device busy for many milliseconds."""
    if result.is_cpu:
        _sleep(0.1)
        return
    ballast = result.new_ones(1 << 26, dtype=torch.float32)
    for _ in range(50):
        ballast.neg_()


def last_bit_lost(result: Tensor) -> None:
    """Makes the error of a correctly rounded result 2.6 times as large."""
    result.view(torch.int16 if result.element_size() == 2 else torch.int32).bitwise_and_(~1)


class _FaultyKernels:
    def __init__(self, kernels: Any, broken: str, fault: Fault) -> None:
        self.kernels, self.broken, self.fault = kernels, broken, fault

    def __getattr__(self, name: str) -> Any:
        kernel = getattr(self.kernels, name)
        if name != self.broken:
            return kernel

        def faulty(*arguments: Any, **named: Any) -> None:
            kernel(*arguments, **named)
            # A step's results are its parameters. Any other kernel's are named, or come last.
            results = [each for key, each in named.items() if key not in _NAMED_INPUTS]
            if name.endswith("_step"):
                results = arguments[1].parameters
            for tensor in tree_leaves(results or arguments[-1]):
                if tensor is not None:
                    self.fault(tensor.detach())

        return faulty


@contextmanager
def inject_fault(operator: str, device_type: str = "cpu", fault: Fault = all_nan) -> Iterator[None]:
    """Makes a kernel spoil its results inside the block, and reinstates it afterwards.

    `operator` is named as record() names it: "linear", "conv2d_backward", "adam" and so on.
    """
    backend = backend_for(device_type)
    if isinstance(backend, str):
        raise RuntimeError(backend)
    kernels, retired = backend.kernels, backend.retired
    names = [
        n for n in (operator, f"{operator}_forward", f"{operator}_step") if hasattr(kernels, n)
    ]
    if not names:
        raise ValueError(f"there is no kernel for {operator!r}")
    backend.kernels = _FaultyKernels(kernels, names[0], fault)
    forget_plans()
    try:
        # A trial would keep the fault from showing, and leave its verdict on disk.
        with measure_kernels(False):
            yield
    finally:
        backend.kernels, backend.retired = kernels, retired
        forget_plans()
