"""Finds rotary embeddings, which models always write out."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from torch.fx import Graph, Node

from xpufuse import functional
from xpufuse.graph.matching import (
    fits_within,
    is_cast,
    is_float,
    nodes_named,
    operands,
    source_of,
    substitute,
    unwidened,
)
from xpufuse.graph.nodes import example, only_reader, same_shape, same_sizes
from xpufuse.graph.passes.halves import features_of, joined, leading_part, whole_of

# x, cos, sin, and whether the pairs are interleaved.
_Rotation = tuple[Node, Node, Node, bool]


def fuse_rotations(graph: Graph) -> None:
    for node in nodes_named(graph, "add", "cat", "concat", "flatten", "view", "reshape"):
        rotation = _by_whole_tables(node) or _by_half_tables(node)
        if rotation is None or not same_shape(rotation[0], node):
            continue
        x, cos, sin, interleaved = rotation
        ends = [(node, x)]
        while is_cast(user := only_reader(node)):
            ends.append((node := user, x))
        ends += [(user, whole) for user in node.users if (whole := leading_part(user, node, x))]
        options = {"interleaved": interleaved, "rotary_dim": example(x).shape[-1]}
        for end, source in reversed(ends):
            call = functional.rotary_embedding, unwidened(source), cos, sin
            if substitute(end, "rotary_embedding", *call, **options, dtype=example(end).dtype):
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
