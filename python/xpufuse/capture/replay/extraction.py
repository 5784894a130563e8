"""Takes a run of nodes out of a graph, and puts the call of a Segment in its place."""

from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from xpufuse.capture.replay.gradient_room import make_gradient_room
from xpufuse.capture.replay.quantized import is_quantized_weight, pass_in_parts
from xpufuse.capture.replay.segment import Segment
from xpufuse.graph.effects import is_input, memory, storages, writes
from xpufuse.graph.nodes import example, is_in_place, is_state


def inputs_of(nodes: Sequence[Node]) -> list[Node]:
    members = set(nodes)
    sources = (each for node in nodes for each in node.all_input_nodes if each not in members)
    return list(dict.fromkeys(sources))


def _outputs_of(nodes: Sequence[Node]) -> list[Node]:
    members = set(nodes)
    return [node for node in nodes if not members.issuperset(node.users)]


def unpacks(node: Node) -> bool:
    return node.target is getitem and isinstance(example(node.args[0]), tuple | list)


def is_pinned(node: Node) -> bool:
    """Whether it is the model's own tensor, which a recording reads where it lies."""
    value = example(node)
    is_own = is_state(node) or node.op == "get_attr" or isinstance(value, nn.Parameter)
    return is_input(node) and isinstance(value, Tensor) and is_own


def _source_of_view(node: Node) -> Node | None:
    if unpacks(node):
        source = node.all_input_nodes[0]
        return source if _source_of_view(source) else None
    own = storages(example(node))
    shared = (each for each in node.all_input_nodes if own & storages(example(each)))
    return None if is_in_place(node) or "producer" in node.meta else next(shared, None)


def launches(node: Node) -> bool:
    has_tensors = isinstance(example(node), Tensor) or type(example(node)) is tuple
    return has_tensors and not (unpacks(node) or _source_of_view(node))


def hand_on_bases(nodes: list[Node]) -> None:
    """Copies would not share memory. So views that have to are made again after the segment."""
    members = set(nodes)
    for node in filter(is_in_place, nodes):
        target = node.args[0] if node.args else None
        if isinstance(target, Node) and target not in members and example(node) is not None:
            node.replace_all_uses_with(target, lambda user: user not in members)
    while True:
        outputs = _outputs_of(nodes)
        owners = [memory(each) for each in (*outputs, *inputs_of(nodes))]
        for view in reversed(outputs):
            is_shared = owners.count(memory(view)) > 1 or not isinstance(example(view), Tensor)
            later = nodes[nodes.index(view) :]
            is_stable = not any(memory(view) in writes(each) for each in later)
            if is_shared and is_stable and _source_of_view(view):
                break
        else:
            return
        with view.graph.inserting_after(nodes[-1]):
            again = view.graph.node_copy(view)
        view.replace_all_uses_with(again, lambda user: user not in members)
        if not view.users:
            nodes.remove(view)
            view.graph.erase_node(view)


def extract(graph: Graph, nodes: Sequence[Node], device: torch.device) -> None:
    members, written = set(nodes), set().union(*map(writes, nodes))
    inputs = inputs_of(nodes)
    outputs = _outputs_of(nodes)
    overwritten = [each for each in inputs if memory(each) in written]

    def role(node: Node) -> str:
        value = example(node)
        if "example_value" in node.meta and not isinstance(value, Tensor):
            return "number"
        if node not in overwritten and not is_pinned(node):
            return "copied"
        is_fixed = all(isinstance(each, int) for each in (*value.shape, *value.stride()))
        return "pinned" if is_fixed else "resizable"

    inner, copies = Graph(), {}
    arguments: list[Any] = []
    roles: list[str] = []
    for node in inputs:
        if is_quantized_weight(node):
            with graph.inserting_before(nodes[0]):
                parts, copies[node] = pass_in_parts(node, inner)
            arguments += parts
            roles += ["unread", *["pinned"] * (len(parts) - 1)]
        else:
            copies[node] = inner.placeholder(node.name)
            arguments.append(node)
            roles.append(role(node))
    for node in nodes:
        copies[node] = inner.node_copy(node, copies.__getitem__)
    make_gradient_room(inner, device)
    inner.output(tuple(copies[node] for node in outputs))
    segment = Segment(GraphModule(nn.Module(), inner), roles, device, bool(overwritten))

    with graph.inserting_before(nodes[-1].next):
        call = graph.call_function(segment.function(), tuple(arguments))
        call.meta["segment"] = segment
        for index, node in enumerate(outputs):
            result = graph.call_function(getitem, (call, index))
            result.meta = {key: node.meta[key] for key in ("example_value",) if key in node.meta}
            result.meta["memory"] = memory(node)
            node.replace_all_uses_with(result, lambda user: user not in members)
    for node in reversed(nodes):
        graph.erase_node(node)
