"""Decides, for each call of a module, whether it is captured whole or its own code runs."""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from xpufuse.capture import caches, decoders, frameworks
from xpufuse.capture.capture import ABANDONED, Capture, run_own_code
from xpufuse.capture.idle_regions import IdleCalls, signature_of
from xpufuse.capture.losses import head
from xpufuse.capture.reports import tally
from xpufuse.capture.running import run_decoded, runner
from xpufuse.capture.structure import Structure, callable_children, structure_of
from xpufuse.runtime.eligibility import why_transformed
from xpufuse.runtime.torch_internals import (
    dispatch_mode_count,
    has_global_module_hooks,
    is_any_autocast_enabled,
    is_fx_tracing,
    is_in_backward,
    is_recomputed,
    tree_map_only,
)

if TYPE_CHECKING:
    from xpufuse.capture.entries import Optimized

# A forward that something other than we had put on the module itself.
Previous = Callable[..., Any] | None

_VALUES = (Tensor, bool, int, float, str, type(None), torch.dtype, torch.device)
_VALUE_TYPES = frozenset(_VALUES)


class _Current(threading.local):
    # Whether a region's call is under way, and whether it wants none of its parts captured.
    is_inside = is_unchanged = False
    # Whether a decoder is tracing, so that the call is not a real one.
    is_recorded = False


current = _Current()


