"""Reads a formula backwards from its last node, and puts one call in its place."""

from collections.abc import Callable, Iterator
from operator import getitem
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.fx import Graph, Node

from xpufuse.graph.effects import (
    is_observable,
    may_draw,
    memory,
    sets_a_mode,
    writes,
    written_after,
)
from xpufuse.graph.escapes import is_watched
from xpufuse.graph.nodes import (
    Site,
    arguments,
    between,
    example,
    insert,
    is_tensor,
    live_nodes,
    nodes_in,
    operation,
    replace,
    same_sizes,
)
from xpufuse.graph.passes.borrowing import unsaved
from xpufuse.graph.passes.strides import has_unknown_strides
from xpufuse.runtime.eligibility import KERNEL_DTYPES

_CASTS = ("to", "float", "half", "bfloat16", "type", "type_as")
RESHAPES = ("view", "reshape", "flatten", "unflatten", "view_as", "reshape_as")


def nodes_named(graph: Graph, *names: str) -> Iterator[Node]:
    return (node for node in live_nodes(graph.nodes) if is_call(node, *names))


def is_call(node: object, *names: str) -> TypeGuard[Node]:
    return operation(node) in names and is_float(node)


def is_float(node: object) -> TypeGuard[Node]:
    return is_tensor(node) and example(node).dtype in KERNEL_DTYPES


def unpack(node: object, name: str, **defaults: Any) -> list[Any]:
    """The input of such a call, and then these arguments. Of anything else, None for each."""
    found = is_call(node, name) and arguments(node, input=None, **defaults)
    return found or [None] * (1 + len(defaults))


def operands(node: object, name: str) -> list[tuple[Any, Any]]:
    """A binary operation's, in each order that means the same. Of another node, none."""
    first, second = unpack(node, name, other=None)
    orders = [(first, second), (second, first)] if name in ("add", "mul") else [(first, second)]
    return [] if first is None else orders


def source_of(node: object, *names: str) -> Any:
    """The first argument of such a call, whatever its others. Of anything else, None."""
    return next(iter(node.args), None) if is_call(node, *names) else None


def is_cast(node: object) -> TypeGuard[Node]:
    source = source_of(node, *_CASTS)
    return is_float(source) and example(source).device == example(node).device


def uncast(node: Any) -> Any:
    """Passes over roundings within a formula, which a kernel leaves out."""
    return uncast(node.args[0]) if is_cast(node) and not is_watched(node) else node


def unwidened(node: Any) -> Any:
    """Passes over the casts that change no value."""
    if is_cast(node) and example(node).dtype in (torch.float32, example(node.args[0]).dtype):
        return node if is_watched(node) else unwidened(node.args[0])
    return node


def keeps_rows(node: Node) -> bool:
    """Whether it is a reshape that leaves the last dimension as it is."""
    if operation(node) not in RESHAPES or not (node.args and is_tensor(node.args[0])):
        return False
    before, after = example(node.args[0]), example(node)
    return before.dtype == after.dtype and same_sizes(before.shape[-1:], after.shape[-1:])


def is_last_dim(dim: object, node: Node, from_end: int = 1) -> bool:
    if isinstance(dim, tuple | list) and len(dim) == 1:
        dim = dim[0]
    return isinstance(dim, int) and dim in (-from_end, example(node).dim() - from_end)


def fits_within(node: Node, whole: Node) -> bool:
    """Whether it broadcasts to the shape of `whole`."""
    part, full = example(node), example(whole)
    pairs = zip(reversed(part.shape), reversed(full.shape), strict=False)
    fits = all(same_sizes([size], [1]) or same_sizes([size], [bound]) for size, bound in pairs)
    return fits and part.dim() <= full.dim() and part.device == full.device


def substitute(
    end: Node, pattern: str, function: Callable[..., Any], *args: Any, **options: Any
) -> Node | None:
    """Makes this call in place of all that leads from its arguments to `end`, if that is safe."""
    sources = nodes_in((args, options))
    parts = ancestors(end, sources)
    span = [*between(min(parts), end), end]
    spared = {end}
    for node in reversed(span):
        if (node in parts or _reads_sizes(node)) and node not in sources:
            spared |= {node} if node.users.keys() <= spared else set()

    read = {memory(each) for each in (*parts, *sources)}
    kept = {memory(each) for each in (*sources, end)}
    passed = [each for each in span if each not in parts]
    draws = (part for part in parts if may_draw(part))
    if (
        any(map(is_observable, parts))
        or has_unknown_strides(end)
        or not all(map(_may_stay, parts - spared))
        or any(sets_a_mode(each) or writes(each) & read for each in passed)
        or any(may_draw(each) for draw in draws for each in passed if each > draw)
        # Our backward pass may read what PyTorch's has no need of.
        or (example(end).requires_grad and kept & written_after(end))
    ):
        return None
    call = insert(end, function, *args, like=end, **options)
    describe(call, pattern)
    call.meta["unsaved"] = unsaved(sources, parts)
    replace([each for each in span if each in spared], call)
    return call


def describe(call: Node, pattern: str) -> None:
    """Marks one of our calls, for the later passes and for explain()."""
    name = getattr(call.target, "__name__", "")
    call.meta |= {"producer": name, "steps": [], "site": Site(pattern)}


def result_of(call: Node, index: int, like: Node) -> Node:
    """One of a call's several results, which stands for `like`."""
    return insert(call.next, getitem, call, index, like=like)


def ancestors(end: Node, sources: list[Node]) -> set[Node]:
    """The tensors on the way from the sources to `end`, with that."""
    found, waiting = set(), [end]
    while waiting:
        if (node := waiting.pop()) in found or node in sources or not _holds_tensors(node):
            continue
        found.add(node)
        # The other argument of such a call gives only its dtype or shape.
        is_like = operation(node) in (*_CASTS, *RESHAPES)
        waiting += node.all_input_nodes[: 1 if is_like else None]
    return found


def _holds_tensors(node: Node) -> bool:
    value = example(node)
    return isinstance(value[0] if isinstance(value, tuple | list) and value else value, Tensor)


def _reads_sizes(node: Node) -> bool:
    names = ("size", "getitem", "floordiv", "mul", "add", "sub")
    return operation(node) in names and not _holds_tensors(node)


def _may_stay(node: Node) -> bool:
    """For its other readers, with no work done twice, and no gradient that would lack a part."""
    is_cheap = is_cast(node) or memory(node) in map(memory, node.all_input_nodes)
    return is_cheap and not writes(node) and not is_watched(node)
