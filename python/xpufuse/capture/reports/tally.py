"""What a region's calls have come to, for report() and the warning. A warm call only adds to it."""

import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass

from torch.fx import GraphModule

from xpufuse.capture.reports.flops import Flops

# Why a call ran the module's own code.
GLOBAL_HOOK = "a global module hook is registered"
DISPATCH_MODE = "a dispatch mode is active"
TRACED = "a tracer or a transform follows the call"
STACK = "its blocks are captured one by one"
HEAD = "its output layer is called apart, for the loss"
REFUSED = "its code cannot be captured whole"
NO_GRAPH = "Dynamo made no graph of it"
IDLE = "PyTorch is faster for all its problems"
CACHE = "it is given a key-value cache, or another object"
ONE_TOKEN = "it is given a single token"


@dataclass(slots=True)
class CallKind:
    """Outermost calls that are alike in gradient mode, and in how many of their parts are captured.
    One is watched, and stands for the rest."""

    calls: int = 0
    flops: Flops | None = None


class Tally:
    """Threads may lose one another's additions. Readers copy a collection before they walk it."""

    def __init__(self) -> None:
        self.calls = self.captured = self.decoded = self.graph_calls = 0
        self.graphs: dict[weakref.ref[GraphModule], int] = defaultdict(int)
        self.unchanged: dict[str, int] = defaultdict(int)
        # Why the latest call ran unchanged, if it did.
        self.reason: str | None = None

        # The rest is of the calls that no other region was around.
        self.kinds: dict[tuple[bool, int], CallKind] = defaultdict(CallKind)
        self.training_kind: CallKind | None = None
        # Whether the next call is to be watched, without gradients and with them.
        self.is_due = [True, True]
        self.watches = 0
        # By operator and what ran it, in the calls that were watched.
        self.operators: Counter[tuple[str, str]] = Counter()

    def count_decoded(self) -> None:
        self.decoded += 1
        self.reason = None

    def count_unchanged(self, reason: str) -> None:
        self.unchanged[reason] += 1
        self.reason = reason
