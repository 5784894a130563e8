"""Spells an einsum as the matmul that it is, so that a pattern needs to know only that."""

import string
from typing import Any

from torch.fx import Node

from xpufuse.graph.matching import is_call, is_float
from xpufuse.graph.nodes import example, insert, insert_view, replace, same_sizes
from xpufuse.graph.passes.strides import is_in_order


def spell_as_matmul(node: object) -> None:
    """If it is a product of two batches of matrices, whose result would keep its strides."""
    if not is_call(node, "einsum") or node.kwargs or not isinstance(node.args[0], str):
        return
    factors: Any = node.args[1] if len(node.args) == 2 else node.args[1:]
    if (
        not isinstance(factors, tuple | list)
        or len(factors) != 2
        or not all(map(is_float, factors))
    ):
        return
    if (terms := _terms(node.args[0], example(node).dim())) is None:
        return
    if any(example(each).dim() != len(term) for each, term in zip(factors, terms, strict=False)):
        return
    out, pairs = terms[2], [*zip(factors, terms[:2], strict=True)]
    for (left, one), (right, other) in (pairs, pairs[::-1]):
        batch = "".join(each for each in out if each in one and each in other)
        rows, summed, columns = ({*a} - {*b} for a, b in ((one, other), (one, out), (other, one)))
        if not (batch and len(rows) == len(summed) == len(columns) == 1):
            return
        (row,), (inner,), (column,) = rows, summed, columns
        wanted = batch + row + inner, batch + inner + column, batch + row + column
        if [*map(sorted, wanted)] != [*map(sorted, (one, other, out))]:
            return
        orders = [
            [*map(had.index, new)] for had, new in zip((one, other, out), wanted, strict=True)
        ]
        a, b, c = (example(x).permute(dims) for x, dims in zip((left, right, node), orders))  # noqa: B905
        # An einsum also broadcasts what it sums over.
        if is_in_order(c) and same_sizes(a.shape[:-2] + a.shape[-1:], b.shape[:-1]):
            operands = _permuted(left, orders[0], node), _permuted(right, orders[1], node)
            product = insert(node, "matmul", *operands, like=node)
            product.meta["example_value"] = c
            result = _permuted(product, [*map(wanted[2].index, out)], node)
            result.meta["example_value"] = example(node)
            replace([node], result)
            return


def _terms(equation: str, dims: int) -> list[str] | None:
    """The letters of both factors and of the result, which here all have `dims` dimensions."""
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    spare = "".join(each for each in string.ascii_letters if each not in equation)
    count = dims - len(terms[-1].replace("...", ""))
    terms = [each.replace("...", spare[:count]) for each in terms]
    return terms if len(terms) == 3 and all(len({*each}) == len(each) for each in terms) else None


def _permuted(x: Node, dims: list[int], before: Node) -> Node:
    return x if dims == sorted(dims) else insert_view(before, "permute", x, *dims)
