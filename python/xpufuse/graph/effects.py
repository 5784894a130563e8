"""Which nodes share memory and which write to it, and so which of them may be moved."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from xpufuse.graph import schemas
from xpufuse.graph.nodes import (
    argument,
    between,
    dropout_arguments,
    example,
    is_in_place,
    is_tensor,
    nodes_in,
    reroute,
    spelling,
)
from xpufuse.runtime.torch_internals import (
    HigherOrderOperator,
    OpOverload,
    has_storage,
    schema_of,
    storage_identity,
)

WATCH_GRADIENTS = ("register_hook", "retain_grad", "grad", "backward")


def annotate(graph: Graph, inputs_may_alias: bool = False) -> None:
    """Notes whose memory each node's result lives in, and whose the node overwrites."""
    sharers = {node: [node] for node in graph.nodes}
    inputs = [node for node in graph.nodes if is_input(node) and storages(example(node))]
    # A guard can compare only those that are passed in.
    if inputs_may_alias or any(each.op == "get_attr" for each in inputs):
        _join(sharers, inputs)
    for node in graph.nodes:
        _join(sharers, [*(each for each in node.all_input_nodes if _may_alias(node, each)), node])
    for node in graph.nodes:
        node.meta["memory"] = sharers[node][0]
        node.meta["writes"] = {memory(each) for each in _overwritten(node)}
        if schemas.changes_metadata(spelling(node)) and not _starts_at_a_convolution(node):
            _mark_as_stale(sharers[node], until=node)


def _join(sharers: dict[Node, list[Node]], nodes: Sequence[Node]) -> None:
    """Each list starts with the owner of its memory, which is an input if there is one."""
    for node in nodes[1:]:
        kept, added = sorted((sharers[nodes[0]], sharers[node]), key=lambda x: not is_input(x[0]))
        if kept is not added:
            kept += added
            sharers.update(dict.fromkeys(added, kept))


def _starts_at_a_convolution(node: Node) -> bool:
    """For checkpointing, transformers has the patches' embedding need a gradient. No pass asks
    whether a convolution's own result does, and nothing else reads it before."""
    if spelling(node) != "requires_grad_":
        return False
    source = node.all_input_nodes[0]
    return spelling(source).startswith("conv") and all(each >= node for each in source.users)


def _mark_as_stale(sharers: Sequence[Node], until: Node) -> None:
    """Dynamo's examples show these tensors as they are after `until` has changed them."""
    for node in sharers:
        for each in (node, *node.users):
            if each <= until:
                each.meta["is_stale"] = True


def can_be_followed(graph: Graph) -> bool:
    """After `x.set_(y)` or `x.data = y`, no example tells whose memory x had before."""
    return not any(spelling(node) == "set_" for node in graph.nodes)


def is_input(node: Node) -> bool:
    return node.op in ("placeholder", "get_attr")


def memory(node: Node) -> Node:
    """The node that first made the memory which this one's result lives in."""
    owner: Node = node.meta.get("memory", node)
    return owner


def writes(node: Node) -> set[Node]:
    written: set[Node] = node.meta.get("writes", set())
    return written


def written_after(node: Node) -> set[Node]:
    return {each for later in between(node.next) for each in writes(later)}


def written_inputs(graph: Graph) -> set[Node]:
    return {each for node in graph.nodes for each in writes(node) if is_input(each)}


def storages(value: object) -> set[int]:
    if isinstance(value, tuple | list):
        return set().union(*map(storages, value))
    if isinstance(value, Tensor) and has_storage(value):
        return {storage_identity(value)}
    return set()


def may_return_its_input(node: Node, source: Node) -> bool:
    """Whether its result may be that very tensor, and not only a view of it."""
    # An idle dropout returns its input, though Dynamo's example of it may be a copy.
    may_idle = "dropout" in spelling(node) and not ((found := dropout_arguments(node)) and found[2])
    if may_idle or is_in_place(node):
        return source is node.all_input_nodes[0]
    return isinstance(example(node), Tensor) and example(node) is example(source)


def _may_alias(node: Node, source: Node) -> bool:
    is_view = not storages(example(node)).isdisjoint(storages(example(source)))
    return is_view or may_return_its_input(node, source)


