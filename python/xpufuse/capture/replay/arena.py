"""The memory that all the recordings of one stream share, and who may overwrite it when.

Training has one pool. A pass was free to use whatever that pool had not given to the forward passes
that were then waiting for their backward. So it may be replayed when no others wait.
A second pool holds nothing that outlives a replay, so its passes may run at any time.
"""

import weakref
from typing import TYPE_CHECKING

import torch

from xpufuse.capture.replay.saved import Owners
from xpufuse.runtime.backends import device_graphs

if TYPE_CHECKING:
    from xpufuse.capture.replay.site import Site

# A backward pass reuses what was saved if it is this much. The pool then loses sight of it, so that
# the forward pass has to be recorded again before any new one that follows it.
FEWEST_RECYCLED_BYTES = 256 * 2**20


class Arena:
    def __init__(self, device: torch.device, recycles: bool) -> None:
        self.device = device
        self.scratch = device_graphs.Pool(device)
        self.saved = device_graphs.Pool(device)
        # The numbers of the recordings whose saved tensors a backward pass may still read.
        self.waiting: set[int] = set()
        # By number, the saved tensors that the pool knows to be in use.
        self.reserved: dict[int, Owners] = {}
        # Until a forward pass has had to be recorded again.
        self.recycles = recycles
        self.sites: weakref.WeakSet[Site] = weakref.WeakSet()
        self.is_retired = False
        device_graphs.holders.add(self)

    @classmethod
    def of(cls, device: torch.device, stream: int) -> "Arena":
        arena = _by_stream.get((device, stream))
        if arena is None or arena.is_retired:
            arena = _by_stream[device, stream] = cls(device, arena is None or arena.recycles)
        return arena

    def forget(self) -> None:
        """The memory goes once the backward passes that wait have run."""
        self.is_retired = True
        for site in list(self.sites):
            site.forget()

    def unreserved(self) -> set[int]:
        """Those that wait, though the pool would give their memory to a new recording."""
        return self.waiting - self.reserved.keys()

    def release_unawaited(self) -> frozenset[int]:
        """Hands the pool what nobody waits for, and returns the numbers of the rest."""
        waiting = frozenset(self.waiting)
        self.reserved = {at: each for at, each in self.reserved.items() if at in waiting}
        return frozenset(self.reserved)

    def make_room(self) -> bool:
        """Says whether the device can spare the memory for another forward pass."""
        if not self.release_unawaited():
            self.scratch.release_cached_memory()
        return device_graphs.has_room(self.device, sum(map(_size, self.reserved.values())))

    def may_recycle(self, number: int) -> bool:
        is_in_sight = self.recycles and not self.unreserved()
        return is_in_sight and _size(self.reserved[number]) >= FEWEST_RECYCLED_BYTES


def _size(owners: Owners) -> int:
    return sum(each.nbytes() for each in {tensor.untyped_storage() for tensor in owners.values()})


_by_stream: weakref.WeakValueDictionary[object, Arena] = weakref.WeakValueDictionary()


class Lease:
    """While it lives, nothing overwrites what a replay has saved."""

    def __init__(self, arena: Arena, number: int) -> None:
        self._waiting, self._number = arena.waiting, number
        arena.waiting.add(number)

    def __del__(self) -> None:
        self._waiting.discard(self._number)
