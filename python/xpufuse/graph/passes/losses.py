"""Finds cross-entropy and log-probabilities in a graph, and the layer that only they read."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from xpufuse import functional
from xpufuse.graph.effects import memory, written_after
from xpufuse.graph.matching import describe, is_call, nodes_named
from xpufuse.graph.nodes import Site, example, is_in_place, is_number, operation
from xpufuse.graph.passes.gates import is_linear

# What a model does to its logits before the loss.
CASTS, RESHAPES = ("float", "to"), ("view", "reshape", "flatten", "contiguous")
# With these the logits are made again in backward, which pays only where memory is short.
_RECOMPUTING = ("tanh", "log_softmax")
_SCALING = ("mul", "div")


def fuse_losses(graph: Graph, lazy_linear: Callable[..., Tensor], keep_logits: bool = True) -> None:
    """Runs after the producers are found. `lazy_linear` leaves its work to the loss."""
    steps = _SCALING if keep_logits else (*_SCALING, *_RECOMPUTING)
    for loss in nodes_named(graph, "cross_entropy", "gather"):
        if not loss.args:
            continue
        path = _from_output_layer(loss, steps)
        if loss.target is F.cross_entropy and path:
            _put_off(path, lazy_linear)
            loss.meta["site"] = Site("linear + cross_entropy")
        elif loss.target is F.cross_entropy:
            loss.target = functional.cross_entropy
            describe(loss, "cross_entropy")
        elif operation(loss) == "gather" and "log_softmax" in map(operation, path):
            _put_off(path, lazy_linear)
            loss.meta["site"] = Site("linear + log_softmax + gather")


def _put_off(path: list[Node], lazy_linear: Callable[..., Tensor]) -> None:
    layer, *others = path
    layer.target = lazy_linear
    del layer.meta["site"]
    for node in others:
        node.meta["is_stale"] = True  # No later pass may fuse them.


def _from_output_layer(loss: Node, steps: tuple[str, ...]) -> list[Node]:
    """That layer and the nodes between it and the loss, or none."""
    node = loss.all_input_nodes[0]
    path: list[Node] = []
    while _has_one_reader(node) and (
        is_call(node, *CASTS, *RESHAPES, "getitem") or _is_step(node, steps)
    ):
        path.insert(0, node)
        node = next(each for each in node.all_input_nodes if not is_number(each))
    if not is_linear(node) or node.kwargs.keys() - {"then"} or not _has_one_reader(node):
        return []
    own_steps = node.meta["steps"]
    if not all(name in steps and all(map(is_number, rest)) for name, *rest in own_steps):
        return []
    is_stable = written_after(node).isdisjoint(map(memory, node.all_input_nodes))
    return [node, *path] if is_stable and example(node).requires_grad else []


def _is_step(node: Node, steps: tuple[str, ...]) -> bool:
    tensors = [each for each in node.all_input_nodes if not is_number(each)]
    return is_call(node, *steps) and len(tensors) == 1 and not is_in_place(node)


def _has_one_reader(node: Node) -> bool:
    """Reading its sizes does not count."""
    return sum(each.target != "size" for each in node.users) == 1
