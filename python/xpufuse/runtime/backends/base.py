"""What the operators need from a back end."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpufuse.runtime.recorder import setting

# The kernel that would run, if any, and why it cannot or should not.
Plan = tuple[str | None, str | None]
# A struct of the C++ API, by its fields' names. Those that are left out keep their defaults.
Fields = dict[str, Any]
NO_KERNEL: Plan = None, "there is no kernel"


class Hardware(NamedTuple):
    name: str
    driver: str
    # Whether the plans' thresholds were measured on its like. If not, trials decide.
    is_measured: bool


class _OnStream:
    def __init__(self, kernels: Any, stream: object) -> None:
        self._kernels, self._stream = kernels, stream

    def __getattr__(self, name: str) -> Any:
        return partial(getattr(self._kernels, name), self._stream)


class Backend(ABC):
    name: str
    detail: str
    # Whether its products are oneDNN's, and so have that library's faults.
    uses_onednn = False
    # The dtypes in which a product inside another operator is ours, however small.
    own_product_dtypes: tuple[torch.dtype, ...] = ()

    def __init__(self, kernels: Any) -> None:
        self.kernels, self._found = kernels, set[str]()
        # The (operator, kernel) pairs that produced non-finite values where PyTorch did not.
        self.retired: frozenset[tuple[str, str]] = frozenset()
        self._hardware: dict[int, Hardware] = {}

    def hardware(self, tensor: Tensor) -> Hardware:
        if (index := tensor.get_device()) not in self._hardware:
            self._hardware[index] = self.identify(index)
        return self._hardware[index]

    def identify(self, device_index: int) -> Hardware:
        return Hardware(self.detail, "", False)

    def settings_in_verdicts(self, operator: str) -> list[str]:
        """In words, those that change the kernel's speed or accuracy, or PyTorch's."""
        return []

    def is_retired(self, operator: str, kernel: str | None) -> bool:
        return (operator, kernel) in setting(getattr, self, "retired")

    @abstractmethod
    def stream(self, tensor: Tensor) -> object:
        """The native stream on which work for this tensor belongs right now."""

    def empty_cache(self) -> None:  # noqa: B027 (a GPU's memory is all PyTorch's)
        """Returns the memory that is kept for reuse."""

    def on(self, tensor: Tensor) -> Any:
        """The kernels, with the stream for that tensor as their first argument."""
        return _OnStream(self.kernels, self.stream(tensor))

    def why_not(self, tensor: Tensor, *kernels: str) -> str | None:
        """Whether it declines the tensor's device, or lacks these kernels, which have no plan.

        Ask this before anything that needs the tensor's stream.
        """
        for name in kernels:
            if name not in self._found and not self.kernels.has_kernel(self.stream(tensor), name):
                return f"the back end has no {name} kernel"
            self._found.add(name)
        return None

    def plan(self, kernel: str, tensor: Tensor, *problem: object, **named: object) -> Plan:
        """The native plan, on that tensor's device. A back end declines a kernel that it lacks."""
        ask = getattr(self.kernels, f"plan_{kernel}", None)
        return NO_KERNEL if ask is None else ask(self.stream(tensor), *problem, **named)

    def shares_conv_with_vendor(self, plan: Plan, filters: Sequence[int]) -> bool:
        """Whether a channels-last convolution that it declines gets its weight gradient from us."""
        return False

    def review(self, operator: str, plan: Plan) -> Plan:
        """A native plan, amended for the settings that only Python knows."""
        return plan

    def empty(self, like: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        """A dense tensor with the dtype and device of `like`."""
        return like.new_empty_strided(shape, strides)
