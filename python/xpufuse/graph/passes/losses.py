"""Finds cross-entropy in a graph, and the linear layer whose result only it reads."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from xpufuse import functional
from xpufuse.graph.effects import memory, written_after
from xpufuse.graph.matching import describe, is_call, nodes_named
from xpufuse.graph.nodes import Site, example
from xpufuse.graph.passes.gates import is_linear

# What a model does to its logits before the loss.
CASTS, RESHAPES = ("float", "to"), ("view", "reshape", "flatten", "contiguous")


def fuse_losses(graph: Graph, lazy_linear: Callable[..., Tensor]) -> None:
    """Runs after the producers are found. `lazy_linear` leaves its work to the loss."""
    for loss in nodes_named(graph, "cross_entropy"):
        if loss.target is not F.cross_entropy or not loss.args:
            continue
        if layer := _output_layer(loss):
            layer.target = lazy_linear
            del layer.meta["site"]
            loss.meta["site"] = Site("linear + cross_entropy")
        else:
            loss.target = functional.cross_entropy
            describe(loss, "cross_entropy")


def _output_layer(loss: Node) -> Node | None:
    node = loss.all_input_nodes[0]
    while _has_one_reader(node) and is_call(node, *CASTS, *RESHAPES, "getitem"):
        node = node.all_input_nodes[0]
    if not is_linear(node) or node.kwargs or not _has_one_reader(node):
        return None
    is_stable = written_after(node).isdisjoint(map(memory, node.all_input_nodes))
    return node if is_stable and example(node).requires_grad else None


def _has_one_reader(node: Node) -> bool:
    """Reading its sizes does not count."""
    return sum(each.target != "size" for each in node.users) == 1
