"""Finds gated layers: activation(linear(x)) · linear(x), or the same from one layer's halves."""

from operator import getitem
from typing import Any, TypeGuard

from torch.fx import Graph, Node

from xpufuse import functional
from xpufuse.graph.effects import memory
from xpufuse.graph.matching import is_float, nodes_named, operands, substitute, unpack
from xpufuse.graph.nodes import example, insert, is_tensor, same_shape, same_sizes
from xpufuse.graph.passes.halves import whole_of
from xpufuse.graph.passes.steps import step_of
from xpufuse.ops.activations import ACTIVATIONS


def fuse_gates(graph: Graph) -> None:
    for node in nodes_named(graph, "mul"):
        for activated, up in operands(node, "mul"):
            gate = next(iter(activated.args), None) if is_float(activated) else None
            step = isinstance(gate, Node) and step_of(activated, gate)
            if step and step[0] in ACTIVATIONS and _fuse(node, gate, up, step[0]):
                break


def fuse_gated_mlps(graph: Graph) -> None:
    """Runs after the epilogues are found. With the layer after it, a gate need not be saved."""
    for gate in [node for node in graph.nodes if node.target is functional.gated_linear]:
        if (
            is_linear(down := next(iter(gate.users), None))
            and down.kwargs.keys() <= {"residual"}
            and gate not in (*down.args[1:], *down.kwargs.values())
            and example(down).dtype == example(gate).dtype
        ):
            pattern = f"gated_mlp + {gate.kwargs['activation']}" + " + add" * len(down.kwargs)
            args = (*gate.args[:3], down.args[1], *gate.args[3:], down.args[2])
            substitute(down, pattern, functional.gated_mlp, *args, **gate.kwargs, **down.kwargs)


def _fuse(end: Node, gate: Any, up: Any, activation: str) -> Node | None:
    both = whole_of(gate, up) or whole_of(up, gate)
    x, gate_weight, gate_bias = unpack(both or gate, "linear", weight=None, bias=None)
    other, up_weight, up_bias = unpack(both or up, "linear", weight=None, bias=None)
    if not (
        x is other
        and gate is not up
        and _are_ordinary(gate_weight, gate_bias)
        and _are_ordinary(up_weight, up_bias)
        and same_shape(gate_weight, up_weight)
        and example(gate).dtype == example(up).dtype
    ):
        return None
    index = 0 if whole_of(gate, up) else 1
    args, pattern = (x, gate_weight, up_weight, gate_bias, up_bias), f"gated_linear + {activation}"
    call = substitute(end, pattern, functional.gated_linear, *args, activation=activation)
    if call and both:
        call.args = x, *_halves(call, gate_weight, index), *_halves(call, gate_bias, index)
    return call


def _halves(before: Node, whole: Node | None, first: int) -> list[Node | None]:
    if whole is None:
        return [None, None]
    chunks = insert(before, "chunk", whole, 2)
    halves = [insert(before, getitem, chunks, index) for index in (first, 1 - first)]
    for half in halves:
        half.meta = {"example_value": example(whole).chunk(2)[0], "memory": memory(whole)}
    return [*halves]


def is_linear(node: object) -> TypeGuard[Node]:
    """Whether it is our own call, of a layer with ordinary parameters."""
    return is_tensor(node) and node.target is functional.linear and _are_ordinary(*node.args[1:])


def _are_ordinary(weight: Any, bias: Any) -> bool:
    """F.linear also takes a vector for its weight, and a bias that broadcasts."""
    return (
        is_float(weight)
        and example(weight).dim() == 2
        and (bias is None or same_sizes(example(bias).shape, example(weight).shape[:1]))
    )
