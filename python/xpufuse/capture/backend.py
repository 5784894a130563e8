"""The back end of torch.compile(backend="xpufuse"). It generates no code, so needs no compiler."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule

from xpufuse.capture import dynamo
from xpufuse.capture.replay.partition import partition
from xpufuse.capture.rewriting import rewrite
from xpufuse.capture.running import run
from xpufuse.graph.settings import Settings
from xpufuse.runtime.private_names import warn_if_unsupported


def xpufuse(
    module: GraphModule, inputs: Sequence[Any], options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`options` are the fields of Settings."""
    settings = Settings(**options or {})
    if warn_if_unsupported():
        if any(module.children()):  # As it is, a checkpoint would draw other random numbers.
            raise dynamo.SkipFrame
        return module.forward
    with dynamo.real_tensors():  # Formulas are recognised by real values.
        rewrite(module, settings)
        partition(module, settings)
    # Or its first call would go through a wrapper that prints each error, and drops its traceback.
    dynamo.generate_code(module)
    return partial(run, module)
