"""Activation checkpoints inside a captured graph, and around one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint, noop_context_fn

from xpufuse.capture import dynamo
from xpufuse.capture.running import run
from xpufuse.graph.nodes import example, is_state
from xpufuse.runtime.torch_internals import version


def restore_checkpoints(module: GraphModule, rewrite: Callable[[GraphModule], None]) -> None:
    """Dynamo's stand-in for a checkpoint is meant for a compiler. Run as it is, it would recompute
    with other random numbers."""
    for node in module.graph.nodes:
        if "activation_checkpoint" not in getattr(node.target, "__name__", ""):
            continue
        body: GraphModule = getattr(module, node.args[0].target)
        rewrite(body)
        options, node.kwargs = dynamo.divide_checkpoint_options(node.kwargs)
        options["context_fn"] = body.meta.get(dynamo.CHECKPOINT_CONTEXT, noop_context_fn)
        is_reentrant = options.setdefault("use_reentrant", False)
        are_state = [_is_state(each, is_reentrant) for each in node.args[1:]]
        node.target = _checkpointed(options, are_state)
        node.meta["checkpointed"] = body


def _is_state(argument: object, is_reentrant: bool) -> bool:
    """Whether it is something of the model's, which the function reached by itself."""
    if not isinstance(argument, Node) or argument.op != "placeholder":
        return False
    value = example(argument)
    if is_state(argument):
        return True
    # A reentrant one's own backward pass would go on into whatever made this tensor.
    if not isinstance(value, Tensor) or (is_reentrant and value.requires_grad):
        return False
    return version(value) > 0


def _checkpointed(options: dict[str, Any], are_state: list[bool]) -> Callable[..., Any]:
    """Dynamo makes an argument of all that the function reads. But a checkpoint saves its
    arguments, and refuses those that change afterwards, as a BatchNorm's statistics do."""
    is_reentrant = options["use_reentrant"]
    given = [at for at, is_own in enumerate(are_state) if not is_own]

    def recomputed(body: GraphModule, *args: Any) -> Any:
        state = [each if is_own else None for each, is_own in zip(args, are_state, strict=True)]

        def function(_: object, *inputs: Any) -> Any:
            merged = state.copy()
            for at, each in zip(given, inputs, strict=True):
                merged[at] = each
            return run(body, *merged)

        # A reentrant one needs an argument with a gradient, and Dynamo drops one that is not read.
        anchor = torch.empty(0, device="cpu", requires_grad=True) if is_reentrant else None
        return checkpoint(function, anchor, *[args[at] for at in given], **options)

    return recomputed


def oldest_graph_first(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo tries its latest graph first. A call would then be recomputed by one that was made
    after it, for any batch size, and that may save other tensors."""
    was_on = dynamo.set_latest_first(False)
    try:
        return compiled(*args, **kwargs)
    finally:
        dynamo.set_latest_first(was_on is not False)
