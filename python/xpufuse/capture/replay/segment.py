"""A run of a graph's nodes, which is recorded once a signature repeats, and then replayed."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch.fx import GraphModule

from xpufuse.capture.replay.arena import Arena
from xpufuse.capture.replay.autograd import Call, Replayed, replay_forward
from xpufuse.capture.replay.conditions import settings, why_not_now
from xpufuse.capture.replay.recording import Recording
from xpufuse.capture.replay.site import Site
from xpufuse.runtime.backends import device_graphs
from xpufuse.runtime.backends.device_graphs import CannotRecord
from xpufuse.runtime.torch_internals import is_in_backward

T = TypeVar("T")

MOST_SITES = 1024
MOST_REFUSED = 64
# Memory may have come free after so many calls.
CALLS_BEFORE_RETRY = 1024

_apply: Callable[..., Any] = super(torch.autograd.Function, Replayed).apply


class NoRoom(CannotRecord):
    """For now."""


class Segment:
    """An input's role is "copied", "number", "pinned" (read where it lies) or "resizable" (pinned,
    with sizes that Dynamo lets vary)."""

    def __init__(
        self, module: GraphModule, roles: Sequence[str], device: torch.device, overwrites: bool
    ) -> None:
        def positions(*wanted: str) -> list[int]:
            return [at for at, role in enumerate(roles) if role in wanted]

        self.module, self.device, self._overwrites = module, device, overwrites
        self._forward: Callable[..., Sequence[Any]] = module.forward
        self._pinned = positions("pinned", "resizable")
        self._shaped = positions("copied", "resizable")
        self._numbers = positions("number")
        self._stream = device_graphs.stream_reader(device)
        self._sites: dict[Hashable, Site] = {}
        # By signature, the call until which it is refused. What stops one block stops them all.
        self._refused: dict[Hashable, float] = {}
        self._unreplayed_calls = 0
        # Why calls have not been replayed, in the order found.
        self.refusals: dict[str, None] = {}

    def function(self) -> Callable[..., Sequence[Any]]:
        def segment(*args: Any) -> Sequence[Any]:
            return self.run(args)

        return segment

    def run(self, args: Sequence[Any]) -> Sequence[Any]:
        if reason := why_not_now():
            self.refusals[reason] = None
            return self._run_unreplayed(args)
        try:
            addresses = tuple([args[at].data_ptr() for at in self._pinned])
            layouts = [(args[at].shape, args[at].stride()) for at in self._shaped]
            key = self._stream(), settings(), *layouts, *[args[at] for at in self._numbers]
            site = self._sites.get(addresses) or self._new_site(addresses)
            found = site.recordings.get(key, ())
        except (RuntimeError, TypeError, AttributeError):
            self.refusals["an input is not a plain tensor or number"] = None
            return self._run_unreplayed(args)
        site.calls += 1
        if not is_in_backward():  # Autograd's thread works for its caller.
            device_graphs.note_caller()
        with device_graphs.lock:
            for recording in found:
                if recording.forward.may_run(recording.arena):
                    return self._replay(site, key, recording, args)
            if new := self._record_if_due(site, key, args):
                return self._replay(site, key, new, args)
        results = self._run_unreplayed(args)
        if not (self._is_refused(key) or site.is_differentiated(key)):
            for node in {node for each in results if (node := getattr(each, "grad_fn", None))}:
                node.register_prehook(partial(self._note_backward, site, key))
        return results

    def _new_site(self, addresses: Hashable) -> Site:
        if len(self._sites) >= MOST_SITES:
            self._sites.pop(next(iter(self._sites)), None)
        return self._sites.setdefault(addresses, Site())

    def _replay(
        self, site: Site, key: Hashable, recording: Recording, args: Sequence[Any]
    ) -> Sequence[Any]:
        recording.latest_call = site.calls
        if recording.outputs:
            attempt = partial(self._attempt, site, key)
            call = Call(recording, self._stream, attempt)
            results: Sequence[Any] = _apply(call, args, *[args[at] for at in recording.inputs])
            return results
        if not torch.is_grad_enabled():
            return replay_forward(recording, args)
        with torch.no_grad():
            return replay_forward(recording, args)

    def _run_unreplayed(self, args: Sequence[Any]) -> Sequence[Any]:
        try:
            return self._forward(*args)
        except torch.OutOfMemoryError:
            if not any(isinstance(each, Arena) for each in device_graphs.holders):
                raise
            device_graphs.forget_all()
            if self._overwrites:
                raise
        return self._forward(*args)

    def _record_if_due(self, site: Site, key: Any, args: Sequence[Any]) -> Recording | None:
        self._unreplayed_calls += 1
        if not site.repeats(key, (args[at] for at in self._pinned)) or self._is_refused(key):
            return None
        trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args)
        if reason := site.why_not_record(key, trains):
            self.refusals[reason] = None
            return None
        arena = Arena.of(self.device, key[0])
        if trains and site.must_wait_for(arena):
            return None

        def record() -> Recording:
            if not trains:
                arena.scratch.release_cached_memory()
            elif not arena.make_room():
                raise NoRoom("the device has too little memory to spare")
            return Recording(self._forward, args, self._pinned, arena, trains)

        site.attempts += 1
        if recording := self._attempt(site, key, record):
            site.add(key, recording)
        return recording

    def _attempt(self, site: Site, key: Hashable, record: Callable[[], T]) -> T | None:
        try:
            return record()
        except NoRoom as error:
            self._refuse(key, str(error), CALLS_BEFORE_RETRY)
        except CannotRecord as error:
            self._refuse(key, str(error))
            site.recordings.pop(key, None)
        except torch.OutOfMemoryError:
            self._refuse(key, "it ran out of memory", CALLS_BEFORE_RETRY)
            device_graphs.forget_all()
        except Exception as error:  # If the input is at fault, the unreplayed call will say so.
            self._refuse(key, "recording failed: " + str(error).partition("\n")[0])
            device_graphs.forget_all()
        return None

    def _note_backward(self, site: Site, key: Hashable, _: object) -> None:
        if torch.is_grad_enabled():
            self._refuse(key, "its gradients are differentiated again")
        site.note_backward(key)

    def _refuse(self, key: Hashable, reason: str, calls: float = math.inf) -> None:
        self.refusals[reason] = None
        refused = self._refused | {key: self._unreplayed_calls + calls}
        self._refused = dict(deque(refused.items(), MOST_REFUSED))

    def _is_refused(self, key: Hashable) -> bool:
        return self._refused.get(key, 0) > self._unreplayed_calls
