"""An operator: its meaning, its ordered implementations, and the choice among them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from xpufuse import recording
from xpufuse.backends import Backend, backend_for
from xpufuse.backends.base import Plan
from xpufuse.ops.finite import RETIRED, is_finite, is_kernel_at_fault, retire
from xpufuse.switches import switches

# One for each tensor argument but the residual, or None where it is not needed.
Gradients = list[Tensor | None]


class Arguments(Protocol):
    """A named tuple of the tensors, from x to the residual, and then the options."""

    @property
    def x(self) -> Tensor: ...
    @property
    def residual(self) -> Tensor | None: ...
    @property
    def activation(self) -> str: ...
    def _replace(self, *args: Any, **changes: Any) -> Self: ...
    def __getitem__(self, index: slice, /) -> tuple[Any, ...]: ...


A = TypeVar("A", bound=Arguments)


class Implementation(ABC, Generic[A]):
    """One way to run an operator natively. All of an operator's agree on what `saved` holds."""

    name: str

    @abstractmethod
    def plan(self, backend: Backend, args: A) -> Plan: ...

    @abstractmethod
    def forward(self, backend: Backend, args: A, training: bool) -> tuple[Tensor, Tensor | None]:
        """The output, and what backward needs besides the arguments."""

    @abstractmethod
    def backward(
        self, backend: Backend, args: A, saved: Tensor | None, grad: Tensor, needs: Sequence[bool]
    ) -> Gradients: ...


class Choice(NamedTuple):
    """Without a back end and an implementation, the reference."""

    declined: dict[str, str]
    kernel: str = "reference"
    backend: Backend | None = None
    implementation: Implementation[Any] | None = None

    def announce(self, operator: str) -> None:
        if recording.listeners:
            backend = self.backend.name if self.backend else "torch"
            recording.announce(recording.Call(operator, backend, self.kernel, self.declined))


class Operator(ABC, Generic[A]):
    name: str
    arguments: Callable[..., A]
    # In torch.library's notation, up to the residual and after it.
    tensor_schema: tuple[str, ...]
    option_schema: tuple[str, ...]
    implementations: tuple[Implementation[A], ...]

    @abstractmethod
    def reference(self, args: A) -> Tensor:
        """The plain PyTorch expression: the operator's meaning, and its higher derivatives."""

    @abstractmethod
    def reference_forward(self, args: A, training: bool) -> tuple[Tensor, Tensor | None]:
        """The reference as an Implementation's forward, for where autograd is not recording."""

    @abstractmethod
    def reference_backward(
        self, args: A, saved: Tensor | None, grad: Tensor, needs: Sequence[bool]
    ) -> Gradients: ...

    @abstractmethod
    def empty_results(
        self, backend: Backend | None, args: A, training: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Uninitialised results of forward, which fix their shapes and layouts."""

    @abstractmethod
    def empty_gradients(
        self, backend: Backend | None, args: A, needs: Sequence[bool]
    ) -> Gradients: ...

    def saves_output(self, args: A) -> bool:
        """Whether backward is given the output as `saved`."""
        return False

    def out_dtype(self, args: A) -> torch.dtype:
        return args.x.dtype

    def decline_all(self, reason: str) -> Choice:
        return Choice({each.name: reason for each in self.implementations})

    def choose(self, args: A) -> Choice:
        backend = backend_for("cpu" if args.x.is_cpu else args.x.device.type)
        if isinstance(backend, str):
            return self.decline_all(backend)
        declined: dict[str, str] = {}
        for implementation in self.implementations:
            kernel, objection = backend.review(self.name, implementation.plan(backend, args))
            if backend.retired and (self.name, kernel) in backend.retired:
                objection = RETIRED
            elif kernel and (objection is None or switches.force_kernels):
                return Choice(declined, kernel, backend, implementation)
            declined[implementation.name] = objection or "there is no kernel"
        return Choice(declined)

    def forward(self, choice: Choice, args: A, training: bool) -> tuple[Tensor, Tensor | None]:
        choice.announce(self.name)
        _, kernel, backend, implementation = choice
        if backend is None or implementation is None:
            return self.reference_forward(args, training)
        ours = implementation.forward(backend, args, training)
        if switches.check_finite and not is_finite(ours[0]):
            theirs = self.reference_forward(args, training)
            if is_finite(theirs[0]):
                retire(backend, self.name, kernel)
                return theirs
        return ours

    def backward(
        self, choice: Choice, args: A, saved: Tensor | None, grad: Tensor, needs: Sequence[bool]
    ) -> Gradients:
        if choice.backend and (self.name, choice.kernel) in choice.backend.retired:
            choice = self.choose(args)
        choice.announce(f"{self.name}_backward")
        _, kernel, backend, implementation = choice
        if backend is None or implementation is None:
            return self.reference_backward(args, saved, grad, needs)
        ours = implementation.backward(backend, args, saved, grad, needs)
        if switches.check_finite and not all(map(is_finite, ours)):
            theirs = self.reference_backward(args, saved, grad, needs)
            if is_kernel_at_fault(ours, theirs):
                retire(backend, self.name, kernel)
                return theirs
        return ours
