"""Recognises the ways to cut a tensor's last dimension in two, and to join it again."""

from typing import Any

from torch.fx import Node

from xpufuse.graph.matching import is_call, is_float, is_last_dim, source_of
from xpufuse.graph.nodes import arguments, example, operation, same_sizes


def whole_of(first: object, second: object, interleaved: bool = False) -> Any:
    """The tensor whose halves these are, or None."""
    x, _ = features_of(first)
    if x is None or (width := example(x).shape[-1]) % 2:
        return None
    halves = [(x, range(0, width // 2)), (x, range(width // 2, width))]
    pairs = [(x, range(0, width, 2)), (x, range(1, width, 2))]
    taken = [features_of(first), features_of(second)]
    return x if taken == (pairs if interleaved else halves) else None


def joined(node: Any) -> tuple[Any, Any, bool]:
    """The two tensors that the node joins, or None for each, and whether it interleaves them."""
    stack = source_of(node, "flatten", "view", "reshape")
    join, names = (stack, ["stack"]) if stack else (node, ["cat", "concat"])
    match is_call(join, *names) and arguments(join, tensors=None, dim=0):
        case [first, second], dim if is_float(first) and is_float(second):
            keeps_rows = same_sizes(example(node).shape[:-1], example(first).shape[:-1])
            if keeps_rows and is_last_dim(dim, join):
                return first, second, join is stack
    return None, None, False


def leading_part(join: Node, changed: Node, part: Node) -> Node | None:
    """x, if `part` is its first features, and `join` puts `changed` before the rest of them."""
    (first, rest, interleaved), (x, taken) = joined(join), features_of(part)
    if first is not changed or interleaved or x is None or taken != range(len(taken)):
        return None
    return x if features_of(rest) == (x, range(len(taken), example(x).shape[-1])) else None


def features_of(node: Any) -> tuple[Node | None, range]:
    """The tensor and the positions, if the node takes some of its last dimension."""
    source, taken = source_of(node, "getitem"), None
    if is_float(x := source):
        taken = _last_slice(node.args[1], example(x).dim())
    elif (x := _split_tensor(source)) and isinstance(index := node.args[1], int):
        sizes = [each.shape[-1] for each in example(source)]
        taken = slice(sum(sizes[:index]), sum(sizes[:index]) + sizes[index])
    if taken and example(x).dim() and isinstance(width := example(x).shape[-1], int):
        return x, range(width)[taken]
    return None, range(0)


def _split_tensor(node: Node) -> Any:
    if operation(node) not in ("chunk", "split"):
        return None
    sizes = {"chunks": None} if operation(node) == "chunk" else {"split_size": None}
    found = arguments(node, input=None, **sizes, dim=0)
    return found[0] if found and is_float(found[0]) and is_last_dim(found[2], found[0]) else None


def _last_slice(index: Any, dims: int) -> slice | None:
    if not isinstance(index, tuple) or not index or not isinstance(last := index[-1], slice):
        return None
    leading = index[:-1]
    if not all(each is Ellipsis or each == slice(None) for each in leading):
        return None
    are_numbers = all(isinstance(each, int | None) for each in (last.start, last.stop, last.step))
    return last if are_numbers and (Ellipsis in leading or len(index) == dims) else None
