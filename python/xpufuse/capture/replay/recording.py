"""One segment's forward pass as a device graph, for one signature, and its backward passes."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpufuse.capture.replay import copies
from xpufuse.capture.replay.arena import Arena
from xpufuse.capture.replay.copies import Destinations, Inlet, Outlet, empty_as
from xpufuse.capture.replay.saved import Saver
from xpufuse.runtime.backends.device_graphs import CannotRecord, Graph, bytes_spanned, unowned
from xpufuse.runtime.eligibility import why_not_plain
from xpufuse.runtime.torch_internals import run_engine, storage_identity, untracked_view, version

# With a larger input or output, the kernels outlast the host's work, and the copies would only add.
MOST_COPIED_BYTES = 64 * 2**20

Grads = Sequence[Tensor | None]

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


class Recording:
    """`inputs` and `outputs` are the positions of those that take part in autograd."""

    def __init__(
        self,
        forward: Callable[..., Sequence[Any]],
        args: Sequence[Any],
        pinned: Sequence[int],
        arena: Arena,
        trains: bool,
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
        self.saver = Saver(arena.device, stand_ins)
        pool, after = (arena.saved, frozenset(arena.reserved)) if trains else (arena.scratch, None)
        run = partial(self._run, forward, args, stand_ins)
        graph, (targets, results) = pool.record(run)
        self.forward = Pass(Inlet(targets), graph, Outlet(results), after)

        owners = self.saver.disown()
        if self.outputs and not trains:
            raise CannotRecord("it makes a tensor that wants a gradient")
        if self.outputs and not (owners or self.saver.kept):
            # Then PyTorch allows any number of backward passes.
            raise CannotRecord("it saves nothing for its backward pass")
        self.overwritten = [at for at, each in stand_ins.items() if version(each) > 1]
        if self.outputs:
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
        with _without_cached_casts(), hooks:
            results = forward(*[leaves.get(at, each) for at, each in enumerate(args)])

        if any(version(leaves[at]) for at in owners) or any(x.grad_fn for x in leaves.values()):
            raise CannotRecord("it overwrites an input")
        _check_results(results, leaves.values())
        self.outputs = [at for at, x in enumerate(results) if getattr(x, "requires_grad", False)]
        self.constants = [
            at for at, x in enumerate(results) if isinstance(x, Tensor) and at not in self.outputs
        ]
        self.ends = [_end_of(results[at]) for at in self.outputs]
        reached = _leaves_behind(self.ends)
        self.inputs = [at for at, each in leaves.items() if id(each) in reached]
        self.leaves = [leaves[at] for at in self.inputs]
        weights = (leaves[at] for at in self.inputs if at in pinned)
        self.large = [each for each in weights if each.nbytes > copies.LARGE_GRADIENT_BYTES]
        for at in self.inputs:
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
def _without_cached_casts() -> Iterator[None]:
    """Autocast's copies of the weights would hold the pool's memory."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)
