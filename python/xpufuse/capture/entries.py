"""Makes a region of whichever submodule uncaptured Python calls.

A submodule's entry lies where Module.compile() puts its own. Dynamo mostly passes that by, so a
graph of the module above is as it would be without.
"""

import sys
import weakref
from typing import Any, Self

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from xpufuse.capture import dynamo, regions
from xpufuse.capture.binding import BoundForward
from xpufuse.capture.capture import Capture
from xpufuse.capture.decoders import Decoder
from xpufuse.capture.regions import Region
from xpufuse.capture.reports.alarm import Alarm
from xpufuse.capture.reports.ledger import Ledger
from xpufuse.capture.structure import has_layers, is_callable, kind_of, repeated_blocks
from xpufuse.capture.tracer import traces
from xpufuse.graph.settings import Settings
from xpufuse.runtime.torch_internals import (
    CALL,
    CALL_SLOT,
    FORWARD_CALLERS,
    SLOT_CALLER,
    UNSCRIPTED_ATTRIBUTES,
    call_slot_with_hooks,
    is_recomputed,
    is_replica,
    set_frame_callback,
)

# Dynamo cannot trace the first, and the second is called to read a weight.
_LEFT_ALONE = torch.jit.ScriptModule, ParametrizationList

# TorchScript would raise at the slot's annotation.
UNSCRIPTED_ATTRIBUTES.append(CALL_SLOT)


class Optimized:
    """What the regions of one model share."""

    def __init__(self, model: nn.Module, settings: Settings, dtype: torch.dtype | None) -> None:
        self.model, self.settings, self.dtype = weakref.ref(model), settings, dtype
        # One for each kind of module. Graphs take parameters as inputs, so copies share them too.
        self.captures: dict[object, Capture] = {}
        self.decoders: list[weakref.ref[Decoder]] = []
        # Stepping in backward would take a hook for the user's, and is training beyond doubt.
        self.ledger = Ledger(Alarm(model, may_hook=not settings.step_in_backward))

    def attach(self, module: nn.Module, is_repeated: bool = False) -> None:
        """Gives entries to the submodules, except to those that were optimized on their own."""
        waiting, seen = [(module, is_repeated)], {module}
        while waiting:
            parent, is_repeated = waiting.pop()
            blocks = repeated_blocks(parent)
            for child in parent.children():
                if child in seen or isinstance(child, _LEFT_ALONE) or _has_own_forward(child):
                    continue
                seen.add(child)
                waiting.append((child, is_repeated or child in blocks))
                if is_callable(child) and has_layers(child):
                    entry = Entry.of(child) or Entry(child, Region(self)).install()
                    if entry.region.optimized is self:
                        entry.region.position = blocks.get(child)
                        entry.region.is_repeated = waiting[-1][1]

    def prepare(self, module: nn.Module, is_repeated: bool) -> Capture:
        """For a region's first call, and its first with other children."""
        self.attach(module, is_repeated)
        return self.captures.setdefault(kind_of(module), Capture(self.settings))


def _has_own_forward(module: nn.Module) -> bool:
    if (forward := BoundForward.within(module)) and forward.is_part:
        forward.uninstall()
    return forward is not None and forward.is_active


class Entry:
    """Holds its module weakly, so that a deleted model goes at once."""

    def __init__(self, module: nn.Module, region: Region) -> None:
        self._reference, self.region = weakref.ref(module), region

    @classmethod
    def of(cls, module: nn.Module) -> "Entry | None":
        """A copy of another module's __dict__ has that one's entry, and gets its own now."""
        found = vars(module).get(CALL_SLOT)
        if not isinstance(found, cls):
            return None
        if found._reference() is module:
            return found
        return cls(module, Region(found.region.optimized)).install()

    def install(self) -> Self:
        """Unless the user has compiled the module."""
        attributes = vars(self._reference())
        if isinstance(attributes.get(CALL_SLOT), Entry | None):
            attributes[CALL_SLOT] = self
        return self

    def uninstall(self) -> None:
        del vars(self._reference())[CALL_SLOT]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Is called twice: for the module's whole call, and then inside its hooks."""
        module: Any = self._reference()
        if torch.compiler.is_dynamo_compiling():
            if _is_traced_for_a_copy():
                dynamo.graph_break()
            return getattr(module, CALL)(*args, **kwargs)
        caller = sys._getframe(1)
        if id(caller.f_code) in FORWARD_CALLERS:
            return self.region.run(module, vars(module).get("forward"), args, kwargs)
        called = caller.f_locals["self"] if caller.f_code is SLOT_CALLER else module
        # After a graph break, Dynamo is waiting to compile the next function that starts.
        compiler = set_frame_callback(None)
        try:
            if (
                (compiler and traces.current.watch is None)
                or (regions.current.is_unchanged and not is_recomputed())
                or (called is not module and (is_replica(called) or not Entry.of(called)))
            ):
                set_frame_callback(compiler)
                return getattr(called, CALL)(*args, **kwargs)
            return call_slot_with_hooks(called, *args, **kwargs)
        finally:
            set_frame_callback(compiler)

    def __reduce__(self) -> tuple[Any, ...]:
        """For the modules that copy or pickle their whole __dict__."""
        return type(None), ()


dynamo.never_trace(Entry.__call__.__code__)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_traced_for_a_copy() -> bool:
    """Traced code cannot see its caller, so this asks Dynamo."""
    try:
        frame = dynamo.root_frame().output.current_tx
        entry, module = (each.symbolic_locals["self"].value for each in (frame, frame.parent))
    except AttributeError:  # A graph break is right in either case.
        return True
    return entry._reference() is not module
