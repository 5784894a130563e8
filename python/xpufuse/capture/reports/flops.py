"""Counts the FLOPs of the products in a profile, inside our graphs and operators and in all.

Forward passes count, and so does a checkpoint's recomputation. Backward passes do not: autograd's
nodes do not say which code made them.
"""

import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from xpufuse.runtime.flop_marks import BEGIN, END, RAISED, counters, mark
from xpufuse.runtime.torch_internals import set_profiled

_BACKWARD = "autograd::engine::evaluate_function"
_BEGIN_GRAPH, _END_GRAPH = f"{BEGIN} graph", f"{END} graph"

Shapes = Sequence[Sequence[int]]


@dataclass
class Flops:
    """Of linear layers, convolutions, matrix products and attention."""

    captured: float = 0
    total: float = 0

    @property
    def share(self) -> float:
        """The part that ran inside captured graphs or our operators. 0 if there were none."""
        return self.captured / self.total if self.total else 0.0


class Event(NamedTuple):
    start: int
    end: int
    name: str
    shapes: Shapes
    has_gradient_mode: bool
    # Of a convolution: the positions at which the kernel is applied, in the whole batch.
    positions: int = 0


class _GraphCall(NamedTuple):
    meta: dict[str, Any]
    size: int
    is_first: bool


_numbers = itertools.count()


def begin_graph(meta: dict[str, Any], args: Sequence[Any]) -> str:
    """Marks a graph's start, and returns the mark for its end."""
    mark(_BEGIN_GRAPH)
    if "unreplayed" not in meta:  # It has no device graphs, so the profile shows all that it runs.
        return _END_GRAPH
    number = next(_numbers)
    sizes = [each.numel() for each in args if type(each) is Tensor and each.requires_grad]
    sizes = sizes or [each.numel() for each in args if type(each) is Tensor]
    for counter in [*counters]:
        counter.replayable[number] = _GraphCall(meta, max([1, *sizes]), "has_run" not in meta)
    return f"{_END_GRAPH} {number}"


class Counter:
    """The caller runs a profiler inside marking(), and hands each thread's events to add()."""

    def __init__(self, flops: Flops) -> None:
        self.flops = flops
        self.replayable: dict[int, _GraphCall] = {}
        # Whether a graph may have been replayed whose FLOPs are not known, or a trace counted.
        self.has_gaps = False

    @contextmanager
    def marking(self) -> Iterator[None]:
        counters.append(self)
        try:
            with _blind_to_tracing() as is_blind:
                self.has_gaps |= not is_blind
                yield
        finally:
            counters.remove(self)

    def add(self, events: Iterable[Event]) -> None:
        # The FLOPs outside any mark, and then those within each mark that is open.
        sums: list[float] = [0]
        open_marks: list[str] = []

        def close(inside: float) -> None:
            del open_marks[-1], sums[-1]
            sums[-1] += inside
            self.flops.captured += 0 if open_marks else inside

        product_end = backward_end = -1
        for event in sorted(events, key=lambda each: (each.start, -each.end)):
            if event.name.startswith(BEGIN):
                open_marks.append(event.name)
                sums.append(0)
            elif event.name.startswith((RAISED, _END_GRAPH)):
                while open_marks[-1:] == [BEGIN]:
                    close(sums[-1])
                if open_marks and event.name != RAISED:
                    close(self._flops_of_graph(event.name.removeprefix(_END_GRAPH), sums[-1]))
            elif event.name.startswith(END):
                if open_marks[-1:] == [BEGIN]:
                    close(int(event.name.removeprefix(END)))
            elif event.name.startswith(_BACKWARD):
                backward_end = max(backward_end, event.end)
            elif event.name in PRODUCTS and event.start > product_end:
                product_end = event.end
                if event.start > backward_end or event.has_gradient_mode:
                    with suppress(IndexError):  # A nested tensor has no shape.
                        sums[-1] += 2 * PRODUCTS[event.name](event)
        self.flops.total += sum(sums)

    def _flops_of_graph(self, number: str, seen: float) -> float:
        call = self.replayable.get(int(number)) if number else None
        if call is None:
            return seen
        # A replay shows nothing, so it goes by the graph's first call, which is never replayed.
        if call.is_first:
            call.meta["flops_per_element"] = seen / call.size
        self.has_gaps |= "flops_per_element" not in call.meta
        return float(call.meta.get("flops_per_element", seen / call.size) * call.size)


def _matrices(first: int) -> Callable[[Event], int]:
    return lambda event: math.prod(event.shapes[first]) * event.shapes[first + 1][-1]


def _attention(event: Event) -> int:
    query, key, value = event.shapes[:3]
    return math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _recurrence(*weights: int) -> Callable[[Event], int]:
    return lambda event: (
        math.prod(event.shapes[0][:-1]) * sum(math.prod(event.shapes[at]) for at in weights)
    )


CONVOLUTION = "aten::convolution"
# The number of multiplications. Linear layers, matmul and einsum come down to these.
PRODUCTS: dict[str, Callable[[Event], int]] = {
    **{f"aten::{name}": _matrices(0) for name in ("mm", "bmm", "_grouped_mm", "_scaled_mm")},
    **{f"aten::{name}": _matrices(1) for name in ("addmm", "baddbmm", "addbmm")},
    "aten::addmm_": _matrices(1),
    "aten::_addmm_activation": _matrices(1),
    "aten::mv": lambda event: math.prod(event.shapes[0]),
    "aten::addmv": lambda event: math.prod(event.shapes[1]),
    "aten::scaled_dot_product_attention": _attention,
    "aten::mkldnn_rnn_layer": _recurrence(1, 2),
    "aten::_cudnn_rnn": _recurrence(3),
    CONVOLUTION: lambda event: event.positions * math.prod(event.shapes[1]),
}


def matters(name: str) -> bool:
    return name in PRODUCTS or name.startswith((BEGIN, END, RAISED, _BACKWARD))


@contextmanager
def _blind_to_tracing() -> Iterator[bool]:
    """Dynamo runs each operator on tensors without data, which a profiler would record too. Gives
    whether this torch lets us leave those out."""
    from xpufuse.capture import dynamo

    if not (dynamo.ANNOUNCES_TRACES and set_profiled):
        yield False
        return
    thread = threading.get_ident()

    def switch(is_on: bool, *_: object) -> None:
        if threading.get_ident() == thread:
            set_profiled(is_on)

    try:
        with dynamo.around_traces(partial(switch, False), partial(switch, True)):
            yield True
    finally:
        switch(True)
