"""The choice among an operator's implementations, and the two passes of the one that was chosen."""

from functools import partial
from typing import Any, NamedTuple

from torch.autograd import profiler
from torch.compiler import is_compiling

from xpufuse import recording
from xpufuse.runtime import torch_internals
from xpufuse.runtime.backends import Backend, backend_for
from xpufuse.runtime.finite import RETIRED, checked
from xpufuse.runtime.gradients import Gradients, Needs, Tensors
from xpufuse.runtime.operator import A, Implementation, Operator
from xpufuse.runtime.recorder import deciding, each_time, each_time_if, setting
from xpufuse.runtime.verdicts.judging import review
from xpufuse.runtime.verdicts.ledger import is_measuring
from xpufuse.switches import switches


class Choice(NamedTuple):
    """Without a back end and an implementation, the reference."""

    declined: tuple[tuple[str, str], ...]  # Each implementation before it, and its objection.
    kernel: str = "reference"
    backend: Backend | None = None
    implementation: Implementation[Any] | None = None

    def announce(self, operator: str) -> None:
        backend = self.backend.name if self.backend else "torch"
        call = partial(recording.announce, operator, backend, self.kernel, self.declined)
        each_time_if(recording.listeners, call)
        overheard = recording.Call(operator, backend, self.kernel, dict(self.declined))
        each_time_if(recording.overhearers, partial(recording.mention, overheard))


@deciding
def choose(operator: Operator[A], args: A, trains: bool = False, tries: bool = True) -> Choice:
    """The first implementation without an objection from its plan, or from a trial.

    `trains` is for where the tensors do not show that. Without `tries` only the plans are asked.
    """
    backend = backend_for(args[0].device.type)
    if isinstance(backend, str):
        return decline_all(operator, backend)
    if lack := backend.why_not(args[0], *operator.unplanned_kernels):
        return decline_all(operator, lack)
    declined: tuple[tuple[str, str], ...] = ()
    tries = tries and is_measuring(backend, args[0])
    for place, implementation in enumerate(operator.implementations):
        kernel, objection = backend.review(operator.name, implementation.plan(backend, args))
        if kernel and tries:
            objection = review(operator, backend, args, place, kernel, objection, trains)
        if kernel and (objection is None or switches.force_kernels):
            if not backend.is_retired(operator.name, kernel):
                return Choice(declined, kernel, backend, implementation)
            objection = RETIRED
        declined += ((implementation.name, objection or "there is no kernel"),)
    return Choice(declined)


def decline_all(operator: Operator[A], reason: str) -> Choice:
    return Choice(tuple((each.name, reason) for each in operator.implementations))


def announce_declined(operator: Operator[A], reason: str) -> None:
    """For a call that no implementation was asked about. Dynamo can trace this."""
    if not is_compiling():
        decline_all(operator, reason).announce(operator.name)


def infer(operator: Operator[A], choice: Choice, args: A) -> Tensors:
    """A forward pass outside autograd, which would otherwise name it to the profiler."""
    scope = _open_scope(operator.name) if setting(torch_internals.is_profiling) else None
    results = run_forward(operator, choice, args, False)
    if scope is not None:
        _close_scope(scope)
    return results[: operator.outputs]


@each_time
def _open_scope(operator: str) -> Any:
    return profiler.record_function(f"xpufuse::{operator}").__enter__()


@each_time
def _close_scope(scope: Any) -> None:
    scope.__exit__(None, None, None)


def run_forward(operator: Operator[A], choice: Choice, args: A, training: bool) -> Tensors:
    def reference() -> Tensors:
        # PyTorch refuses in-place writes to a view that an autograd.Function made.
        results = operator.reference_forward(args, training)
        return tuple(None if each is None else torch_internals.unviewed(each) for each in results)

    choice.announce(operator.name)
    _, kernel, backend, implementation = choice
    if backend is None or implementation is None:
        return reference()
    ours = implementation.forward(backend, args, training)
    return checked(backend, operator.name, kernel, ours, reference, count=1)


def run_backward(
    operator: Operator[A], choice: Choice, args: A, saved: Tensors, grads: Tensors, needs: Needs
) -> Gradients:
    if choice.backend and choice.backend.is_retired(operator.name, choice.kernel):
        choice = choose(operator, args, trains=True)
    choice.announce(f"{operator.name}_backward")
    declined, kernel, backend, _ = choice
    reference = partial(operator.reference_backward, args, saved, grads, needs)
    if backend is None:
        return reference()
    ours = operator.implementations[len(declined)].backward(backend, args, saved, grads, needs)
    return checked(backend, operator.name, kernel, ours, reference)
