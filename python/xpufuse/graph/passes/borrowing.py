"""Keeps what our calls save for backward safe from the model's caller, who may overwrite it.

A copy is needed only where PyTorch would not have saved a tensor that the caller can reach, as with
a 16-bit input that a norm widens first. Nearly all of a graph's values are out of its reach.
"""

from collections.abc import Collection, Iterable
from typing import Any

from torch.fx import Graph, Node

from xpufuse.graph.effects import memory, writes
from xpufuse.graph.escapes import is_exposed, needs_gradient
from xpufuse.graph.nodes import example, insert, is_tensor, nodes_in, operation
from xpufuse.runtime.saving import exposing

_SAVE_THEIR_INPUTS = {
    *("pow", "square", "var", "log", "log1p", "erf", "softplus", "layer_norm", "rms_norm"),
    *("linear", "gated_linear", "scaled_dot_product_attention", "masked_fill", "where"),
}


def unsaved(sources: Iterable[Node], parts: Collection[Node]) -> set[Node]:
    """The memory of those of a formula's sources that none of its parts saves."""
    return {
        memory(source)
        for source in sources
        if not any(_saves(user, source) for user in source.users if user in parts)
    }


def _saves(node: Node, source: Node) -> bool:
    name = node.meta.get("producer") or operation(node)
    if name == "mul":
        others = [each for each in node.all_input_nodes if each is not source]
        return node.args == (source, source) or any(map(needs_gradient, others))
    return name in _SAVE_THEIR_INPUTS


def must_copy(call: Node, source: Node) -> bool:
    is_borrowed = memory(source) in call.meta.get("unsaved", ())
    return is_borrowed and needs_gradient(call) and is_exposed(source)


def copy_borrowed(graph: Graph) -> None:
    """Copies what a fused call saves, where the formula that it replaced did not."""
    for call in list(graph.nodes):
        for source in _read_by_backward(call):
            if must_copy(call, source):
                copy = insert(call, "clone", source, like=source)
                copy.meta["memory"] = copy
                call.replace_input_with(source, copy)


def _read_by_backward(call: Node) -> list[Node]:
    name, others = call.meta.get("producer"), nodes_in(call.args[1:])
    if name == "rotary_embedding" and not any(map(needs_gradient, others)):
        return [*dict.fromkeys(others)]
    return [] if name == "adjusted_softmax" else call.all_input_nodes


def name_exposed_tensors(graph: Graph) -> None:
    """Spares each operator the copies that it would make of the others.

    Runs last, since it hides the operators from the other passes.
    """
    written_later: set[Node] = set()

    def may_change(node: Node) -> bool:
        while "example_value" not in node.meta:  # A view or a new layout, added by a pass.
            node = node.all_input_nodes[0]
        return is_exposed(node) or memory(node) in written_later

    for call in reversed(graph.nodes):
        if "producer" in call.meta and needs_gradient(call):
            inputs = [*filter(may_change, filter(_may_be_tensor, call.all_input_nodes))]
            outputs = {at for at, result in results_of(call).items() if may_change(result)}
            call.target = exposing(call.target, frozenset(outputs))
            call.args = inputs, *call.args
        written_later |= writes(call)


def _may_be_tensor(node: Node) -> bool:
    return is_tensor(node) or "example_value" not in node.meta


def results_of(call: Node) -> dict[Any, Node]:
    """Those of one of our calls, by position. Without an input that a norm only passes on."""
    if not isinstance(example(call), tuple):
        return {0: call}
    passes_on = call.kwargs.get("return_sum") and "residual" not in call.kwargs
    return {each.args[1]: each for each in call.users if not (passes_on and each.args[1] == 1)}
