"""The description of an operator: its meaning in PyTorch's terms, and how it lowers to kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from xpufuse.runtime import torch_internals
from xpufuse.runtime.backends import Backend
from xpufuse.runtime.backends.base import NO_KERNEL, Plan
from xpufuse.runtime.gradients import Gradients, Needs, Tensors, added, filled, pull_back
from xpufuse.runtime.layout import empty, empty_like
from xpufuse.runtime.verdicts.samples import Sampler, tensors_in

# A named tuple of tensors and then options. The operator runs on the first tensor's device.
A = TypeVar("A", bound=tuple[Any, ...])


@dataclass(frozen=True)
class Implementation(Generic[A]):
    """One way to run an operator natively. All of an operator's agree on what they save."""

    name: str
    plan: Callable[[Backend, A], Plan]
    forward: Callable[[Backend, A, bool], Tensors]
    backward: Callable[[Backend, A, Tensors, Tensors, Needs], Gradients]


class Operator(ABC, Generic[A]):
    """Results are always tuples, the outputs first. Any of them may be None."""

    name: str
    # Its annotations give the schema in torch.ops.xpufuse.
    arguments: Callable[..., A]
    # Whether the last tensor is a residual that is added last, which backward then never sees.
    adds_residual = False
    # The names of the tensors that may have any dtype, such as indices and masks.
    any_dtype: tuple[str, ...] = ()
    # How many of forward's results are outputs, and how many follow them for backward.
    outputs = 1
    saved = 0
    # How many of the latter are intermediate values of the reference, such as a product before its
    # activation. Autograd knows them as outputs, so second derivatives need not make them again.
    intermediates = 0
    # If the outputs depend on different tensors: for each, the positions of its own.
    sources: Sequence[Collection[int]] = ()
    # Names a second implementation: the same methods, with `by_vendor` set.
    vendor_name: str | None = None
    by_vendor = False
    # The kernels that it launches, though no plan asks about them.
    unplanned_kernels: tuple[str, ...] = ()
    # For trials. The names of the float tensors that get no gradient, and of the arguments that
    # do not bear on a call's class. Whether the reference is made of our own operators.
    constants: tuple[str, ...] = ()
    incidental: tuple[str, ...] = ("float32_parameter_grads",)
    is_composite = False

    # From `arguments`: the number of tensors, and of those but a residual that is added last.
    tensors: int
    inputs: int
    any_dtype_positions: tuple[int, ...]
    # From dispatch.register(): the two operators in torch.ops.xpufuse, and the eager Function.
    forward_op: Callable[..., Any]
    backward_op: Callable[..., list[Tensor]]
    apply: Callable[[Tensors, A, Any], Tensors]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if hasattr(cls, "arguments"):
            fields = cls.arguments.__annotations__
            cls.tensors = sum(kind in (Tensor, Tensor | None) for kind in fields.values())
            cls.inputs = cls.tensors - cls.adds_residual
            cls.any_dtype_positions = tuple([*fields].index(name) for name in cls.any_dtype)

    @abstractmethod
    def reference(self, args: A) -> Tensors:
        """The plain PyTorch expression: the operator's meaning, and its higher derivatives."""

    # The lowering. It may depend on the tensors' metadata, the options and the settings alone.

    def plan(self, backend: Backend, args: A) -> Plan:
        return NO_KERNEL

    def forward(self, backend: Backend, args: A, training: bool) -> Tensors:
        """The outputs, and then what backward needs besides the arguments."""
        return self.reference_forward(args, training)

    def backward(
        self, backend: Backend, args: A, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        """`grads` has None for an output that received no gradient, but never for all of them."""
        return self.reference_backward(args, saved, grads, needs)

    def implementation(self, name: str = "fused") -> Implementation[A]:
        return Implementation(name, self.plan, self.forward, self.backward)

    @property
    def implementations(self) -> Sequence[Implementation[A]]:
        """A call goes to the first whose plan has no objection."""
        if self.vendor_name is None:
            return (self.implementation(),)
        twin = copy(self)
        twin.by_vendor = True
        return self.implementation(), twin.implementation(self.vendor_name)

    # Shapes, layouts and dtypes. Without a back end these also serve a compiler's fake tensors.

    def empty_results(self, backend: Backend | None, args: A, training: bool) -> Tensors:
        """Uninitialised results of forward: by default the reference's outputs, contiguous."""
        meta = [each.to("meta") if isinstance(each, Tensor) else each for each in args]
        outputs = self.reference(self.arguments(*meta))
        return tuple(empty(backend, args[0], each.shape, dtype=each.dtype) for each in outputs)

    def empty_gradient(self, backend: Backend | None, args: A, position: int) -> Tensor:
        return empty_like(backend, args[position])

    def empty_gradients(self, backend: Backend | None, args: A, needs: Needs) -> Gradients:
        return [
            self.empty_gradient(backend, args, at) if need else None
            for at, need in enumerate(needs)
        ]

    # What backward keeps. saving.py explains the words.

    def to_save(self, args: A, results: Tensors) -> Tensors:
        """What backward finds as the arguments' tensors, and then as `saved`.

        One that keeps an output in an argument's place overrides differentiate() too.
        """
        return *args[: self.inputs], *results[self.outputs :]

    def options(self, args: A) -> tuple[Any, ...]:
        """What backward keeps besides tensors."""
        return args[self.tensors :]

    def restored(self, tensors: Tensors, options: Any, grads: Tensors) -> tuple[A, Tensors]:
        """Backward's arguments and `saved`, from to_save() and options()."""
        inputs = *tensors[: self.inputs], *[None] * self.adds_residual
        return self.arguments(*inputs, *options), tensors[self.inputs :]

    def unread(self, args: A) -> Collection[int]:
        """The positions of the tensors whose values no wanted gradient depends on."""
        return ()

    def borrowed(self, args: A) -> Collection[int]:
        """The positions of the tensors that backward reads, though PyTorch's would not."""
        return ()

    def borrowed_outputs(self, args: A) -> Collection[int]:
        """The same among the outputs."""
        return ()

    # What an eager call may do, and a registered operator may not.

    def declined(self, args: A) -> Tensors:
        """The outputs of a call that no implementation took."""
        return self.reference(args)

    def for_copies(self, args: A, copied: A) -> A:
        """The arguments, of which `copied` has the borrowed ones replaced."""
        return copied

    def for_originals(self, args: Any, originals: Tensors) -> Any:
        """The arguments with which backward makes gradients in the dtypes from before autocast."""
        return args._replace(float32_parameter_grads=True)

    def for_last_backward(self, args: A) -> A:
        """The arguments with which backward may return or overwrite what was saved."""
        return args

    # Which gradients exist.

    def constant_outputs(self, needs: Needs) -> Collection[int]:
        """The positions of the outputs that depend on no tensor whose gradient is wanted."""
        return [out for out, own in enumerate(self.sources) if not any(needs[at] for at in own)]

    def needed(self, needs: Needs, grads: Tensors) -> Needs:
        """Which of the wanted gradients exist, given those that the outputs received."""
        if not self.sources:
            return needs
        pairs = zip(self.sources, grads, strict=True)
        reached = {at for own, grad in pairs if grad is not None for at in own}
        return [need and at in reached for at, need in enumerate(needs)]

    def passed_on(self, needs: Needs, grads: Tensors) -> Gradients | None:
        """The gradients, if they follow from the outputs' with nothing that was saved."""
        return None

    # Trials, on hardware that we have not measured. verdicts/operator_trial.py holds them.

    def judged_as(self, args: A) -> "tuple[Operator[Any], Any] | None":
        """The call whose trial speaks for this one. None if it launches no kernel of ours."""
        return self, args

    def sample(self, args: A, draw: Sampler) -> A:
        """Made-up arguments of the same class. One with integers or tied sizes overrides this."""
        names: Sequence[str] = args._fields  # type: ignore[attr-defined]
        tensors = [
            draw.weight(each) if "weight" in name else draw.like(each)
            for name, each in zip(names, args[: self.tensors], strict=False)
        ]
        return self.arguments(*tensors, *args[self.tensors :])

    def trainable(self, args: A) -> dict[str, Tensor | None]:
        """By name, a tensor for each of backward's gradients, or None if it can have none."""
        names: Sequence[str] = args._fields  # type: ignore[attr-defined]
        return {
            name: None if name in (*self.any_dtype, *self.constants) else each
            for name, each in zip(names, args[: self.inputs], strict=False)
        }

    def extent(self, args: A) -> int:
        """The elements of the largest tensor that the reference reads or makes."""
        return max(each.numel() for each in tensors_in(args))

    def steadiness(self, args: A) -> tuple[bool, bool]:
        """Whether the outputs, and the gradients, have no jump that a rounding could cross."""
        return True, getattr(args, "activation", None) != "relu"

    def has_rival(self, args: A) -> bool:
        """Whether the reference is fit for real use, in a device graph too."""
        return True

    # The reference in an implementation's place, for where autograd is not recording.

    def reference_forward(self, args: A, training: bool) -> Tensors:
        """One that saves more than its outputs overrides this."""
        return tuple(filled(self.empty_results(None, args, training), self.reference(args)))

    def reference_backward(
        self, args: A, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        def detached(values: Any) -> Tensors:
            return tuple(each.detach() if isinstance(each, Tensor) else each for each in values)

        with torch_internals.with_autograd(), torch.no_grad(), torch_internals.no_autocast():
            leaves = self.arguments(*detached(args))
            found = self.differentiate(leaves, detached(saved), grads, needs)
            return filled(self.empty_gradients(None, args, needs), found)

    # The reference's derivatives, which autograd can differentiate again.

    def differentiate(self, args: A, saved: Tensors, grads: Tensors, needs: Needs) -> Gradients:
        middle, count = saved[: self.intermediates], len(needs)
        if not middle or middle[0] is None:
            return self.pull_back(self.reference, args, grads, needs)

        def last_part(*tensors: Tensor) -> Tensors:
            given = self.arguments(*tensors[:count], *args[count:])
            return self.from_intermediates(given, *tensors[count:])

        wanted = *self.needed_last(needs), *[True] * len(middle)
        found = pull_back(last_part, (*args[:count], *middle), grads, wanted)
        return added(found[:count], self.through_intermediates(args, (*found[count:],), needs))

    def to_intermediates(self, args: A) -> Tensors:
        """The first part of the reference."""
        raise NotImplementedError

    def from_intermediates(self, args: A, *intermediates: Tensor) -> Tensors:
        """The rest of it."""
        raise NotImplementedError

    def needed_last(self, needs: Needs) -> Needs:
        """Which of the wanted gradients are those of tensors that from_intermediates() reads."""
        return [False] * len(needs)

    def through_intermediates(self, args: A, grads: Tensors, needs: Needs) -> Gradients:
        last = self.needed_last(needs)
        first = [need and not last[at] for at, need in enumerate(needs)]
        return self.pull_back(self.to_intermediates, args, grads, first)

    def pull_back(
        self, part: Callable[[A], Tensors], args: A, grads: Tensors, needs: Needs
    ) -> Gradients:
        tensors, options = args[: len(needs)], args[len(needs) :]
        return pull_back(lambda *own: part(self.arguments(*own, *options)), tensors, grads, needs)
