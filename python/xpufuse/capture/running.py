"""Runs a rewritten graph, or lets explain() run it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_tb
from typing import Any

import torch
from torch.fx import GraphModule

from xpufuse.capture.flops import begin_graph
from xpufuse.runtime.flop_marks import counters, mark


class _Runner(threading.local):
    instead: Callable[..., Any] | None = None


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
    meta = module.meta
    calls = meta["calls"] = meta.get("calls", 0) + 1
    end_mark = begin_graph(meta, args, calls == 1) if counters else None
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


def _open_modes(module: GraphModule, error: BaseException) -> list[Any]:
    """A graph's code clears each variable after its last use, which for a mode is its exit."""
    frames, code = walk_tb(error.__traceback__), module.forward.__code__
    values = next((frame.f_locals.values() for frame, _ in frames if frame.f_code is code), ())
    return [each for each in values if isinstance(each, torch.autocast | torch.inference_mode)]
