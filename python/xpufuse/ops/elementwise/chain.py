"""As many steps as one kernel takes, and what their backward pass needs."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpufuse.ops.elementwise.frame import Frame
from xpufuse.ops.elementwise.steps import COMPARISONS, MOST_STEPS, Step, Steps, apply_steps
from xpufuse.runtime.autocast import autocast_widens
from xpufuse.runtime.backends import Backend, Fields
from xpufuse.runtime.eligibility import wants_gradient
from xpufuse.runtime.gradients import Gradients, Needs
from xpufuse.runtime.layout import dense, empty_like

# One for each step: its tensor or its dropout mask, if it has one.
Operands = Sequence[Tensor | None]
View = Callable[[Tensor], Tensor]

MOST_TABLES = 3
# Beyond this, the kernels' pow would be less accurate than PyTorch's.
LARGEST_EXPONENT = 8

_PASSES_GRADIENT = {"add", "sub"}
_ADDITIVE = {*_PASSES_GRADIENT, "rsub"}
_LINEAR = {*_ADDITIVE, "mul", "div", "round", "dropout"}
# PyTorch's derivative of these reads their output, or nothing, and so does not keep their input.
_FORGET_INPUT = {*_LINEAR, "relu", "sigmoid", "tanh", "exp", "sqrt"}
_WITH_NUMBER = {"max": "clamp_min", "min": "clamp_max"}
# Those that have a pole, or no value below zero. With a number, div has neither.
_WITH_POLE = {"sqrt", "log", "pow", "div", "rdiv"}
# Those whose value may jump or grow without bound, and those whose derivative does not.
_UNSTEADY = {*_WITH_POLE, *COMPARISONS, "round", "exp"}
_SMOOTH = {*_ADDITIVE, "mul", "dropout", "square", "sigmoid", "log_sigmoid", "tanh", "mish"}
_SMOOTH |= {"silu", "gelu", "gelu_tanh"}
# On a GPU, autocast runs these in fp32.
_WIDENED = {"exp", "log", "pow", "square", "rdiv"}


def _has_slope_at(step: Step, x: float) -> bool:
    with torch.inference_mode(False), torch.enable_grad():
        out: Any = apply_steps(torch.tensor(x, device="cpu", requires_grad=True), [step])
    return bool(out.grad_fn(torch.ones_like(out)))


# PyTorch's versions differ in the derivative at these kinks. The kernels are told which to take.
_SLOPE_AT_KINK = {
    "clamp_min": _has_slope_at(("max", 0), 0.0),
    "clamp_max": _has_slope_at(("min", 0), 0.0),
    "hardswish": _has_slope_at(("hardswish",), -3.0),
}


class Link(NamedTuple):
    """A step without its tensor."""

    name: str
    numbers: Sequence[float] = ()
    operand_shape: Sequence[int] | None = None


class Chain(NamedTuple):
    """Holds no tensor, so that autograd alone decides how long they live."""

    frame: Frame
    links: tuple[Link, ...]
    last_reader: int  # The last step whose derivative depends on its input, or -1.

    @property
    def compares(self) -> bool:
        return self.links[-1].name in COMPARISONS

    @property
    def saves_output(self) -> bool:
        """After a sum of tensors and then relu, the output tells backward all it needs."""
        return self.links[-1].name == "relu" and all(
            link.name in _PASSES_GRADIENT and not link.numbers for link in self.links[:-1]
        )

    @property
    def saves_value(self) -> bool:
        return self.last_reader >= 0 and not self.saves_output

    @property
    def has_poles(self) -> bool:
        return not self._names.isdisjoint(_WITH_POLE)

    @property
    def steadiness(self) -> tuple[bool, bool]:
        """As Operator.steadiness()."""
        return self._names.isdisjoint(_UNSTEADY), self._names <= _SMOOTH

    @property
    def _names(self) -> set[str]:
        return {"mul" if each.name == "div" and each.numbers else each.name for each in self.links}

    def with_trained_operands(self) -> "Chain":
        """As fit() would have made it if each tensor wanted a gradient."""
        readers = [
            at
            for at, link in enumerate(self.links)
            if link.operand_shape is not None and link.name not in _ADDITIVE
        ]
        return self._replace(last_reader=max([self.last_reader, *readers]))

    def with_masks(self, operands: Operands) -> Operands:
        """Draws each dropout's mask, as PyTorch's does on the CPU."""
        return [
            self.frame.empty_booleans().bernoulli_(1 - link.numbers[0])
            if link.name == "dropout"
            else operand
            for link, operand in zip(self.links, operands, strict=True)
        ]

    def kept(self, operands: Operands, trains_value: bool) -> tuple[list[Tensor | None], list[int]]:
        """Without those that backward does not read, and the positions of the borrowed ones.

        `trains_value` is whether the first value needs a gradient.
        """
        recomputed = self.last_reader if self.saves_value else 0
        kept, borrowed = [*operands], []
        for index, (link, operand) in enumerate(zip(self.links, operands, strict=True)):
            if link.name in _ADDITIVE and index >= recomputed:
                kept[index] = None
            elif link.operand_shape is not None and not _keeps_operand(link, operand, trains_value):
                borrowed.append(index)
            trains_value = trains_value or wants_gradient(operand)
        return kept, borrowed

    def borrows_value(self, x: Tensor, operand: Tensor | None) -> bool:
        """Whether backward reads x and PyTorch's would not. `operand` is the first step's."""
        first = self.links[0]
        if first.name in ("mul", "div"):
            return self.saves_value and not wants_gradient(operand)
        # PyTorch takes the reciprocal of a number's divisor, and keeps that.
        forgets = first.name in _FORGET_INPUT or (first.name == "rdiv" and operand is None)
        return self.saves_value and (forgets or not wants_gradient(x, operand))

    def steps(self, operands: Operands) -> list[Step]:
        """The chain for PyTorch to run, with the masks that were drawn."""
        steps: list[Step] = []
        for (name, numbers, _), operand in zip(self.links, operands, strict=True):
            if name == "dropout":
                steps += ("mul", operand), ("div", 1 - numbers[0])
            else:
                steps.append((name, *numbers) if operand is None else (name, operand))
        return steps

    def epilogue(self, view: View, operands: Operands) -> Fields:
        """The `steps` and `truths` of the C++ Epilogue."""
        truths = self.frame.empty_booleans() if self.compares else None
        return dict(steps=self._step_fields(view, operands, [None] * len(operands)), truths=truths)

    def _step_fields(self, view: View, operands: Operands, grads: Operands) -> list[Fields]:
        """Those of each C++ Step."""

        def seen(tensor: Tensor | None) -> Tensor | None:
            if tensor is None:
                return None
            if tensor.numel() < math.prod(self.frame.shape):
                return self.frame.table(tensor)
            return view(dense(tensor, self.frame.channels_last))

        fields: list[Fields] = []
        for (name, numbers, _), operand, grad in zip(self.links, operands, grads, strict=True):
            first, second, *_ = *numbers, 0, 0
            if name == "dropout":
                fields.append(dict(operation="mul", first=1 / (1 - first), mask=operand))
                continue
            name = _WITH_NUMBER.get(name, name) if numbers else name
            second = _SLOPE_AT_KINK.get(name, second)
            tensors = dict(operand=seen(operand), grad_operand=seen(grad))
            fields.append(dict(operation=name, first=first, second=second, **tensors))
        return fields

    def backward(
        self,
        backend: Backend,
        view: View,
        operands: Operands,
        saved: Tensor | None,
        grad: Tensor,
        grad_bias: Tensor | None,
        needs: Needs,
    ) -> tuple[Tensor, Gradients]:
        """Fills `grad_bias`, and returns the gradient of the first value and of each operand."""
        layout = self.frame.channels_last
        grad = dense(grad, layout)
        changing = [i for i, link in enumerate(self.links) if link.name not in _PASSES_GRADIENT]
        grad_z = empty_like(backend, grad, layout) if changing else grad

        # A tensor that is added before or after all that changes the gradient shares a gradient.
        grads: Gradients = [None] * len(self.links)
        written: Gradients = [None] * len(self.links)
        for index, (name, _, shape) in enumerate(self.links):
            if shape is None or not needs[index]:
                continue
            if shape != self.frame.shape:
                grads[index] = written[index] = grad.new_empty(shape)
            elif name != "add" or (changing and changing[0] < index < changing[-1]):
                grads[index] = written[index] = empty_like(backend, grad, layout)
            else:
                grads[index] = grad_z if changing and index < changing[0] else grad

        writes = any(each is not None for each in written)
        if changing or writes or grad_bias is not None:
            # Adding the absent operands to the output leaves it, and so relu's derivative, alone.
            plain_relu = self.saves_output and not writes
            incoming = dict(
                grad_out=view(grad),
                activation="relu" if plain_relu else "none",
                pre_activation=None if saved is None else view(dense(saved, layout)),
                grad_bias=grad_bias,
                steps=() if plain_relu else self._step_fields(view, operands, written),
            )
            backend.on(grad).epilogue_backward(incoming, grad_z=view(grad_z) if changing else None)
        return grad_z, grads


def _keeps_operand(link: Link, operand: Tensor | None, trains_value: bool) -> bool:
    """Whether PyTorch's own operator does."""
    if link.name in ("mul", "rdiv"):
        return trains_value
    return link.name not in _ADDITIVE and (trains_value or wants_gradient(operand))


