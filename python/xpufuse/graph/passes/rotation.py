"""Finds rotary embeddings, which models always write out."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from xpufuse import functional
from xpufuse.graph.escapes import needs_gradient
from xpufuse.graph.matching import (
    RESHAPES,
    fits_within,
    is_cast,
    is_float,
    nodes_named,
    operands,
    source_of,
    substitute,
    unwidened,
)
from xpufuse.graph.nodes import (
    example,
    insert,
    is_tensor,
    only_reader,
    operation,
    same_shape,
    same_sizes,
)
from xpufuse.graph.passes.halves import features_of, joined, leading_part, whole_of

# x, cos, sin, and whether the pairs are interleaved.
_Rotation = tuple[Node, Node, Node, bool]
_PARTS = torch.real, torch.imag


def fuse_rotations(graph: Graph) -> None:
    for node in nodes_named(graph, "add", "cat", "concat", *RESHAPES):
        rotation = _by_whole_tables(node) or _by_half_tables(node) or _by_complex_table(node)
        if rotation is None or not same_shape(rotation[0], node):
            continue
        x, cos, sin, interleaved = rotation
        ends = [(node, x)]
        while is_cast(user := only_reader(node)):
            ends.append((node := user, x))
        ends += [(user, whole) for user in node.users if (whole := leading_part(user, node, x))]
        options = {"interleaved": interleaved, "rotary_dim": example(x).shape[-1]}
        for end, source in reversed(ends):
            args = "rotary_embedding", functional.rotary_embedding, unwidened(source), cos, sin
            if call := substitute(end, *args, **options, dtype=example(end).dtype):
                if example(cos).is_complex():
                    call.args = call.args[0], *(_part(call, cos, each) for each in _PARTS)
                break


def _by_whole_tables(node: Node) -> _Rotation | None:
    """x · cos + join(-second, first) · sin"""
    for x, cos, rotated, sin in _two_products(node, "add"):
        negated, first, interleaved = joined(rotated)
        second = source_of(negated, "neg")
        if whole_of(first, second, interleaved) is x and _are_tables(x, cos, sin):
            return x, cos, sin, interleaved
    return None


def _by_half_tables(node: Node) -> _Rotation | None:
    """join(first · cos - second · sin, second · cos + first · sin)"""
    difference, total, interleaved = joined(node)
    sums = [(features_of(a), b, features_of(c), d) for a, b, c, d in _two_products(total, "add")]
    for first, cos, second, sin in _two_products(difference, "sub"):
        x = whole_of(first, second, interleaved)
        is_turned = (features_of(second), cos, features_of(first), sin) in sums
        if x and is_turned and _are_tables(first, cos, sin):
            return x, cos, sin, interleaved
    return None


def _by_complex_table(node: Node) -> _Rotation | None:
    """view_as_real(view_as_complex(pairs of x) · table), where the table is both cos and sin."""
    turned = _viewed(source_of(node, *RESHAPES), "view_as_real")
    if operation(turned) != "mul" or len(turned.args) != 2:
        return None
    for numbers, table in (turned.args, turned.args[::-1]):
        pairs = _unchanged(_viewed(numbers, "view_as_complex"))
        x = _unchanged(source_of(pairs, *RESHAPES))
        if (
            is_float(x)
            and is_tensor(table)
            and example(table).dtype == example(numbers).dtype == torch.complex64
            # Our kernel has no gradient for it.
            and not needs_gradient(table)
            and same_sizes(example(x).shape[:-1], example(numbers).shape[:-1])
            and same_sizes(example(table).shape[-1:], example(numbers).shape[-1:])
            and fits_within(table, numbers)
        ):
            return x, table, table, True
    return None


def _viewed(node: Any, name: str) -> Any:
    return node.args[0] if operation(node) == name and node.args else None


def _unchanged(node: Any) -> Any:
    """Passes over the casts and the copies that view_as_complex asks for."""
    source = source_of(node := unwidened(node), "contiguous")
    return _unchanged(source) if source and only_reader(node) else node


def _part(call: Node, table: Node, part: Callable[[Tensor], Tensor]) -> Node:
    """A copy, which is dense as the kernel needs it, and has no pending conjugation."""
    view = insert(call, part, table, like=table)
    view.meta["example_value"] = part(example(table))
    copy = insert(call, "clone", view, memory_format=torch.contiguous_format)
    copy.meta["example_value"] = example(view).new_empty(example(view).shape)
    return copy


def _two_products(node: Node, name: str) -> Iterator[tuple[Any, ...]]:
    """The factors of a · b ± c · d, in each order that means the same."""
    for left, right in operands(node, name):
        for one, other in product(operands(left, "mul"), operands(right, "mul")):
            yield *one, *other


def _are_tables(x: Node, cos: Any, sin: Any) -> bool:
    return (
        is_float(cos)
        and is_float(sin)
        and example(cos).dtype == example(sin).dtype
        and same_shape(cos, sin)
        and same_sizes(example(cos).shape[-1:], example(x).shape[-1:])
        and fits_within(cos, x)
    )
