"""A segment's calls with one set of parameters and buffers: their history and their recordings."""

import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from functools import partial

from torch import Tensor

from xpufuse.capture.replay.arena import Arena
from xpufuse.capture.replay.recording import Recording
from xpufuse.runtime.backends import device_graphs
from xpufuse.runtime.torch_internals import backward_number

# A signature is recorded when it has come so often among the latest unreplayed calls.
REPEATS = 3
LATEST_CALLS = 16
MOST_RECORDINGS = 32
# Past that many, a site records once in so many calls, in place of one that none of them used.
CALLS_PER_RECORDING = 64


class Site:
    def __init__(self) -> None:
        self.calls = self.attempts = 0
        # A signature has several if it is called again before its backward pass.
        self.recordings: dict[Hashable, list[Recording]] = {}
        # These hold the signatures' hashes, which are quicker to compare.
        self._latest: deque[int] = deque(maxlen=LATEST_CALLS)
        self._differentiated: deque[int] = deque(maxlen=2 * LATEST_CALLS)
        self._backward_passes: deque[tuple[int, int]] = deque(maxlen=LATEST_CALLS)
        self._blocked_by: set[int] = set()
        self._watches: list[object] = []

    def forget(self) -> None:
        self.recordings, self._watches = {}, []
        self._latest.clear()
        self._differentiated.clear()

    def repeats(self, key: Hashable, pinned: Iterable[Tensor]) -> bool:
        """Takes note of a call that no recording serves."""
        if not self._watches:
            gone = partial(_on_freed, weakref.ref(self))
            self._watches = [weakref.ref(each.untyped_storage(), gone) for each in pinned]
        self._latest.append(hash(key))
        return self._latest.count(self._latest[-1]) >= REPEATS

    def note_backward(self, key: Hashable) -> None:
        if (entry := (hash(key), backward_number())) not in self._backward_passes:
            self._backward_passes.append(entry)
            self._differentiated.append(entry[0])

    def is_differentiated(self, key: Hashable) -> bool:
        """Then the libraries that backward calls are set up. Counting passes also makes a module
        that is called many times in a step wait for the others, which it must be recorded with."""
        return self._differentiated.count(hash(key)) >= REPEATS - 1

    def why_not_record(self, key: Hashable, awaits_backward: bool) -> str | None:
        idle = self.calls - CALLS_PER_RECORDING
        known = [each for found in self.recordings.values() for each in found]
        if len(known) >= MOST_RECORDINGS:
            oldest = min(known, key=lambda each: each.latest_call)
            if oldest.latest_call > idle:
                return "it has had too many kinds of call"
            self._drop({oldest.number})
        if self.attempts >= MOST_RECORDINGS + self.calls // CALLS_PER_RECORDING:
            return "it has had too many kinds of call"
        if device_graphs.has_several_callers():
            return "several threads are calling at once"
        if awaits_backward and not self.is_differentiated(key):
            return "it wants gradients, but no backward pass has followed"
        return None

    def must_wait_for(self, arena: Arena) -> bool:
        """Replays that the pool has lost sight of are recorded again, and then this one."""
        stale, before = arena.unreserved(), self._blocked_by
        self._blocked_by = stale
        arena.recycles &= not stale
        if stale & before:  # Somebody keeps a graph, which keeps the old pools.
            arena.forget()
        elif stale:
            for site in list(arena.sites):
                site._drop(stale)
        return bool(stale)

    def add(self, key: Hashable, recording: Recording) -> None:
        recording.arena.sites.add(self)
        self.recordings.setdefault(key, []).append(recording)
        if recording.arena.is_retired:
            self.forget()

    def _drop(self, numbers: set[int]) -> None:
        kept = {
            key: [each for each in found if each.number not in numbers]
            for key, found in self.recordings.items()
        }
        self.recordings = {key: found for key, found in kept.items() if found}


def _on_freed(reference: Callable[[], Site | None], _: object) -> None:
    """A pool cannot shrink, so all of it goes with any weights, as after `.to("cpu")`. Tensors that
    last only a step are never recorded, though each has the address of the one before."""
    if site := reference():
        for arena in {each.arena for found in site.recordings.values() for each in found}:
            arena.forget()
        site.forget()
