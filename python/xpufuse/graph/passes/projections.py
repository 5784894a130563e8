"""Joins the linear layers that read one input, such as Q, K and V."""

from collections import defaultdict
from operator import getitem
from typing import Any

from torch.fx import Graph, Node

from xpufuse import functional
from xpufuse.graph.effects import memory, sets_a_mode, writes
from xpufuse.graph.escapes import needs_gradient, roots_of
from xpufuse.graph.matching import describe, result_of
from xpufuse.graph.nodes import between, example, insert, replace
from xpufuse.graph.passes.gates import is_linear


def share_projections(graph: Graph) -> None:
    """Runs after the epilogues are found, and leaves the layers that have one."""
    readers: dict[Any, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if is_linear(node) and not node.kwargs:
            readers[node.args[0], example(node).dtype].append(node)
    roots = roots_of(graph)
    for first, *others in readers.values():
        alike = (each for each in others if _share_backward(first, roots[first], roots[each]))
        if layers := [each for each in alike if _can_move_up(each, first)]:
            _emit([first, *layers])


def _share_backward(first: Node, own: frozenset[Node], other: frozenset[Node]) -> bool:
    """Two heads may each have a backward pass of their own, which one call would not allow."""
    # Keys also leave for a cache. After a norm, PyTorch's own graph allows only one pass.
    x: Any = first.args[0]
    maker = x.args[0] if x.target is getitem else x
    is_normed = maker.meta.get("producer") in ("layer_norm", "rms_norm") and needs_gradient(x)
    return own == other or (is_normed and not own.isdisjoint(other))


def _can_move_up(layer: Node, first: Node) -> bool:
    inputs, passed = layer.all_input_nodes, between(first, layer)
    read = set(map(memory, inputs))
    return not any(each in inputs or sets_a_mode(each) or writes(each) & read for each in passed)


def _emit(layers: list[Node]) -> None:
    x, weights, biases = zip(*(each.args for each in layers), strict=True)
    call = insert(layers[0], functional.multi_linear, x[0], weights, biases)
    describe(call, f"multi_linear of {len(layers)}")
    call.meta["example_value"] = tuple(map(example, layers))
    for index, layer in enumerate(layers):
        replace([layer], result_of(call, index, like=layer))
