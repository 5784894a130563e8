"""A replayed segment as one node of autograd's graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xpufuse.capture.replay.arena import Lease
from xpufuse.capture.replay.conditions import settings, why_not_now
from xpufuse.capture.replay.copies import empty_as
from xpufuse.capture.replay.recording import Grads, Pass, Recording
from xpufuse.runtime.backends import device_graphs
from xpufuse.runtime.eligibility import PLAIN_TYPES
from xpufuse.runtime.gradients import added
from xpufuse.runtime.torch_internals import (
    backward_number,
    has_storage,
    is_zero_tensor,
    retains_graph,
)

# Records a backward pass, or else takes note of why it could not.
Attempt = Callable[[Callable[[], Pass]], Pass | None]

# For the layouts of the incoming gradients, and the addresses to which FSDP gathers the weights.
MOST_BACKWARD_PASSES = 8
# The later ones copy even large gradients, in case their addresses never settle.
MOST_WITH_DESTINATIONS = 6

_NOTHING = torch.empty(0, device="cpu")


class Call:
    """A forward pass with an autograd graph apart from the caller's, from `leaves` to `ends`."""

    # The model's tensors that it saved, where a checkpoint keeps autograd from holding them.
    kept: Sequence[Tensor] = ()

    def __init__(self, leaves: Sequence[Tensor], ends: Sequence[Tensor]) -> None:
        self.leaves, self.ends = leaves, ends
        # Then the graph of its gradients reads what it saved too.
        self.is_differentiated = False
        # By backward pass, the inputs' gradients that arise from differentiating our own.
        self.higher: dict[int, Grads] = {}

    def replay_backward(self, grads: Grads, kept: Sequence[Tensor]) -> Grads | None:
        """None if no replay will do."""
        return None

    def run_backward(self, grad: Callable[..., Grads], kept: Sequence[Tensor]) -> Grads:
        """Calls `grad`, a partial autograd.grad() over its graph."""
        return grad(retain_graph=self.is_differentiated)


class RecordedCall(Call):
    """One replay, whose backward pass is still to come."""

    def __init__(self, recording: Recording, stream: Callable[[], int], attempt: Attempt) -> None:
        super().__init__(recording.leaves, recording.ends)
        self.recording, self.stream, self.attempt = recording, stream, attempt
        self.lease = Lease(recording.arena, recording.number)

    def run_backward(self, grad: Callable[..., Grads], kept: Sequence[Tensor]) -> Grads:
        with self.recording.arena.scratch.in_turn(), self.recording.saver.reading(kept, {}):
            found = grad(retain_graph=True)
        return found if torch.is_grad_enabled() else [x if x is None else x.clone() for x in found]

    def replay_backward(self, grads: Grads, kept: Sequence[Tensor]) -> Grads | None:
        if torch.is_grad_enabled() or why_not_now() or not all(map(_is_plain, grads)):
            return None
        fresh = [*map(empty_as, self.recording.large)]
        with device_graphs.lock:
            found = self._pass_for(grads, kept, fresh)
            return found and [fresh[x] if type(x) is int else x for x in found.run(grads)]

    def _pass_for(self, grads: Grads, kept: Sequence[Tensor], fresh: list[Tensor]) -> Pass | None:
        recording, arena = self.recording, self.recording.arena
        layouts = [each if each is None else each.stride() for each in grads]
        key = self.stream(), settings(), *layouts, *map(Tensor.data_ptr, kept)
        addresses = [*map(Tensor.data_ptr, fresh)]
        is_last = not (retains_graph() or self.is_differentiated)
        for known, written, each in recording.backwards:
            is_safe = each.may_run(arena) and (is_last or each.after is None)
            if known == key and written in (addresses, []) and is_safe:
                return each
        if arena.is_retired or len(recording.backwards) >= MOST_BACKWARD_PASSES:
            return None
        if len(recording.backwards) >= MOST_WITH_DESTINATIONS:
            fresh, addresses = [], []
        if new := self.attempt(partial(recording.record_backward, grads, kept, fresh, is_last)):
            recording.backwards.append((key, addresses, new))
        return new


