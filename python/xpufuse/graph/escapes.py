"""What code outside a graph can do with its values: overwrite them, or ask for their gradients.

A value escapes if the graph returns it, or hands it to code that we cannot see. Dynamo makes an
output of all that the model stores on an attribute or in a list, and of all that a hook keeps.
"""

from torch import Tensor
from torch.fx import Graph, Node

from xpufuse.graph.effects import is_input, keeps_its_inputs, may_return_its_input, memory
from xpufuse.graph.nodes import example, spelling
from xpufuse.runtime.torch_internals import tree_leaves


def annotate(graph: Graph) -> None:
    """Runs after effects.annotate(), and before our own calls are in the graph."""
    for node in graph.nodes:
        node.meta["keeps"] = keeps_its_inputs(node)
        for each in node.all_input_nodes if node.meta["keeps"] else ():
            memory(each).meta["is_kept"] = True


def is_exposed(node: Node) -> bool:
    """Whether other code can reach its memory, and so overwrite it before the backward pass."""
    return is_input(memory(node)) or bool(memory(node).meta.get("is_kept"))


def is_watched(node: Node) -> bool:
    """Whether other code can ask for its gradient. Then no reader may be routed around it."""
    return needs_gradient(node) and any(
        user.meta.get("keeps") or (may_return_its_input(user, node) and is_watched(user))
        for user in node.users
    )


def roots_of(graph: Graph) -> dict[Node, frozenset[Node]]:
    """For each value, the escaping ones from which a backward pass would come to it.

    Results of one call share a node in autograd's graph. Unless they have the same roots, a
    backward pass through one would run the other's hooks, and free what that has saved.
    """
    roots: dict[Node, frozenset[Node]] = {}
    for node in reversed(graph.nodes):
        found: set[Node] = set()
        # A view or a new layout that a pass has added has no example.
        if needs_gradient(node) or "example_value" not in node.meta:
            found = found.union(*(roots[user] for user in node.users))
            # An alias goes to a key-value cache.
            if any(user.meta.get("keeps") for user in node.users) and spelling(node) != "alias":
                found.add(node)
        roots[node] = frozenset(found)
    return roots


def needs_gradient(node: Node) -> bool:
    return any(
        isinstance(each, Tensor) and each.requires_grad for each in tree_leaves(example(node))
    )
