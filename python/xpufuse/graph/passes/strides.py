"""Hides it from the model where our results have other strides than PyTorch's would have."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.fx import Graph, Node

from xpufuse.graph import schemas
from xpufuse.graph.effects import has_dropout, memory, written_after
from xpufuse.graph.escapes import is_exposed
from xpufuse.graph.nodes import example, hint, insert, is_tensor, operation, reroute, spelling

# These give a view for some strides and a copy for others.
_VIEWS_OR_COPIES = {"view", "view_as", "reshape", "reshape_as", "flatten", "ravel", "contiguous"}
_READ_STRIDES = ("strid", "is_contiguous", "storage", "data_ptr", "view_as_", "resize")
# Their results are contiguous, whatever they are given.
_LINEAR = ("linear", "multi_linear", "gated_linear", "gated_mlp")


def hide(graph: Graph, converted: Collection[Node]) -> list[Node]:
    """Returns the nodes whose strides may differ, given that those of `converted` will.

    Memory whose strides could be noticed gets the old ones as soon as it is made. So its views
    are laid out as they would have been, and all its gradient passes through the same tensor.
    """
    sources = {*converted, *filter(_may_choose_its_own, graph.nodes)}
    pinned: set[Node] = set()
    changed, noticed = _spread(graph, sources, pinned)
    while not noticed <= pinned:
        pinned |= noticed
        changed, noticed = _spread(graph, sources, pinned)
    for node in changed:
        if is_tensor(node) and memory(node) in pinned:
            reroute(node, _restore(node))
        if spelling(node) in ("view", "view_as"):
            node.op, node.target = "call_method", spelling(node).replace("view", "reshape")
            node.args, node.kwargs = (*node.args, *node.kwargs.values()), {}
    return changed


def mark_unknown(graph: Graph) -> bool:
    """Dynamo takes a BatchNorm to keep a permuted input's strides, but its result is contiguous.

    Marks the memory whose strides follow from such a result, and says whether there is any.
    """
    unknown: set[Node] = set()
    for node in graph.nodes:
        is_norm = operation(node) == "batch_norm" and is_tensor(node)
        is_wrong = is_norm and not has_memory_format(example(node))
        inherited = [] if operation(node) == "layer_norm" else _sets_strides_of(node)
        if is_wrong or not unknown.isdisjoint(inherited):
            unknown.add(node)
            memory(node).meta["has_unknown_strides"] = True
    return bool(unknown)


def has_unknown_strides(node: Node) -> bool:
    """Then they cannot be put back, so only a call that has PyTorch's own may take its place."""
    return bool(memory(node).meta.get("has_unknown_strides"))


def depends_on_strides(node: Node) -> bool:
    if "producer" in node.meta:
        return has_dropout(node)
    name, values = spelling(node), (*node.args, *node.kwargs.values())
    if name == "view" and any(isinstance(each, torch.dtype) for each in values):
        return True
    # Random numbers are dealt out in memory order, but attention deals them to its own weights.
    is_random = schemas.is_random(name) and "attention" not in name
    is_opaque = not operation(node) or node.meta.get("keeps")
    return is_random or is_opaque or any(part in name for part in _READ_STRIDES)


def _may_choose_its_own(node: Node) -> bool:
    """From contiguous tensors, our operators and PyTorch's both make contiguous ones."""
    inputs = [] if node.meta.get("producer") in _LINEAR else node.all_input_nodes
    tensors = (example(each) for each in (node, *inputs) if is_tensor(each))
    return "producer" in node.meta and not all(map(is_in_order, tensors))


def _spread(graph: Graph, sources: set[Node], pinned: set[Node]) -> tuple[list[Node], set[Node]]:
    """The nodes that get other strides, and the memory in which those could be noticed.

    Memory that is `pinned` gets its old ones at once, and so hands on no others.
    """
    changed, moved, noticed = [], set[Node](), set[Node]()
    for node in graph.nodes:
        inherited, is_unknown = _sets_strides_of(node), has_unknown_strides(node)
        if depends_on_strides(node) or is_unknown:
            noticed.update(map(memory, moved.intersection(node.all_input_nodes)))
            inherited = []
        is_changed = (node in sources and not is_unknown) or not moved.isdisjoint(inherited)
        if is_changed and isinstance(example(node), Tensor | tuple | list):
            changed.append(node)
            if not (is_tensor(node) and memory(node) in pinned):
                moved.add(node)
    noticed.update(memory(each.all_input_nodes[0]) for each in changed if _tells_view_apart(each))
    return changed, noticed


def _tells_view_apart(node: Node) -> bool:
    """Whether strides decide between a view and a copy here, and someone could tell which."""
    if operation(node) not in _VIEWS_OR_COPIES and "memory_format" not in node.kwargs:
        return False
    shared = {memory(node), memory(node.all_input_nodes[0])}
    return is_exposed(node) or not shared.isdisjoint(written_after(node))


def _sets_strides_of(node: Node) -> list[Node]:
    inputs = node.all_input_nodes
    if operation(node).startswith("new") or node.meta.get("producer", operation(node)) in _LINEAR:
        return []
    viewed = [each for each in inputs if memory(each) is memory(node)]
    return viewed if viewed and "producer" not in node.meta else inputs


def _order_in_memory(value: Tensor) -> list[int]:
    return sorted(
        range(value.dim()), key=lambda dim: (-hint(value.stride(dim)), -hint(value.size(dim)))
    )


def is_in_order(value: Tensor) -> bool:
    order = [dim for dim in _order_in_memory(value) if hint(value.size(dim)) > 1]
    return order == sorted(order)


def has_memory_format(value: Tensor) -> bool:
    """Whether its dimensions lie as a contiguous or a channels-last tensor's do."""
    return is_in_order(value) or (value.dim() > 3 and is_in_order(value.movedim(1, -1)))


def _restore(node: Node) -> Node:
    value = example(node)
    # An image of one pixel or channel is contiguous in both layouts, but hands on the one it has.
    is_ambiguous = value.dim() > 3 and is_in_order(value.movedim(1, -1))
    if is_in_order(value) and not is_ambiguous:
        return insert(node.next, "contiguous", node, like=node)
    return insert(node.next, laid_out_in, node, _order_in_memory(value), like=node)


def laid_out_in(tensor: Tensor, order: list[int]) -> Tensor:
    """Dense, with the dimensions in this order from the outermost."""
    sizes, strides, stride = tensor.shape, [0] * len(order), 1
    for dim in reversed(order):
        strides[dim] = stride
        stride *= sizes[dim] or 1
    if tensor.stride() == tuple(strides):
        return tensor
    return tensor.new_empty_strided(sizes, strides).copy_(tensor)