class Replayed(torch.autograd.Function):
    """Its last output is empty. Gradients that are differentiated again depend on it."""

    @staticmethod
    def forward(
        ctx: Any, call: RecordedCall, args: Sequence[Any], *inputs: Tensor
    ) -> tuple[Any, ...]:
        recording = call.recording
        results = replay_forward(recording, args)
        link = _NOTHING.detach()
        ctx.call = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(link, *recording.saver.kept_of(args))
        ctx.outputs = recording.roles.outputs
        if constants := recording.roles.constants:
            ctx.mark_non_differentiable(*[results[at] for at in constants])
        ctx.higher = call.higher
        return *results, link

    @staticmethod
    def backward(ctx: Any, *arrived: Tensor | None) -> tuple[Tensor | None, ...]:
        found = gradients_of(ctx, arrived, _unpack)
        if not retains_graph():
            ctx.call = None
        return found


def _unpack(ctx: Any) -> tuple[Call, Sequence[Tensor], Tensor]:
    link, *kept = ctx.saved_tensors
    return ctx.call, kept, link


def new_link() -> Tensor:
    """With a storage of its own."""
    return _NOTHING.new_empty(0)


def gradients_of(
    ctx: Any, arrived: Grads, unpack: Callable[[Any], tuple[Call, Sequence[Tensor], Tensor]]
) -> tuple[Tensor | None, ...]:
    """A segment's node's backward pass. `unpack` gives the call, what that kept, and the link."""
    grads = [arrived[at] for at in ctx.outputs]
    found: Grads | None = None
    if any(each is not None for each in grads):
        call, kept, link = unpack(ctx)
        call.is_differentiated |= torch.is_grad_enabled()
        found = call.replay_backward(grads, kept)
        if found is None:
            found = _unrecorded(call, kept, link, call.ends, grads, ())
    if arrived[-1] is not None:
        higher = ctx.higher.pop(backward_number(), None)
        found = added(found, higher) if found and higher else found or higher
    return None, None, *(found or [None] * (len(ctx.needs_input_grad) - 2))


def replay_forward(recording: Recording, args: Sequence[Any]) -> list[Any]:
    """Outside gradient mode."""
    results = recording.forward.run(args)
    for at in recording.overwritten:
        torch.autograd.graph.increment_version(args[at])
    return results


def _is_plain(grad: Tensor | None) -> bool:
    return grad is None or (
        type(grad) in PLAIN_TYPES and has_storage(grad) and not is_zero_tensor(grad)
    )


def _unrecorded(
    call: Call,
    kept: Sequence[Tensor],
    link: Tensor,
    ends: Grads,
    grads: Grads,
    seeds: Sequence[tuple[Tensor, Tensor]],
) -> Grads:
    """Runs the call's own autograd graph on what it saved, a kernel at a time.

    That graph has leaves of its own, for the inputs and, after them, for the gradients of earlier
    passes. `seeds` pairs each of the latter with the tensor that it stands for.
    """
    goes_on = torch.is_grad_enabled()
    given = [(end, grad) for end, grad in zip(ends, grads, strict=True) if grad is not None]
    starts = [grad.detach().requires_grad_() if grad.requires_grad else grad for _, grad in given]
    differentiate = partial(
        torch.autograd.grad,
        [end for end, _ in given if end is not None],
        [*call.leaves, *[leaf for leaf, _ in seeds]],
        starts,
        create_graph=goes_on,
        allow_unused=True,
    )
    found = call.run_backward(differentiate, kept)
    if not goes_on:
        return found
    new = [(leaf, grad) for leaf, (_, grad) in zip(starts, given, strict=True) if leaf is not grad]
    seeds = [*seeds, *new]
    state = call, kept, link, found, seeds
    return _Differentiated.apply(state, link, *[outer for _, outer in seeds])  # type: ignore[no-any-return]


class _Differentiated(torch.autograd.Function):
    """Joins gradients from a call's own autograd graph to the caller's."""

    @staticmethod
    def forward(ctx: Any, state: Any, *inputs: Tensor) -> tuple[Tensor | None, ...]:
        ctx.state, found = state, state[3]
        ctx.set_materialize_grads(False)
        copies = [None if each is None else each.clone() for each in found]
        pairs = zip(copies, found, strict=True)
        ctx.mark_non_differentiable(*[a for a, b in pairs if b is not None and not b.requires_grad])
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(each is None for each in grads):
            return (None,) * len(ctx.needs_input_grad)
        if ctx.state is None:
            raise RuntimeError("Trying to backward through the graph a second time")
        call, kept, link, ends, seeds = ctx.state
        if not retains_graph():
            ctx.state = None
        found = _unrecorded(call, kept, link, ends, grads, seeds)
        count, task = len(call.leaves), backward_number()
        before = call.higher.get(task)
        call.higher[task] = added(before, found[:count]) if before else found[:count]
        return None, _NOTHING, *found[count:]
