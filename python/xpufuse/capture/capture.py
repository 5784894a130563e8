"""A module's forward, run through Dynamo and our back end."""

import itertools
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import nn

from xpufuse.capture import dynamo
from xpufuse.capture.backend import xpufuse
from xpufuse.capture.checkpoints import oldest_graph_first
from xpufuse.capture.tracing import Abandoned, Watch, current
from xpufuse.errors import FallbackWarning
from xpufuse.graph.settings import Settings
from xpufuse.runtime.torch_internals import is_recomputed

CONFIG = {
    # Train and eval, with and without gradients, for one batch size, for any and for a single
    # sample, with room to spare. Past it, a new kind of call runs unchanged.
    dynamo.RECOMPILE_LIMIT: 32,
    # Or a hook that is added after the first call would be ignored.
    "skip_nnmodule_hook_guards": False,
    # What Dynamo cannot trace runs unchanged.
    "suppress_errors": True,
    # Or an `assert` on a tensor would raise another error, and on a GPU end the process.
    "rewrite_assert_with_torch_assert": False,
    # It collects while the trace is still alive, which leaves that to a full collection.
    "run_gc_after_compile": False,
    # Or every call would mark its first instructions for the profiler.
    "record_runtime_overhead": False,
}

ABANDONED = object()

_numbers = itertools.count()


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

    def run(
        self,
        module: nn.Module,
        previous: Callable[..., Any] | None,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        split: Callable[[], None],
        has_stand_in: bool,
    ) -> Any:
        """As run_own_code, and calls `split` if the module had better run in parts. If nothing has
        run by then, the result is ABANDONED."""
        compiled = self._compiled or self._compile()
        # A checkpoint must recompute a call as it was made, so one that has begun stays whole.
        if is_checkpointed := is_recomputed():
            compiled = partial(oldest_graph_first, compiled)
        split_late = None if is_checkpointed else split
        # Some versions of Dynamo look at a block's number as a cache's stand-in stores it.
        config = CONFIG | {dynamo.FREE_NUMBERS: True} if has_stand_in else CONFIG
        watch = Watch(module, self._entry, self.refusals, split_late, config)
        outer, current.watch = current.watch, watch
        try:
            result = compiled(module, previous, *args, **kwargs)
        except Abandoned:
            result = ABANDONED
        except Exception:
            if watch.failure:  # Dynamo has given up on this code, but the input was at fault.
                self._compiled = None
            raise
        finally:
            current.watch = outer
            if watch.cleanup:
                watch.cleanup.close()
        if watch.failure:
            message = f"optimize: part of {type(module).__name__} runs unchanged: {watch.failure}"
            warnings.warn(message, FallbackWarning, stacklevel=1)
        if result is ABANDONED or (watch.wants_parts and not is_checkpointed):
            split()
        return result

    def _compile(self) -> Any:
        # To rebuild a ModelOutput, torch 2.5's Dynamo takes `torch` from the frame's globals.
        if torch.__version__ < "2.6":
            for name in ("generic", "output_capturing"):
                if decorators := sys.modules.get(f"transformers.utils.{name}"):
                    vars(decorators).setdefault("torch", torch)
        # Dynamo keeps graphs and the sizes that it has seen by code and name, so each gets its own.
        code = run_own_code.__code__.replace(co_name=f"forward_{next(_numbers)}")
        function = types.FunctionType(code, run_own_code.__globals__)
        # The graphs hang on the code, in cycles that the collector cannot see.
        weakref.finalize(self, dynamo.drop_graphs, code).atexit = False
        self._entry = code
        self._compiled = torch.compile(function, backend=xpufuse, options=asdict(self.settings))
        return self._compiled
