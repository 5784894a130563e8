"""Activation checkpoints inside a captured graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch._higher_order_ops.wrap import TagActivationCheckpoint
from torch.fx import GraphModule
from torch.utils.checkpoint import checkpoint, noop_context_fn

from xpufuse.fusion.running import run


def restore_checkpoints(module: GraphModule, rewrite: Callable[[GraphModule], None]) -> None:
    """Dynamo's stand-in for a checkpoint is meant for a compiler. Run as it is, it would recompute
    with other random numbers."""
    for node in module.graph.nodes:
        if "activation_checkpoint" not in getattr(node.target, "__name__", ""):
            continue
        body: GraphModule = getattr(module, node.args[0].target)
        rewrite(body)
        own, passed_on = TagActivationCheckpoint.divide_kwargs(node.kwargs)
        contexts = body.meta.get("_checkpoint_context_fn", noop_context_fn)
        node.target = _checkpointed(contexts, own.get("preserve_rng_state", True))
        node.kwargs = passed_on


def _checkpointed(contexts: Callable[[], Any], preserve_rng_state: bool) -> Callable[..., Any]:
    def recomputed(body: GraphModule, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(
            partial(run, body),
            *args,
            use_reentrant=False,
            context_fn=contexts,
            preserve_rng_state=preserve_rng_state,
            **kwargs,
        )

    return recomputed
