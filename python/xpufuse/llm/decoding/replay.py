"""One kind of call of a whole model, as one plan, which on a GPU becomes a device graph."""

import contextvars
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xpufuse.capture.replay import conditions
from xpufuse.capture.replay.copies import Inlet, Outlet
from xpufuse.llm.decoding.cache import Extent, Room, make_room
from xpufuse.llm.decoding.calls import Unrecognised
from xpufuse.llm.decoding.model_tracing import MASK, Layout, ModelTracer
from xpufuse.llm.decoding.recording import fuse
from xpufuse.llm.decoding.segments import function_of
from xpufuse.llm.decoding.static import Pages, stays_on
from xpufuse.llm.decoding.tracing import Request
from xpufuse.ops.attention.tables import is_own_cache
from xpufuse.runtime.backends import device_graphs
from xpufuse.runtime.backends.device_graphs import CannotRecord, Graph, Pool
from xpufuse.runtime.plans import prepared

MOST_GRAPHS = 8

# One for each stream. A replay's results are copied at once, so all its graphs can share it.
_pools: weakref.WeakValueDictionary[Hashable, Pool] = weakref.WeakValueDictionary()


class Replay:
    """A graph copies its inputs, and works on the rooms where they lie. It does not hold them: it
    serves whichever cache has those addresses."""

    def __init__(self, layout: Layout, request: Request) -> None:
        try:
            tracer = ModelTracer(request, layout)
        except Exception:  # OPT makes a mask as long as the cache, unless it is given one.
            if request.call[1].get(MASK) is not None:
                raise
            tracer = ModelTracer(request, layout, adds_mask=True)
        (batch, *_, device), capacity, _, tokens = layout
        fuse(tracer.graph, writable=tracer.unshared_weights())
        if not stays_on(device, tracer.graph):
            raise Unrecognised("it computes on several devices")
        self._device, self._tokens, self._output = device, tokens, tracer.output
        # For an empty cache: each token's slot, and each sequence's length.
        slots = [row * capacity + token for row in range(batch) for token in range(tokens)]
        self._table = torch.tensor(slots + [tokens] * batch, device=device)
        self._place = tracer.cache_place
        block_tables = torch.arange(batch, device=device)[:, None]
        function = partial(_run, function_of(tracer.graph), tracer.constants, self._place)
        self._plan = prepared(partial(function, block_tables), keeps_tensors=True)
        self._may_record, self._has_run = not device_graphs.why_no_graphs(device), False
        self.forget()
        device_graphs.holders.add(self)

    def forget(self) -> None:
        self._graphs: dict[Hashable, tuple[Inlet, Graph, Outlet]] = {}
        self._pool: Pool | None = None

    def __call__(self, inputs: list[Any], extent: Extent) -> Any:
        cache, inputs[self._place] = inputs[self._place], self._table + extent.length
        results = self._replay(inputs, make_room(cache.layers, extent))
        for layer in cache.layers:
            layer.length += self._tokens
        (kind, names), fields = self._output, [cache if each is None else each for each in results]
        return kind(**dict(zip(names, fields, strict=True))) if names else tuple(fields)

    def _replay(self, inputs: list[Tensor], rooms: list[Room]) -> Sequence[Any]:
        if self._may_record and not conditions.why_not_now():
            key = conditions.settings(), *[each.addresses for each in rooms]
            with device_graphs.lock:
                device_graphs.note_caller()
                if found := self._graphs.pop(key, None) or self._record(inputs, rooms):
                    inlet, graph, outlet = self._graphs[key] = found
                    inlet.fill(inputs)
                    graph.replay()
                    return outlet.drain()
        self._has_run = True  # Which loads the kernels, and makes the libraries' handles.
        return self._run(inputs, rooms)

    def _run(self, inputs: list[Tensor], rooms: list[Room]) -> Sequence[Any]:
        context = contextvars.copy_context()
        context.run(is_own_cache.set, True)
        return context.run(self._plan, inputs, [each for room in rooms for each in room[:2]])

    def _record(
        self, inputs: list[Tensor], rooms: list[Room]
    ) -> tuple[Inlet, Graph, Outlet] | None:
        if not self._has_run or device_graphs.has_several_callers():
            return None
        if len(self._graphs) >= MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        kind = self._device.type
        stream = self._device, device_graphs.stream_reader(self._device)()
        try:
            self._pool = _pools[stream] = _pools.get(stream) or Pool(self._device)
            own = [each.clone() for each in inputs]
            # Autocast frees the copies of weights that it has cached.
            with torch.autocast(kind, enabled=torch.is_autocast_enabled(kind), cache_enabled=False):
                graph, results = self._pool.record(lambda: self._run(own, rooms))
        except (RuntimeError, CannotRecord):  # Such as a lack of memory.
            self._may_record = False
            _pools.pop(stream, None)
            self.forget()
            return None
        return Inlet(dict(enumerate(own))), graph, Outlet(results)


def _run(
    function: Callable[..., Sequence[Any]],
    constants: list[Any],
    place: int,
    block_tables: Tensor,
    inputs: list[Tensor],
    memory: list[Tensor],
) -> Sequence[Any]:
    table, batch = inputs[place], len(block_tables)
    pages = Pages(memory, table[:-batch], table[-batch:], block_tables)
    return function(*inputs[:place], pages, *inputs[place + 1 :], *constants)
