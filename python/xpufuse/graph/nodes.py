"""Reads and edits the nodes of a captured graph, however the model spelled each operation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg

from xpufuse.runtime.torch_internals import OperatorBase, OpOverloadPacket, is_erased, tree_leaves

_OWN_MODULES = ("torch", "_operator", "builtins", "math")
_IN_PLACE_OPERATORS = {
    f"i{name}": name
    for name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
}
_SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "multiply": "mul",
    "subtract": "sub",
    "maximum": "max",
    "minimum": "min",
    "absolute": "abs",
    "negative": "neg",
    "special_expit": "sigmoid",
    "special_erf": "erf",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "not_equal": "ne",
}


class Site(NamedTuple):
    """A call as explain() shows it: "conv2d + relu", or with the reason why nothing is fused."""

    pattern: str
    reason: str | None = None


def spelling(node: Node) -> str:
    """The name of the method or function, or "" if it is not one of PyTorch's or Python's own."""
    if node.op == "call_method":
        return str(node.target)
    if node.target is torch.ops.aten.alias.default:  # A cache's stand-in makes these.
        return "alias"
    module = getattr(node.target, "__module__", None) or ""
    if node.op == "call_function" and module.split(".")[0] in _OWN_MODULES:
        is_operator = isinstance(node.target, OperatorBase | OpOverloadPacket)
        return "" if is_operator else getattr(node.target, "__name__", "")
    return ""


def operation(node: object) -> str:
    """One name for an operation's method, function, operator and in-place forms."""
    if not isinstance(node, Node) or "out" in node.kwargs or node.meta.get("is_stale"):
        return ""  # No pattern may take it.
    name = spelling(node).strip("_")
    name = _IN_PLACE_OPERATORS.get(name, name)
    return _SYNONYMS.get(name, name)


def is_in_place(node: Node) -> bool:
    """Whether the node overwrites its first argument."""
    name = spelling(node)
    if name.strip("_") in (*_IN_PLACE_OPERATORS, "setitem"):
        return True
    if name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_", "not_"):
        return True
    return bool(argument(node, "inplace"))


def argument(node: Node, name: str) -> Any:
    """One that was given by name, or by position to a function written in Python."""
    code = getattr(node.target, "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    return (dict(zip(names, node.args, strict=False)) | node.kwargs).get(name)


def arguments(node: Node, **defaults: Any) -> list[Any] | None:
    """The arguments in the order of `defaults`, or None if the call has any others."""
    if len(node.args) > len(defaults) or not node.kwargs.keys() <= defaults.keys():
        return None
    return list((defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs).values())


def dropout_arguments(node: Any) -> list[Any] | None:
    """The input, the probability, and whether it drops anything."""
    if operation(node) != "dropout":
        return None
    found = arguments(node, input=None, p=0.5, training=True, inplace=False)
    return found and [found[0], found[1], found[2] and found[1] != 0]


def nodes_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(arguments, found.append)
    return found


def only_reader(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def example(node: object) -> Any:
    """What Dynamo saw at this node: a tensor without data, a symbolic number, or None."""
    return node.meta.get("example_value") if isinstance(node, Node) else None


def is_tensor(node: object) -> TypeGuard[Node]:
    value = example(node)
    return isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested


def bytes_of(node: Node) -> int:
    """Of its largest tensor, at the sizes that Dynamo saw."""
    tensors = (each for each in tree_leaves(example(node)) if isinstance(each, Tensor))
    return max((hint(each.numel()) * each.element_size() for each in tensors), default=0)


def is_state(node: Node) -> bool:
    """Whether it is a parameter or a buffer, which Dynamo names after the way to it."""
    return "_buffers_" in node.name or "_parameters_" in node.name


def is_number(value: object) -> bool:
    return isinstance(value, int | float) or isinstance(
        example(value), torch.SymInt | torch.SymFloat
    )


def same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether that holds for every input, so that no guard is needed."""
    return len(first) == len(second) and all(
        statically_known_true(one == other) for one, other in zip(first, second, strict=True)
    )


def same_shape(first: object, second: object) -> bool:
    return same_sizes(example(first).shape, example(second).shape)


def hint(size: Any) -> int:
    """A size as it was in the call that was captured."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def live_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """Those that are still in the graph when their turn comes."""
    return (node for node in list(nodes) if not is_erased(node))


def between(node: Node, end: Node | None = None) -> Iterator[Node]:
    """From this node to the one before `end`, or to the graph's last."""
    while node is not end and node.op != "root":
        yield node
        node = node.next


def insert(
    before: Node,
    target: str | Callable[..., Any],
    *args: Any,
    like: Node | None = None,
    **kwargs: Any,
) -> Node:
    """Adds a call of a method or function, whose result is described as that of `like`."""
    kind = "call_method" if isinstance(target, str) else "call_function"
    with before.graph.inserting_before(before):
        node = before.graph.create_node(kind, target, args, kwargs)
    if like is not None:
        node.meta = {key: like.meta[key] for key in ("example_value", "memory") if key in like.meta}
    return node


def insert_view(before: Node, method: str, x: Node, *args: Any) -> Node:
    """Adds a view of x, with the example that later passes will read."""
    node = insert(before, method, x, *args, like=x)
    node.meta["example_value"] = getattr(example(x), method)(*args)
    return node


def reroute(node: Node, through: Node) -> None:
    """Makes the node's readers after `through`, which was computed from it, read that instead."""
    node.replace_all_uses_with(through, lambda reader: reader > through)


def replace(nodes: Sequence[Node], by: Node) -> None:
    """Hands the last node's users to `by`, and erases them all."""
    nodes[-1].replace_all_uses_with(by)
    for node in reversed(nodes):
        node.graph.erase_node(node)