class Region:
    """Of one module, which it does not hold. If its own code runs, its parts are regions too."""

    # Its place in a stack of like blocks, and whether it is one of those or inside one.
    position: int | None = None
    is_repeated = False

    # These wait for the first call, as adapters and FSDP often come after optimize().
    capture: Capture | None = None
    _structure: Structure
    _children: list[int]

    _has_run_in_parts = False
    # This waits for the first token.
    decoder: decoders.Decoder | None = None
    _has_asked_for_decoder = False

    def __init__(self, optimized: "Optimized", is_root: bool = False) -> None:
        self.optimized = optimized
        self._is_root = self._was_outermost = is_root
        # The same of its latest calls outside autocast and inside, which a recomputation repeats.
        self._were_outermost = [is_root, is_root]
        self._idle = IdleCalls()
        self.tally = tally.Tally()

    @property
    def refusals(self) -> tuple[str, ...]:
        """Why some of its module's code is in no graph."""
        return (*self.capture.refusals,) if self.capture else ()

    def decode_with(self, decoder: decoders.Decoder) -> None:
        self.decoder = decoder
        self.optimized.decoders.append(weakref.ref(decoder))

    def release_old_weights(self) -> None:
        """Of the whole model, which may never decode again."""
        for reference in self.optimized.decoders:
            if decoder := reference():
                decoder.release_old_weights()

    def run(self, module: nn.Module, previous: Previous, args: Sequence[Any], kwargs: Any) -> Any:
        if current.is_recorded:
            call = self.decoder and self.decoder.prepare(module, previous, args, kwargs)
            return call() if call else run_own_code(module, previous, *args, **kwargs)
        # A checkpoint's recomputation has nothing around it, but must be as the first call was.
        is_autocast = is_any_autocast_enabled()
        if is_in_backward():
            self._was_outermost = self._were_outermost[is_autocast]
        else:
            self._was_outermost = self._is_root or not current.is_inside
            self._were_outermost[is_autocast] = self._was_outermost
            if self._was_outermost and (model := self.optimized.model()) is not None:
                frameworks.adapt(model)
        outer = current.is_inside, current.is_unchanged
        current.is_inside, current.is_unchanged = True, False
        self.tally.calls += 1
        try:
            if not self._was_outermost:
                return self._run(module, previous, args, kwargs)
            run = partial(self._run, module, previous, args, kwargs)
            if (dtype := self.optimized.dtype) is not None:
                run = partial(in_dtype, dtype, module, run)
            return self.optimized.ledger.follow(self.tally, run, module, (args, kwargs))
        finally:
            current.is_inside, current.is_unchanged = outer

    def _run(self, module: nn.Module, previous: Previous, args: Sequence[Any], kwargs: Any) -> Any:
        if reason := why_watched():
            self.tally.count_unchanged(reason)
            return run_own_code(module, previous, *args, **kwargs)
        if self.capture is None or (self._has_run_in_parts and self._children != _ids(module)):
            self._plan(module)
        if decoders.is_token(args, kwargs):
            if call := self._decoded_call(module, previous, args, kwargs):
                self.tally.count_decoded()
                self.optimized.ledger.captured_calls += 1
                return run_decoded(call)
        elif self._was_outermost:
            self.release_old_weights()
        choose = self._run_block if self.is_repeated else self._run_whole_or_in_parts
        if watched := head.current.head:
            args, kwargs = watched.settled((args, kwargs))
        run = partial(choose, module, previous, args, kwargs)
        if self._was_outermost and (
            self._structure.must_split or not self.optimized.settings.keep_logits
        ):
            return self._with_head_watched(module, run)
        if watched and watched.module is module and len(args) == 1 and previous is None:
            return watched.logits(args[0], run)
        return run()

    def _decoded_call(
        self, module: nn.Module, previous: Previous, args: Sequence[Any], kwargs: Any
    ) -> Callable[[], Any] | None:
        if runner.instead:  # explain() shows graphs.
            return None
        if not self._has_asked_for_decoder:
            self._has_asked_for_decoder = True
            for provide in decoders.providers:
                provide(module)
        return self.decoder.prepare(module, previous, args, kwargs) if self.decoder else None

    def _plan(self, module: nn.Module) -> None:
        self._structure, self._children = structure_of(module), _ids(module)
        self.capture = self.optimized.prepare(module, self.is_repeated)

    def _with_head_watched(self, module: nn.Module, run: Callable[[], Any]) -> Any:
        """For a loss that is in no graph, or must not be."""
        layer = self._structure.head
        if layer is None or self.is_repeated or not (module.training and torch.is_grad_enabled()):
            return run()
        return head.Head(layer, self.optimized.settings.keep_logits).watch(run)

    def _why_split(self, args: Sequence[Any], kwargs: Any) -> str | None:
        has_stack, last_layer, is_short_stack = self._structure
        if has_stack and not (is_short_stack and not _objects_in((*args, *kwargs.values()))):
            return tally.STACK
        if decoders.has_grown_cache(args, kwargs):
            return tally.CACHE
        watched = head.current.head
        has_head = watched is not None and watched.module is last_layer and not is_recomputed()
        return tally.HEAD if has_head or frameworks.runs_own_code(kwargs) else None

    def _run_whole_or_in_parts(
        self,
        module: nn.Module,
        previous: Previous,
        args: Sequence[Any],
        kwargs: Any,
        has_stand_in: bool = False,
    ) -> Any:
        reason = self._why_split(args, kwargs)
        if self.capture and not reason:
            signature = signature_of(module.training, args, kwargs)
            if is_idle := signature is not None and self._idle.is_idle(signature):
                current.is_unchanged = True
                self.tally.count_unchanged(tally.IDLE)
                return run_own_code(module, previous, *args, **kwargs)
            run: Callable[..., Any] = self.capture.run
            if is_idle is None:
                run = partial(self._idle.judge, signature, run)
            own, outer, graph_calls = self.tally, runner.tally, self.tally.graph_calls
            runner.tally = own
            try:
                result = run(module, previous, args, kwargs, has_stand_in)
            finally:  # A checkpoint ends its recomputation with an exception.
                runner.tally = outer
                if has_graphs := own.graph_calls != graph_calls:
                    own.captured, own.reason = own.captured + 1, None
                    self.optimized.ledger.captured_calls += 1
            if result is not ABANDONED:
                if not has_graphs:
                    own.count_unchanged(tally.NO_GRAPH)
                return result
        self.tally.count_unchanged(reason or tally.REFUSED)
        self._has_run_in_parts = True
        own_code = partial(run_own_code, module, previous, *args, **kwargs)
        # Watching a deeper head would cost the graphs of the modules in between.
        if not reason and self._was_outermost and id(self._structure.head) in self._children:
            return self._with_head_watched(module, own_code)
        return own_code()

    def _run_block(
        self, module: nn.Module, previous: Previous, args: Sequence[Any], kwargs: Any
    ) -> Any:
        """Blocks share no graph if they are handed an object, unless it is an empty cache."""
        objects = _objects_in((*args, *kwargs.values()))
        if not objects:
            return self._run_whole_or_in_parts(module, previous, args, kwargs)
        cache, capture = objects[0], self.capture

        def call(instead: object, is_captured: bool = False) -> Any:
            values = [instead if each is cache else each for each in args]
            keywords = {name: instead if each is cache else each for name, each in kwargs.items()}
            if is_captured:
                return self._run_whole_or_in_parts(module, previous, values, keywords, True)
            return run_own_code(module, previous, *values, **keywords)

        # For a single token, graphs would cost more than they gain.
        is_one_token = bool(args) and isinstance(args[0], Tensor) and args[0].shape[1:-1] == (1,)
        is_split = self._structure.must_split
        if (
            capture
            and not (is_one_token or len(objects) > 1 or is_split or capture.needs_cache)
            and self.position is not None
            and caches.is_empty(cache, self.position)
        ):
            try:
                return caches.run_with_stand_in(cache, call)
            except caches.NeedsTheCache:
                capture.needs_cache = True
        self._has_run_in_parts, current.is_unchanged = True, is_one_token
        self.tally.count_unchanged(tally.ONE_TOKEN if is_one_token else tally.CACHE)
        return call(cache)


def in_dtype(dtype: torch.dtype, module: nn.Module, run: Callable[[], Any]) -> Any:
    device = next((each.device.type for each in module.parameters()), "cpu")
    was_enabled = torch.is_autocast_enabled(device)
    with torch.autocast(device, dtype):
        out = run()
    if was_enabled:
        return out
    # The caller's loss would get fp32 from autocast too.
    return tree_map_only(Tensor, lambda each: each.float() if each.dtype == dtype else each, out)


def why_watched() -> str | None:
    """What follows the model's own calls, and would miss those of a graph."""
    if why_transformed() or is_fx_tracing() or torch.compiler.is_compiling():
        return tally.TRACED
    if dispatch_mode_count():
        return tally.DISPATCH_MODE
    return tally.GLOBAL_HOOK if has_global_module_hooks() else None


def _ids(module: nn.Module) -> list[int]:
    return [*map(id, callable_children(module))]


def _objects_in(values: Sequence[Any]) -> list[Any]:
    """Those that are neither plain values, nor tuples or lists of them."""
    return [each for each in values if type(each) not in _VALUE_TYPES and _is_object(each)]


def _is_object(value: object) -> bool:
    if isinstance(value, (tuple, list)):
        return bool(_objects_in(value))
    return not isinstance(value, _VALUES)
