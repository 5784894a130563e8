"""Breaks a kernel on purpose, to exercise the non-finite fallback."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from xpufuse.backends import backend_for


class _FaultyKernels:
    def __init__(self, kernels: Any, broken: str) -> None:
        self.kernels, self.broken = kernels, broken

    def __getattr__(self, name: str) -> Any:
        kernel = getattr(self.kernels, name)
        if name != self.broken:
            return kernel

        def faulty(*arguments: Any) -> None:
            kernel(*arguments)
            # A step's results are its parameters; any other kernel's come last.
            results = (
                [each[0] for each in arguments[1]] if name.endswith("_step") else arguments[-1]
            )
            for tensor in [results] if isinstance(results, Tensor) else results:
                if tensor is not None:
                    tensor.detach().fill_(float("nan"))

        return faulty


@contextmanager
def inject_fault(operator: str, device_type: str = "cpu") -> Iterator[None]:
    """Makes a kernel return NaN inside the block, and reinstates it afterwards.

    `operator` is named as record() names it: "linear", "conv2d_backward", "adam" and so on.
    """
    backend = backend_for(device_type)
    if isinstance(backend, str):
        raise RuntimeError(backend)
    kernels, retired = backend.kernels, set(backend.retired)
    names = [
        n for n in (operator, f"{operator}_forward", f"{operator}_step") if hasattr(kernels, n)
    ]
    if not names:
        raise ValueError(f"there is no kernel for {operator!r}")
    backend.kernels = _FaultyKernels(kernels, names[0])
    try:
        yield
    finally:
        backend.kernels, backend.retired = kernels, retired
