"""Finds the calls for which a region's graphs do only what the module's own code would.

If every kernel declines a small model's problems, Dynamo's guards are all that capturing adds, and
they cost more than the fused optimizer saves. Such calls run the module's own code. That is always
right, so a verdict that has gone stale costs only speed, and is made again from time to time.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from xpufuse import recording
from xpufuse.capture.running import graphs_run_by, runner
from xpufuse.runtime.eligibility import PLAIN_TYPES
from xpufuse.runtime.torch_internals import is_any_autocast_enabled, is_recomputed
from xpufuse.switches import switches

# A signature is judged on its 16th call, and on every 1024th after that.
FIRST_VERDICT, VERDICT_PERIOD = 16, 1024
MOST_SIGNATURES = 256

_CONSTANTS = frozenset({bool, int, str, type(None)})


class IdleCalls:
    """Those of one module."""

    def __init__(self) -> None:
        # By signature: how many calls there have been, and whether the last one judged was idle.
        self._seen: dict[Hashable, tuple[int, bool]] = {}

    def is_idle(self, signature: Hashable) -> bool | None:
        """Counts a call. None asks for it to be run by judge()."""
        if len(self._seen) >= MOST_SIGNATURES and signature not in self._seen:
            self._seen.clear()
        count, verdict = self._seen.get(signature, (0, False))
        self._seen[signature] = count + 1, verdict
        return None if (count + 1) % VERDICT_PERIOD == FIRST_VERDICT else verdict

    def judge(self, signature: Hashable, run_captured: Callable[..., Any], *call: Any) -> Any:
        graphs: list[GraphModule] = []

        def run_graph(graph: GraphModule, *args: Any) -> Any:
            graphs.append(graph)
            return graph.forward(*args)

        with recording.record() as calls, graphs_run_by(run_graph):
            result = run_captured(*call)
        gains = any(call.backend != "torch" for call in calls)
        gains = gains or any(graph.meta.get("gains_without_kernels") for graph in graphs)
        self._seen[signature] = FIRST_VERDICT, bool(graphs) and not gains
        return result


def signature_of(is_training: bool, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
    """None for a call that must be captured."""
    # explain() and record() show the graphs.
    if runner.instead or recording.listeners or switches.force_kernels:
        return None
    parts: list[Hashable] = []
    for each in (*args, *kwargs.values()):
        if type(each) in PLAIN_TYPES:
            if not each.is_cpu or each.is_nested:  # A GPU gains from replay.
                return None
            parts += each.shape, each.dtype
        elif type(each) in _CONSTANTS:
            parts.append(each)
        else:
            return None
    # A checkpoint must recompute a call as it was made.
    if is_recomputed():
        return None
    return is_training, torch.is_grad_enabled(), is_any_autocast_enabled(), *parts
