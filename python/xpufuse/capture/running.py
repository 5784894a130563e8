"""Runs a rewritten graph, or lets explain() run it."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_tb
from typing import Any

import torch
from torch.fx import GraphModule

from xpufuse.capture.reports.flops import begin_graph
from xpufuse.capture.reports.tally import Tally
from xpufuse.runtime.flop_marks import counters, mark


class _Runner(threading.local):
    instead: Callable[..., Any] | None = None
    # Of the region whose captured call is under way.
    tally: Tally | None = None


runner = _Runner()


@contextmanager
def graphs_run_by(instead: Callable[..., Any]) -> Iterator[None]:
    """Within the block, this thread hands each graph and its inputs to `instead`."""
    runner.instead = instead
    try:
        yield
    finally:
        runner.instead = None


def run(module: GraphModule, *args: Any) -> Any:
    """An error leaves no mode on, although in a graph a `with` is only two calls."""
    if (guard := module.meta.get("guard")) and not guard.holds(args):
        module = guard.fallback()
    if tally := runner.tally:
        tally.graph_calls += 1
        tally.graphs[weakref.ref(module)] += 1
    end_mark = begin_graph(module.meta, args) if counters else None
    module.meta["has_run"] = True
    instead, was_grad_enabled = runner.instead, torch.is_grad_enabled()
    try:
        return module.forward(*args) if instead is None else instead(module, *args)
    except BaseException as error:
        for mode in reversed(_open_modes(module, error)):
            mode.__exit__(None, None, None)
        torch.set_grad_enabled(was_grad_enabled)
        raise
    finally:
        if end_mark:
            mark(end_mark)


def run_decoded(call: Callable[[], Any]) -> Any:
    """A decoder's recording is a graph too, to whoever counts FLOPs."""
    end_mark = begin_graph({}, ()) if counters else None
    try:
        return call()
    finally:
        if end_mark:
            mark(end_mark)


def _open_modes(module: GraphModule, error: BaseException) -> list[Any]:
    """A graph's code clears each variable after its last use, which for a mode is its exit."""
    frames, code = walk_tb(error.__traceback__), module.forward.__code__
    values = next((frame.f_locals.values() for frame, _ in frames if frame.f_code is code), ())
    return [each for each in values if isinstance(each, torch.autocast | torch.inference_mode)]
