"""Turns a graph into a function, in which all that does not see the keys runs as prepared calls."""

import operator
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from xpufuse import functional
from xpufuse.graph.nodes import example
from xpufuse.llm.decoding.calls import is_mask
from xpufuse.llm.decoding.tracing import varies
from xpufuse.ops.attention.written_out import written_out_attention
from xpufuse.runtime.plans import prepared

ATTENTIONS = functional.scaled_dot_product_attention, written_out_attention


def function_of(graph: Graph) -> Callable[..., Any]:
    return partial(type(GraphModule(nn.Module(), graph)).forward, None)


def in_segments(graph: Graph) -> Callable[..., Any]:
    """A Llama's block has two, with the cache's update and attention between them."""
    joined, left_out = Graph(), _left_out(graph)
    copies: dict[Node, Node] = {}
    for is_left_out, group in groupby([*graph.nodes], left_out.__contains__):
        if is_left_out:
            for node in group:
                copies[node] = joined.node_copy(node, copies.__getitem__)
            continue
        nodes, segment = [*group], Graph()
        inputs = [each for node in nodes for each in node.all_input_nodes if each not in nodes]
        inner = {each: segment.placeholder(each.name) for each in dict.fromkeys(inputs)}
        args = tuple(copies[each] for each in inner)
        for node in nodes:
            inner[node] = segment.node_copy(node, inner.__getitem__)
        results = [node for node in nodes if node.users.keys() - nodes]
        segment.output(tuple(inner[node] for node in results))
        call = joined.call_function(prepared(function_of(segment)), args)
        for index, node in enumerate(results):
            copies[node] = joined.call_function(operator.getitem, (call, index))
    return function_of(joined)


def _left_out(graph: Graph) -> set[Node]:
    """The graph's ends, and the nodes that would need a new plan for each number of keys."""
    growing: set[Node] = set()
    left_out = set()
    for node in graph.nodes:
        if node.op == "placeholder":
            value = example(node)
            grows = varies(node) and (is_mask(value) or not isinstance(value, Tensor))
        elif node.op == "output" or not growing.isdisjoint(node.all_input_nodes):
            grows = node.target not in ATTENTIONS and (varies(node) or "producer" in node.meta)
        else:
            continue
        left_out.add(node)
        growing |= {node} if grows else set()
    return left_out
