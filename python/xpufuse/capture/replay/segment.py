"""A run of a graph's nodes, which is recorded once a signature repeats, and then replayed."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch.fx import GraphModule

from xpufuse.capture.replay.arena import Arena
from xpufuse.capture.replay.autograd import RecordedCall, Replayed, replay_forward
from xpufuse.capture.replay.conditions import settings, why_not_now
from xpufuse.capture.replay.hooks import FirstPass, Recomputation, checkpoint_pass
from xpufuse.capture.replay.recomputed import Checkpointed, Made, mismatch, run_apart
from xpufuse.capture.replay.recording import Outline, Purpose, Recording, Roles
from xpufuse.capture.replay.site import Site
from xpufuse.graph.effects import may_draw
from xpufuse.runtime.backends import device_graphs
from xpufuse.runtime.backends.device_graphs import CannotRecord
from xpufuse.runtime.torch_internals import is_in_backward, is_recomputed

T = TypeVar("T")
# Where a call's recordings are: its site, and its signature there.
Place = tuple[Site, Hashable]
Replay = Callable[[Place, Recording, Sequence[Any]], Sequence[Any]]

MOST_SITES = 1024
MOST_REFUSED = 64
# Memory may have come free after so many calls.
CALLS_BEFORE_RETRY = 1024

_apply: Callable[..., Any] = super(torch.autograd.Function, Replayed).apply
_apply_checkpointed: Callable[..., Sequence[Any]] = super(
    torch.autograd.Function, Checkpointed
).apply


class NoRoom(CannotRecord):
    """For now."""


class Segment:
    """An input's role is "copied", "number", "pinned" (read where it lies), "resizable" (pinned,
    with sizes that Dynamo lets vary) or "unread" (by the kernels)."""

    def __init__(
        self, module: GraphModule, roles: Sequence[str], device: torch.device, overwrites: bool
    ) -> None:
        def positions(*wanted: str) -> list[int]:
            return [at for at, role in enumerate(roles) if role in wanted]

        self.module, self.device, self._overwrites = module, device, overwrites
        self._forward: Callable[..., Sequence[Any]] = module.forward
        self._draws = any(may_draw(x) for x in module.graph.nodes if "example_value" in x.meta)
        self._pinned = positions("pinned", "resizable")
        self._shaped = positions("copied", "resizable")
        self._numbers = positions("number")
        self._stream = device_graphs.stream_reader(device)
        self._sites: dict[Hashable, Site] = {}
        # By signature, the call until which it is refused. What stops one block stops them all.
        self._refused: dict[Hashable, float] = {}
        self._unreplayed_calls = self.replays = 0
        # Why calls have not been replayed, in the order found.
        self.refusals: dict[str, None] = {}

    def function(self) -> Callable[..., Sequence[Any]]:
        def segment(*args: Any) -> Sequence[Any]:
            return self.run(args)

        return segment

    def run(self, args: Sequence[Any]) -> Sequence[Any]:
        if is_recomputed() and _trains(args):
            return self._run_under_hooks(args)
        return self._run(args, self._place_of(args), self._replay)

    def _run(self, args: Sequence[Any], place: Place | None, replay: Replay) -> Sequence[Any]:
        if place is None:
            return self._run_unreplayed(args)
        with device_graphs.lock:
            if recording := self._recording_for(place, args):
                self.replays += 1
                return replay(place, recording, args)
        results = self._run_unreplayed(args)
        site, key = place
        if not (self._is_refused(key) or site.is_differentiated(key)):
            for node in {node for each in results if (node := getattr(each, "grad_fn", None))}:
                node.register_prehook(partial(self._note_backward, site, key))
        return results

    def _place_of(self, args: Sequence[Any], is_first_pass: bool = False) -> Place | None:
        if reason := why_not_now():
            self.refusals[reason] = None
            return None
        try:
            addresses = tuple([args[at].data_ptr() for at in self._pinned])
            layouts = [(args[at].shape, args[at].stride()) for at in self._shaped]
            numbers = [args[at] for at in self._numbers]
            hash(key := (self._stream(), is_first_pass, settings(), *layouts, *numbers))
        except (RuntimeError, TypeError, AttributeError):
            self.refusals["an input is not a plain tensor or number"] = None
            return None
        site = self._sites.get(addresses) or self._new_site(addresses)
        site.calls += 1
        if not is_in_backward():  # Autograd's thread works for its caller.
            device_graphs.note_caller()
        return site, key

    def _new_site(self, addresses: Hashable) -> Site:
        if len(self._sites) >= MOST_SITES:
            self._sites.pop(next(iter(self._sites)), None)
        return self._sites.setdefault(addresses, Site())

    def _recording_for(
        self, place: Place, args: Sequence[Any], is_recomputation: bool = False
    ) -> Recording | None:
        site, key = place
        for recording in site.recordings.get(key, ()):
            if recording.forward.may_run(recording.arena):
                recording.latest_call = site.calls
                return recording
        return self._record_if_due(site, key, args, is_recomputation)

    def _replay(self, place: Place, recording: Recording, args: Sequence[Any]) -> Sequence[Any]:
        if recording.roles.outputs:
            call = RecordedCall(recording, self._stream, partial(self._attempt, *place))
            results: Sequence[Any] = _apply(call, args, *_inputs(recording.roles, args))
            return results
        if not torch.is_grad_enabled():
            return replay_forward(recording, args)
        with torch.no_grad():
            return replay_forward(recording, args)

    def _run_under_hooks(self, args: Sequence[Any]) -> Sequence[Any]:
        """A recomputation must save what its first pass did, whatever has been recorded since."""
        match checkpoint_pass():
            case FirstPass(calls):
                calls.append(None)
                replay = partial(self._replay_first_pass, calls)
                return self._run(args, self._place_of(args, is_first_pass=True), replay)
            case Recomputation(calls):
                if outline := next(calls, None):
                    return self._recompute(outline, args)
            case _:
                self.refusals["hooks on saved tensors are active"] = None
        return self._run_unreplayed(args)

    def _replay_first_pass(
        self, calls: list[Outline | None], place: Place, recording: Recording, args: Sequence[Any]
    ) -> Sequence[Any]:
        calls[-1] = recording.roles.outline
        return _replay_checkpointed(None, recording, args)

    def _recompute(self, outline: Outline, args: Sequence[Any]) -> Sequence[Any]:
        place = self._place_of(args)
        with device_graphs.lock:
            if place and (recording := self._recording_for(place, args, is_recomputation=True)):
                if recording.roles.outline != outline:
                    raise mismatch()
                replay = RecordedCall(recording, self._stream, partial(self._attempt, *place))
                replay.kept = recording.saver.kept_of(args)
                self.replays += 1
                return _replay_checkpointed(replay, recording, args)
        call, made = run_apart(self._run_unreplayed, args)
        if made[0].outline != outline:
            raise mismatch()
        return _apply_checkpointed(call, lambda: made, *_inputs(made[0], args))

    def _run_unreplayed(self, args: Sequence[Any]) -> Sequence[Any]:
        """If recordings hold the memory that it lacks, it frees them and tries again."""
        if not device_graphs.holders or device_graphs.is_capturing():
            return self._forward(*args)
        rewind = device_graphs.random_rewinder(self.device) if self._draws else None
        try:
            return self._forward(*args)
        except torch.OutOfMemoryError:
            if not any(isinstance(each, Arena) for each in device_graphs.holders):
                raise
            device_graphs.forget_all()
            # A checkpoint's hooks have counted what the first try saved.
            if self._overwrites or (is_recomputed() and _trains(args)):
                raise
        if rewind:
            rewind()
        return self._forward(*args)

    def _record_if_due(
        self, site: Site, key: Any, args: Sequence[Any], is_recomputation: bool
    ) -> Recording | None:
        self._unreplayed_calls += 1
        stream, is_first_pass, *rest = key
        # Not always, since FSDP may gather the weights to other addresses for the recomputation.
        follows_first_pass = is_recomputation and (stream, True, *rest) in site.recordings
        is_due = follows_first_pass or site.repeats(key, (args[at] for at in self._pinned))
        if not is_due or self._is_refused(key):
            return None
        purpose = Purpose.TRAINING if (trains := _trains(args)) else Purpose.INFERENCE
        purpose = Purpose.FIRST_PASS if is_first_pass else purpose
        # A recomputation comes here only if its first pass was replayed, which awaited backward.
        if reason := site.why_not_record(key, awaits_backward=trains and not is_recomputation):
            self.refusals[reason] = None
            return None
        arena = Arena.of(self.device, stream)
        if purpose is Purpose.TRAINING and site.must_wait_for(arena):
            return None

        def record() -> Recording:
            if purpose is not Purpose.TRAINING:
                arena.scratch.release_cached_memory()
            elif not arena.make_room():
                raise NoRoom("the device has too little memory to spare")
            return Recording(self._forward, args, self._pinned, arena, purpose)

        site.attempts += 1
        if recording := self._attempt(site, key, record):
            recording.latest_call = site.calls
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


def _trains(args: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args)


def _inputs(roles: Roles, args: Sequence[Any]) -> list[Any]:
    return [args[at] for at in roles.inputs]


def _replay_checkpointed(
    call: RecordedCall | None, recording: Recording, args: Sequence[Any]
) -> Sequence[Any]:
    def run() -> Made:
        return recording.roles, replay_forward(recording, args)

    return _apply_checkpointed(call, run, *_inputs(recording.roles, args))