def keeps_its_inputs(node: Node) -> bool:
    """Whether they leave the graph here, for its caller or for code that we cannot see."""
    return not is_input(node) and spelling(node) in ("", *WATCH_GRADIENTS)


def may_draw(node: Node) -> bool:
    """Whether it may take random numbers."""
    if "producer" in node.meta:
        return "attention" in node.meta["producer"] or has_dropout(node)
    name = spelling(node)
    return not is_input(node) and (not name or "attention" in name or schemas.is_random(name))


def has_dropout(call: Node) -> bool:
    return any(step[0] == "dropout" for step in call.meta["steps"])


def _overwritten(node: Node) -> list[Node]:
    inputs, name = node.all_input_nodes, spelling(node)
    if not node.op.startswith("call"):
        return []
    if node.target is F.batch_norm:
        statistics = argument(node, "running_mean"), argument(node, "running_var")
        return nodes_in(statistics) if argument(node, "training") else []
    if name in ("batch_norm", "instance_norm"):
        return nodes_in((node.args[1:], node.kwargs))
    if name in ("embedding", "embedding_bag"):
        return inputs if argument(node, "max_norm") is not None else []
    if "out" in node.kwargs:
        return nodes_in(node.kwargs["out"])
    if is_in_place(node):
        return [node.args[0]] if node.args and isinstance(node.args[0], Node) else inputs
    if isinstance(node.target, HigherOrderOperator):
        return inputs if "mutation" in node.target.name() or _has_body_that_writes(node) else []
    if isinstance(node.target, OpOverload):
        is_mutable = schema_of(node.target).is_mutable or schemas.hides_writes(node.target.name())
        return inputs if is_mutable else []
    return inputs if not name or schemas.may_write(name) else []


def _has_body_that_writes(node: Node) -> bool:
    """Such as a checkpoint's, or the forward pass of an autograd.Function."""
    owner = node.graph.owning_module
    names = (str(each.target) for each in node.all_input_nodes if each.op == "get_attr")
    bodies = [body for name in names if isinstance(body := getattr(owner, name, None), GraphModule)]
    for body in bodies:
        if "writes_inputs" not in body.meta:  # Once rewritten, it cannot be annotated again.
            annotate(body.graph)
            body.meta["writes_inputs"] = bool(written_inputs(body.graph))
    return any(body.meta["writes_inputs"] for body in bodies)


def name_results_of_in_place(graph: Graph) -> None:
    """After `x.relu_()`, later readers of x read that node instead, if x has no other views.

    Such a node is then `private`: whether it works in place cannot be observed.
    """
    modes = dict(zip(graph.nodes, accumulate(map(sets_a_mode, graph.nodes)), strict=True))
    sharers: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        sharers[memory(node)].append(node)
        if not (is_in_place(node) and is_tensor(node) and node.args and is_tensor(node.args[0])):
            continue
        owner, *earlier = sharers[memory(node)][:-1]
        readers = (user for each in (owner, *earlier) for user in each.users if user < node)
        if (
            spelling(owner)
            and not is_input(memory(node))
            and not any(map(keeps_its_inputs, readers))
            and modes[owner] == modes[node]
            and all(each.meta.get("private") for each in earlier)
        ):
            reroute(node.all_input_nodes[0], through=node)
            node.meta["private"] = True


def is_observable(node: Node) -> bool:
    """Whether the node overwrites a tensor that something else may read."""
    return is_in_place(node) and not node.meta.get("private")


def why_not_delay(nodes: Sequence[Node], until: Node) -> str | None:
    """Why these nodes, in the graph's order, cannot all run at the place of `until`."""
    read: set[Node] = set()
    written: set[Node] = set()
    for node in between(nodes[0], until):
        touched = {memory(each) for each in node.all_input_nodes}
        if node in nodes:
            read |= touched
            written |= writes(node)
        elif sets_a_mode(node):
            return "a setting such as autocast or no_grad changes in between"
        elif writes(node) & read or touched & written:
            return "one of its inputs is overwritten in between"
    return None


def sets_a_mode(node: Node) -> bool:
    return node.op.startswith("call") and example(node) is None and not is_in_place(node)
