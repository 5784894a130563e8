"""Joins a softmax to the scale and the mask before it."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from xpufuse import functional
from xpufuse.graph.matching import (
    fits_within,
    is_float,
    is_last_dim,
    keeps_rows,
    nodes_named,
    operands,
    substitute,
    unpack,
    unwidened,
)
from xpufuse.graph.nodes import example, only_reader, same_shape


def fuse_softmaxes(graph: Graph) -> None:
    for node in nodes_named(graph, "softmax"):
        if (viewed := unwidened(scores_of(node))) is None:
            continue
        scores = viewed.args[0] if keeps_rows(viewed) and only_reader(viewed) else viewed
        x, options = _scaled(scores)
        for term, mask in [] if options else operands(scores, "add"):
            is_mask = is_float(mask) and is_float(term) and fits_within(mask, scores)
            if is_mask and same_shape(term, scores) and (not options or _scaled(term)[1]):
                x, options = _scaled(term)
                options["mask"] = mask
        if not options or not is_float(x):
            continue
        pattern = " + ".join([*options, "softmax"])
        options["dtype"] = example(node).dtype
        if scores is viewed:
            substitute(node, pattern, functional.softmax, x, -1, **options)
        elif viewed.target in ("view", "reshape") and not viewed.kwargs:
            substitute(node, pattern, viewed_softmax, x, viewed.args[1:], **options)


def scores_of(node: Any) -> Any:
    """The input of a softmax over the last dimension."""
    scores, dim, *_ = unpack(node, "softmax", dim=None, _stacklevel=3, dtype=None)
    return scores if is_last_dim(dim, node) else None


def viewed_softmax(x: Tensor, sizes: tuple[int, ...], dtype: torch.dtype, **options: Any) -> Tensor:
    return functional.softmax(x, -1, dtype, **options).reshape(*sizes)


def _scaled(node: Node) -> tuple[Node, dict[str, Any]]:
    x, divisor = unpack(node, "div", other=None)
    inverse = [(x, 1 / divisor)] if isinstance(divisor, int | float) and divisor else []
    for x, scale in operands(node, "mul") + inverse:
        if isinstance(scale, int | float) and only_reader(node):
            return x, {"scale": float(scale)}
    return node, {}
