"""One segment's forward pass as a device graph, for one signature, and its backward passes."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpufuse.capture.replay import copies
from xpufuse.capture.replay.arena import Arena
from xpufuse.capture.replay.copies import Destinations, Inlet, Outlet, empty_as
from xpufuse.capture.replay.saved import Discarder, Saver
from xpufuse.runtime.backends.device_graphs import CannotRecord, Graph, bytes_spanned, unowned
from xpufuse.runtime.eligibility import why_not_plain
from xpufuse.runtime.torch_internals import run_engine, storage_identity, untracked_view, version

# With a larger input or output, the kernels outlast the host's work, and the copies would only add.
MOST_COPIED_BYTES = 64 * 2**20

Grads = Sequence[Tensor | None]
# The shapes of the inputs that get gradients, and of the results that take them.
Outline = tuple[list[torch.Size], list[torch.Size]]

_CONSTANTS = (bool, int, float, type(None), torch.Size, torch.dtype, torch.device)
_numbers = itertools.count()


class Pass(NamedTuple):
    inlet: Inlet
    graph: Graph
    outlet: Outlet
    # It may run while these forward passes wait for their backward, and no others. None: always.
    after: frozenset[int] | None

    def may_run(self, arena: Arena) -> bool:
        return self.after is None or arena.waiting <= self.after

    def run(self, sources: Sequence[Any]) -> list[Any]:
        self.inlet.fill(sources)
        self.graph.replay()
        return self.outlet.drain()


class Roles(NamedTuple):
    """The positions of the inputs and results that take part in autograd, and of other tensors."""

    inputs: list[int]
    outputs: list[int]
    constants: list[int]
    outline: Outline

    @classmethod
    def of(cls, leaves: dict[int, Tensor], results: Sequence[Any]) -> "Roles":
        tensors = {at: each for at, each in enumerate(results) if isinstance(each, Tensor)}
        outputs = [at for at, each in tensors.items() if each.requires_grad]
        reached = _leaves_behind([results[at] for at in outputs])
        inputs = sorted(at for at, each in leaves.items() if id(each) in reached)
        outline = [leaves[at].shape for at in inputs], [results[at].shape for at in outputs]
        return cls(inputs, outputs, [at for at in tensors if at not in outputs], outline)


class Purpose(Enum):
    INFERENCE = auto()
    TRAINING = auto()
    # Of a non-reentrant checkpoint. It runs training's kernels, and keeps nothing.
    FIRST_PASS = auto()


class Recording:
    def __init__(
        self,
        forward: Callable[..., Sequence[Any]],
        args: Sequence[Any],
        pinned: Sequence[int],
        arena: Arena,
        purpose: Purpose,
    ) -> None:
        self.arena, self.number = arena, next(_numbers)
        self.latest_call = 0
        # Each with its signature, and the addresses of the gradients that it does not copy.
        self.backwards: list[tuple[Hashable, list[int], Pass]] = []
        tensors = [each for each in args if isinstance(each, Tensor)]
        if reason := why_not_plain(tensors, range(len(tensors))):
            raise CannotRecord(reason)
        _check_copied([each for at, each in enumerate(args) if at not in pinned])

        with torch.inference_mode(False), torch.no_grad():
            # Tensors of inference mode could not be refilled outside it.
            stand_ins = {at: unowned(args[at]) for at in pinned}
        for each in stand_ins.values():
            torch.autograd.graph.increment_version(each)
        self.saver = (Discarder if purpose is Purpose.FIRST_PASS else Saver)(
            arena.device, stand_ins
        )
        keeps = purpose is Purpose.TRAINING
        pool, after = (arena.saved, frozenset(arena.reserved)) if keeps else (arena.scratch, None)
        run = partial(self._run, forward, args, stand_ins)
        graph, (targets, results) = pool.record(run)
        self.forward = Pass(Inlet(targets), graph, Outlet(results), after)

        owners = self.saver.disown()
        self.overwritten = [at for at, each in stand_ins.items() if version(each) > 1]
        # A first pass may have saved for results that nobody reads, which a checkpoint counts.
        if not self.roles.outputs and purpose is not Purpose.FIRST_PASS:
            return
        if purpose is Purpose.INFERENCE:
            raise CannotRecord("it makes a tensor that wants a gradient")
        if not (self.roles.outputs and (owners or self.saver.kept)):
            # Then PyTorch allows any number of backward passes, and recomputes nothing.
            raise CannotRecord("it saves nothing for its backward pass")
        if isinstance(self.saver, Discarder) and self.saver.has_written_since_saving():
            # PyTorch's recomputation stops at its last saved tensor, and ours at a segment's end.
            raise CannotRecord("it ends with a write that a checkpoint may not repeat")
        if keeps:
            arena.reserved[self.number] = owners

    def _run(
        self, forward: Callable[..., Sequence[Any]], args: Sequence[Any], pinned: dict[int, Tensor]
    ) -> tuple[dict[int, Tensor], list[Any]]:
        with torch.inference_mode(False):
            owners = {
                at: empty_as(each)
                for at, each in enumerate(args)
                if isinstance(each, Tensor) and at not in pinned
            }
            targets = {at: unowned(each) for at, each in owners.items()}
            leaves = pinned | owners
        for at, each in leaves.items():
            each.requires_grad_(args[at].requires_grad)
        hooks = torch.autograd.graph.saved_tensors_hooks(self.saver.pack, self.saver.unpack)
        with without_cached_casts(), hooks:
            results = forward(*[leaves.get(at, each) for at, each in enumerate(args)])

        if any(version(leaves[at]) for at in owners) or any(x.grad_fn for x in leaves.values()):
            raise CannotRecord("it overwrites an input")
        _check_results(results, leaves.values())
        self.roles = roles = Roles.of(leaves, results)
        self.ends = [_end_of(results[at]) for at in roles.outputs]
        self.leaves = [leaves[at] for at in roles.inputs]
        weights = (leaves[at] for at in roles.inputs if at in pinned)
        self.large = [each for each in weights if each.nbytes > copies.LARGE_GRADIENT_BYTES]
        for at in roles.inputs:
            leaves[at].data = targets.get(at, leaves[at])
        return targets, [unowned(x) if isinstance(x, Tensor) else x for x in results]

    def record_backward(
        self, grads: Grads, kept: Sequence[Tensor], fresh: Sequence[Tensor], is_last: bool
    ) -> Pass:
        """A gradient that is made in one of `fresh` comes out as its position there.

        Like PyTorch's own, the last pass reuses each saved tensor's memory after reading it.
        """

        def run() -> tuple[dict[int, Tensor], list[Tensor | int | None]]:
            seeds = {at: empty_as(each) for at, each in enumerate(grads) if each is not None}
            destinations = Destinations(fresh)
            with destinations if fresh else nullcontext():
                found = run_engine([self.ends[at] for at in seeds], seeds.values(), self.leaves)
            if any(each is not None and each.layout != torch.strided for each in found):
                raise CannotRecord("a gradient is sparse")
            plain = [each if each is None else each.resolve_conj().resolve_neg() for each in found]
            targets = {at: unowned(each) for at, each in seeds.items()}
            return targets, [x if x is None else destinations.position_or_alias(x) for x in plain]

        arena = self.arena
        pool, after, freed = arena.scratch, None, {}
        if is_last and arena.may_recycle(self.number):
            pool, after = arena.saved, arena.release_unawaited()
            freed = arena.reserved.pop(self.number)
        with self.saver.reading(kept, freed):
            graph, (targets, results) = pool.record(run)
        return Pass(Inlet(targets), graph, Outlet(results), after)


def _check_copied(values: Sequence[Any]) -> None:
    for each in values:
        if isinstance(each, Tensor) and bytes_spanned(each) > MOST_COPIED_BYTES:
            raise CannotRecord("its tensors are so large that the device is the slower side")


def _check_results(results: Sequence[Any], inputs: Any) -> None:
    tensors = [each for each in results if not isinstance(each, _CONSTANTS)]
    if why_not_plain(tensors, range(len(tensors))) or any(
        x.is_conj() or x.is_neg() for x in tensors
    ):
        raise CannotRecord("a result is not a plain tensor")
    storages = [storage_identity(each) for each in (*tensors, *inputs)]
    if len(set(storages)) < len(storages):
        raise CannotRecord("a result shares its memory with another, or with an input")
    _check_copied(tensors)


def _end_of(result: Tensor) -> Tensor:
    """Something to start a backward pass from, which does not keep the result's memory."""
    end = untracked_view(result)
    end.data = unowned(result)
    return end


def _leaves_behind(ends: Sequence[Tensor]) -> set[int]:
    waiting, seen = [each.grad_fn for each in ends], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


@contextmanager
def without_cached_casts() -> Iterator[None]:
    """Autocast's copies of the weights would hold the pool's memory."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
