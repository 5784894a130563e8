"""Watches one real call: its products' FLOPs, and what ran our operators.

A dispatch mode or a function mode would change what is captured. PyTorch's older profiler changes
nothing, and unlike the newer one it belongs to its thread, loads no GPU runtime and prints nothing.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from xpufuse import recording
from xpufuse.capture.reports.flops import CONVOLUTION, Counter, Event, Flops, Shapes, matters
from xpufuse.recording import Call
from xpufuse.runtime.eligibility import why_transformed
from xpufuse.runtime.torch_internals import (
    PROFILER_START,
    fake_mode,
    is_profiling,
    is_thread_profiled,
    start_thread_profiler,
    tree_leaves,
)

# One call at a time is watched.
_lock = threading.Lock()


class Sample(NamedTuple):
    flops: Flops | None
    calls: list[Call]


def watch(run: Callable[[], Any]) -> tuple[Any, Sample | None]:
    """The result of run(), and no sample if it cannot be watched now."""
    is_unreal = torch.compiler.is_compiling() or fake_mode() is not None or why_transformed()
    if is_unreal or _is_profiled() or not _lock.acquire(blocking=False):
        return run(), None
    counter, thread_profiler = Counter(Flops()), _ThreadProfiler()
    try:
        with recording.overhear() as calls, counter.marking(), thread_profiler:
            result = run()
    finally:
        _lock.release()
    for records in thread_profiler.records:
        counter.add(_events(records))
    is_whole = thread_profiler.records and not counter.has_gaps
    return result, Sample(counter.flops if is_whole else None, calls)


def has_nested_tensors(module: nn.Module, inputs: Any) -> bool:
    """As far as can be foreseen. The profiler would print a stack trace for each one's shape."""
    is_given = any(isinstance(each, Tensor) and each.is_nested for each in tree_leaves(inputs))
    return is_given or any(map(_nests_padded_batches, module.modules()))


def _nests_padded_batches(module: nn.Module) -> bool:
    if not isinstance(module, nn.TransformerEncoder) or module.training:
        return False
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in module.parameters())
    return getattr(module, "use_nested_tensor", False) and not trains


def _is_profiled() -> bool:
    return is_profiling() or is_thread_profiled()


class _ThreadProfiler:
    """A thread can have only one profiler, so this gives way to any that the model starts."""

    def __init__(self) -> None:
        # A list for each thread. None are left if it had to give way, or this torch lacks it.
        self.records: Sequence[Sequence[Any]] = ()
        self._stop = ExitStack()

    def __enter__(self) -> None:
        if (disable := start_thread_profiler()) is None:
            return
        thread, on_start = threading.get_ident(), getattr(*PROFILER_START)

        def give_way() -> None:
            if threading.get_ident() == thread:
                self._stop.close()
                self.records = ()
            on_start()

        self._stop.callback(lambda: setattr(self, "records", disable()))
        self._stop.callback(setattr, *PROFILER_START, on_start)
        setattr(*PROFILER_START, give_way)

    def __exit__(self, *_: object) -> None:
        self._stop.close()


def _events(records: Sequence[Any]) -> Iterator[Event]:
    """A record is the start or the end of a call, and its position serves as its time."""
    starts: dict[int, int] = {}
    is_transposed = False
    for at, record in enumerate(records):
        if (kind := record.kind()) == "push":
            if matters(name := record.name()):
                starts[record.handle()] = at
            elif name.startswith("aten::conv"):
                is_transposed = "transpose" in name
        elif kind == "pop" and starts and (start := starts.pop(record.handle(), None)) is not None:
            first = records[start]
            name, shapes, positions = first.name(), first.shapes(), 0
            if name == CONVOLUTION and all(shapes[:2]):
                positions = _positions(shapes, [] if is_transposed else records[at : at + 64])
            yield Event(start, at, name, shapes, first.sequence_nr() >= 0, positions)


def _positions(shapes: Shapes, later: Sequence[Any]) -> int:
    """The records have no strides. So a convolution's output is taken to be the next tensor that is
    read with its batch and channels, or else to be as large as its input."""
    images, weight = shapes[:2]
    read = (shape for each in later if each.kind() == "push" for shape in each.shapes()[:1])
    fitting = (x for x in read if len(x) == len(images) and [*x[:2]] == [images[0], weight[0]])
    return images[0] * math.prod(next(fitting, images)[2:])
