"""A module's forward, run through Dynamo and our back end."""

import sys
import types
import weakref
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from xpufuse.capture import dynamo
from xpufuse.capture.backend import xpufuse
from xpufuse.capture.checkpoints import oldest_graph_first
from xpufuse.capture.reports.alarm import warn_of_failure
from xpufuse.capture.tracer.cache_misses import on_cache_miss
from xpufuse.capture.tracer.private_code import PrivateCode
from xpufuse.capture.tracer.traces import ABANDONED, Abandoned, History, Watch, current
from xpufuse.graph.settings import Settings
from xpufuse.runtime.torch_internals import is_recomputed

__all__ = ["ABANDONED", "CONFIG", "Capture", "run_own_code"]

CONFIG = {
    # Train and eval, with and without gradients, for one batch size, for any and for a single
    # sample, with room to spare. Past it, a new kind of call runs in parts.
    dynamo.RECOMPILE_LIMIT: 32,
    # The user's settings are for the user's graphs.
    dynamo.TOTAL_LIMIT: sys.maxsize,
    "error_on_recompile": False,
    # changing_numbers.py says which floats are inputs.
    "specialize_float": True,
    # Or our graphs would hang on the rest of a function that is not a private copy.
    "nested_graph_breaks": False,
    # Or our sizes would replace those in the user's profile.
    "automatic_dynamic_local_pgo": False,
    "automatic_dynamic_remote_pgo": False,
    # Or a hook that is added after the first call would be ignored.
    "skip_nnmodule_hook_guards": False,
    # What Dynamo cannot trace runs unchanged.
    "suppress_errors": True,
    # Or an `assert` on a tensor would raise another error, and on a GPU end the process.
    "rewrite_assert_with_torch_assert": False,
    # It collects while the trace is still alive, which leaves that to a full collection.
    "run_gc_after_compile": False,
    # Or weak references to the parameters would outlast the trace, and bar swap_tensors.
    "invalidate_compile_context_weakrefs": True,
    # Or every call would mark its first instructions for the profiler.
    "record_runtime_overhead": False,
}


def run_own_code(
    module: nn.Module, previous: Callable[..., Any] | None, /, *args: Any, **kwargs: Any
) -> Any:
    """Captures start here: Dynamo starts none in torch.nn's code, such as a Sequential's."""
    if previous is not None:
        return previous(*args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


class Capture:
    """Holds the graphs of one module, or of several that are alike."""

    # Whether they have been seen to do more with a key-value cache than update it.
    needs_cache = False

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        # Why some of their code is in no graph, in the order found.
        self.refusals: dict[str, None] = {}
        self._compiled: Any = None
        code = PrivateCode()
        weakref.finalize(self, code.drop_graphs).atexit = False
        self._history = History(code, code.copy(run_own_code.__code__), self.refusals)

    def run(
        self,
        module: nn.Module,
        previous: Callable[..., Any] | None,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        has_stand_in: bool,
    ) -> Any:
        """As run_own_code. If the module had better run in parts, nothing runs and the result is
        ABANDONED. Guards remember that for this kind of call, so the caller need not."""
        compiled = self._compiled or self._compile(module)
        # A checkpoint must recompute a call as it was made.
        if is_recomputed():
            compiled = partial(oldest_graph_first, compiled)
        # Some versions of Dynamo look at a block's number as a cache's stand-in stores it.
        config = CONFIG | {dynamo.FREE_NUMBERS: True} if has_stand_in else CONFIG
        watch = Watch(module, previous, self._history, config)
        outer, current.watch = current.watch, watch
        try:
            result = compiled(module, previous, *args, **kwargs)
        except Abandoned:
            result = ABANDONED
        finally:
            current.watch = outer
            if watch.cleanup:
                watch.cleanup.close()
        if watch.failure:
            warn_of_failure(module, watch.failure)
        return result

    def _compile(self, module: nn.Module) -> Any:
        # To rebuild a ModelOutput, torch 2.5's Dynamo takes `torch` from the frame's globals.
        if torch.__version__ < "2.6":
            for name in ("generic", "output_capturing"):
                if decorators := sys.modules.get(f"transformers.utils.{name}"):
                    vars(decorators).setdefault("torch", torch)
        function = types.FunctionType(self._history.entry, run_own_code.__globals__)
        backend = update_wrapper(partial(xpufuse, options=asdict(self.settings)), xpufuse)
        vars(backend)["compiler_name"] = "xpufuse"
        try:
            self._compiled = dynamo.compiled(function, backend, on_cache_miss)
        except (AttributeError, TypeError) as error:  # This Dynamo is not as we know it.
            self._compiled, failure = lambda *_, **__: ABANDONED, f"{type(error).__name__}: {error}"
            self.refusals[f"capturing failed with {failure}"] = None
            warn_of_failure(module, failure)
        return self._compiled
