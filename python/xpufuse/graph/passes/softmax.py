"""Joins a softmax to the scales, the mask and the fills before it."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from xpufuse.graph.escapes import needs_gradient
from xpufuse.graph.matching import (
    fits_within,
    is_call,
    is_float,
    is_last_dim,
    keeps_rows,
    nodes_named,
    operands,
    substitute,
    unpack,
    unwidened,
)
from xpufuse.graph.nodes import (
    arguments,
    example,
    is_number,
    is_tensor,
    only_reader,
    operation,
    same_shape,
    same_sizes,
)
from xpufuse.ops.attention.scores import Adjustment, adjusted_softmax

_KINDS = {"mul": "scale", "div": "scale", "add": "mask", "masked_fill": "fill", "where": "fill"}
# Where each has the number that it repeats.
_CONSTANTS = {"tensor": 0, "scalar_tensor": 0, "full": 1, "full_like": 1, "new_full": 2}


def fuse_softmaxes(graph: Graph) -> None:
    for node in nodes_named(graph, "softmax"):
        if (viewed := unwidened(scores_of(node))) is None:
            continue
        is_viewed = (
            viewed.target in ("view", "reshape") and keeps_rows(viewed) and not viewed.kwargs
        )
        x, adjustments = adjusted(viewed.args[0] if is_viewed else viewed, example(node).dtype)
        kinds = dict.fromkeys(_KINDS[each[0]] for each in adjustments)
        # A fill stays a pass of its own, so alone it gains nothing.
        if kinds.keys() - {"fill"}:
            args = x, adjustments, example(node).dtype, viewed.args[1:] if is_viewed else None
            substitute(node, " + ".join([*kinds, "softmax"]), adjusted_softmax, *args)


def scores_of(node: Any) -> Any:
    """The input of a softmax over the last dimension."""
    scores, dim, *_ = unpack(node, "softmax", dim=None, _stacklevel=3, dtype=None)
    return scores if is_last_dim(dim, node) else None


def adjusted(scores: Any, dtype: torch.dtype) -> tuple[Any, tuple[Adjustment, ...]]:
    """The tensor that the scores of a softmax in `dtype` were made from, and how, in order."""
    found: list[Adjustment] = []
    while is_float(scores := unwidened(scores)) and _is_read_once(scores):
        options = (each for each in _ways_to_read(scores, dtype) if _may_precede(each[1], found))
        if (option := next(options, None)) is None:
            break
        scores = option[0]
        found.insert(0, option[1])
    return scores, tuple(found)


def _is_read_once(node: Node) -> bool:
    """Taking its shape does not count."""
    return sum(operation(each) not in ("size", *_CONSTANTS) for each in node.users) == 1


def _ways_to_read(node: Node, dtype: torch.dtype) -> Iterator[tuple[Node, Adjustment]]:
    for x, adjustment in (*_scales(node), *_masks(node), *_fills(node, dtype)):
        if is_float(x) and same_shape(x, node):
            yield x, adjustment


def _scales(node: Node) -> list[tuple[Any, Adjustment]]:
    pairs = [(name, *each) for name in ("mul", "div") for each in operands(node, name)]
    return [(x, (name, by)) for name, x, by in pairs if _is_scalar(by)]


def _is_scalar(value: object) -> bool:
    """Whether the host can read it as a number, with no wait and no gradient lost."""
    if not is_tensor(value):
        return is_number(value)
    is_single = same_sizes([example(value).numel()], [1])
    return is_single and example(value).is_cpu and not needs_gradient(value)


def _masks(node: Node) -> list[tuple[Any, Adjustment]]:
    pairs = [each for each in operands(node, "add") if is_float(each[1])]
    # Of two terms of one shape, the scores are the one that was computed as scores are.
    pairs.sort(key=lambda each: not is_call(unwidened(each[0]), "mul", "div", "matmul", "bmm"))
    return [(x, ("add", mask)) for x, mask in pairs if fits_within(mask, node)]


def _fills(node: Node, dtype: torch.dtype) -> list[tuple[Any, Adjustment]]:
    options = []
    if operation(node) == "masked_fill":
        options = [("masked_fill", *unpack(node, "masked_fill", mask=None, value=None))]
    elif operation(node) == "where":
        names = ("input", "condition") if node.op == "call_method" else ("condition", "input")
        given = arguments(node, **dict.fromkeys(names), other=None) or [None] * 3
        first, condition = given[:2] if node.op == "call_method" else given[1::-1]
        options = [
            ("where", first, condition, given[2]),
            ("masked_fill", given[2], condition, first),
        ]
    # Past this, a fill is an error or an infinity, by how it was given.
    largest = min(torch.finfo(each).max for each in (dtype, example(node).dtype))
    return [
        (x, (name, condition, fill))
        for name, x, condition, value in options
        if is_tensor(condition)
        and example(condition).dtype == torch.bool
        and example(condition).dim() > 0
        and fits_within(condition, node)
        and (fill := _constant(value)) is not None
        and (fill == -math.inf or abs(fill) <= largest)
    ]


def _constant(value: Any) -> float | None:
    """A number, or the one that a new tensor is filled with."""
    if is_float(value) and operation(value) in _CONSTANTS and only_reader(value):
        at, dtype = _CONSTANTS[operation(value)], example(value).dtype
        number = value.args[at] if at < len(value.args) else value.kwargs.get("fill_value")
        is_constant = isinstance(number, int | float) and not needs_gradient(value)
        return torch.tensor(number, dtype=dtype, device="cpu").item() if is_constant else None
    return float(value) if isinstance(value, int | float) else None


def _may_precede(adjustment: Adjustment, later: list[Adjustment]) -> bool:
    """Whether they all still come to one scale, one mask and one fill."""
    kinds = [_KINDS[each[0]] for each in later]
    if (kind := _KINDS[adjustment[0]]) == "scale":
        return True
    if "mask" in kinds:
        return False
    # A larger scale could take a finite mask or fill to infinity.
    scales = (each for each in later if _KINDS[each[0]] == "scale")
    if adjustment[2:] != (-math.inf,) and not all(map(_shrinks, scales)):
        return False
    if kind == "mask" or "fill" not in kinds:
        return True
    return later[0][2:] == adjustment[2:]


def _shrinks(scale: Adjustment) -> bool:
    name, by = scale
    return isinstance(by, int | float) and (by >= 1 if name == "div" else 0 < by <= 1)