def fit(frame: Frame, steps: Steps, x: Tensor) -> tuple[Chain | None, Operands]:
    """The longest start of the steps that one kernel takes. x has the frame's dtype and device."""
    links: list[Link] = []
    operands: list[Tensor | None] = []
    last_reader, tables = -1, 0
    widens = x.dtype != torch.float32 and autocast_widens(x)
    for name, *arguments in steps[:MOST_STEPS]:
        operand = None
        if arguments and isinstance(arguments[0], Tensor):
            operand = frame.fitted(arguments[0])
            tables += operand is not None and operand.shape != frame.shape
            if operand is None or tables > MOST_TABLES:
                break
        elif not _takes_numbers(name, arguments) or (widens and name in _WIDENED):
            break
        if name not in _LINEAR or (wants_gradient(operand) and name not in _ADDITIVE):
            last_reader = len(links)
        link = Link(name, (*arguments,)) if operand is None else Link(name, (), operand.shape)
        links.append(link)
        operands.append(operand)
    return Chain(frame, (*links,), last_reader) if links else None, operands


def _takes_numbers(name: str, numbers: Sequence[float]) -> bool:
    if name == "pow":
        return abs(numbers[0]) <= LARGEST_EXPONENT
    if name == "dropout":
        return 0 < numbers[0] < 1  # Otherwise PyTorch draws nothing.
    return all(number == number for number in numbers)
