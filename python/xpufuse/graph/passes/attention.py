"""Finds attention, called or written out."""

from typing import Any

import torch
from torch.fx import Graph, Node

from xpufuse import functional
from xpufuse.graph.matching import (
    is_call,
    is_cast,
    is_float,
    is_last_dim,
    nodes_named,
    operands,
    source_of,
    substitute,
    uncast,
    unpack,
)
from xpufuse.graph.nodes import (
    arguments,
    dropout_arguments,
    example,
    insert_view,
    only_reader,
    same_sizes,
)
from xpufuse.graph.passes.einsums import spell_as_matmul
from xpufuse.graph.passes.softmax import adjusted, scores_of
from xpufuse.ops.attention.scores import Adjustment, Scores
from xpufuse.ops.attention.written_out import adjusted_attention, written_out_attention
from xpufuse.switches import switches

_NAME = "scaled_dot_product_attention"
_OPTIONS = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None}
_ALL = slice(None)
_ADDING_AN_AXIS = [((_ALL, _ALL, None),), ((_ALL, _ALL, None, _ALL, _ALL),)]


def fuse_attention(graph: Graph) -> None:
    """Runs before softmaxes take their scales and masks."""
    for node in nodes_named(graph, _NAME):
        found = arguments(node, query=None, key=None, value=None, **_OPTIONS, enable_gqa=False)
        if found and all(map(is_float, found[:3])):
            options = dict(zip((*_OPTIONS, "enable_gqa"), found[3:], strict=True))
            _emit(node, functional.scaled_dot_product_attention, found[:3], options)
    # A GPU runs the formula's products on its matrix units. PyTorch's fused kernels would too,
    # but they have no second derivative, and their dropout draws other numbers.
    for node in nodes_named(graph, "softmax"):
        if example(node).is_cpu and scores_of(node):
            _fuse_written_out(node)


def _is_for_our_kernels(node: Node) -> bool:
    return bool(switches.force_kernels if example(node).is_xpu else example(node).is_cpu)


def _emit(end: Node, function: Any, tensors: list[Node], options: dict[str, Any]) -> Node | None:
    query, heads = tensors[0], [*map(unrepeated, tensors[1:])]
    # With grouped heads, PyTorch's choice among its GPU kernels could be another.
    if all(heads) and _is_for_our_kernels(end):
        pattern, grouped = f"repeat + {_NAME}", {**options, "enable_gqa": True}
        agree = same_sizes(*(example(each).shape[:2] for each in heads))
        if agree and (call := substitute(end, pattern, function, query, *heads, **grouped)):
            return call
    return substitute(end, _NAME, function, *tensors, **options)


def unrepeated(node: Any) -> Any:
    """x, if the node repeats each head of x [batch, heads, tokens, features]."""
    x, repeats, dim = unpack(node, "repeat_interleave", repeats=None, dim=None)
    if isinstance(repeats, int):
        return x if example(node).dim() == 4 and is_last_dim(dim, node, 3) else None
    expanded = source_of(node, "reshape")
    widened = source_of(expanded, "expand")
    x = source_of(widened, "getitem", "unsqueeze")
    adding = [(2,)] if is_call(widened, "unsqueeze") else _ADDING_AN_AXIS
    if not is_float(x) or example(x).dim() != 4 or widened.args[1:] not in adding:
        return None
    batch, heads, *rest = example(x).shape
    repeats = example(expanded).shape[2]
    is_by_head = same_sizes(example(expanded).shape, (batch, heads, repeats, *rest))
    is_merged = same_sizes(example(node).shape, (batch, heads * repeats, *rest))
    return x if is_by_head and is_merged else None


def _fuse_written_out(softmax: Node) -> None:
    """dropout(softmax(adjusted(query @ keyᵀ))) @ value"""
    dtype = example(softmax).dtype
    weights: Any = softmax
    while is_cast(reader := only_reader(weights)) or dropout_arguments(reader):
        weights = reader
    if not is_call(reader, "matmul", "bmm", "einsum"):
        return
    spell_as_matmul(reader)
    spell_as_matmul(adjusted(scores_of(softmax), dtype)[0])
    end: Any = only_reader(weights)
    product, adjustments = adjusted(scores_of(softmax), dtype)
    (query, transposed), (weights, value) = _factors(product), _factors(end)
    options: dict[str, Any] = {"dtype": dtype}
    if dropout := dropout_arguments(weights := uncast(weights)):
        weights, options["dropout_p"] = uncast(dropout[0]), dropout[1]
    if weights is not softmax or not all(map(is_float, (query, transposed, value))):
        return
    shapes = [example(each).shape[:-2] for each in (query, transposed, value, end)]
    masks = [example(each[1]) for each in adjustments if each[0] == "add"]
    if not (
        example(product).dtype == example(end).dtype
        and all(each.dtype in (torch.float32, example(end).dtype) and each.dim() for each in masks)
        and all(same_sizes(each, shapes[0]) for each in shapes)
        and len(shapes[0]) > 0
    ):
        return
    key, (function, given) = _transposed(transposed), _call_for(adjustments)
    call = _emit(end, function, [query, key or transposed, value], options | given)
    if call and not key:
        swapped: Any = call.args[1]
        call.update_arg(1, insert_view(call, "transpose", swapped, -2, -1))


def _call_for(adjustments: tuple[Adjustment, ...]) -> tuple[Any, dict[str, Any]]:
    """The simplest function that makes them, and its arguments."""
    scales = adjustments[:-1] if adjustments and adjustments[-1][0] == "add" else adjustments
    if not all(isinstance(each[1], int | float) for each in scales):
        return adjusted_attention, {"adjustments": adjustments}
    scores = Scores.after(adjustments)
    return written_out_attention, {"scale": scores.scale, "attn_mask": scores.mask}


def _factors(node: Any) -> tuple[Any, Any]:
    return next(iter(operands(node, "matmul") + operands(node, "bmm")), (None, None))


def _transposed(node: Node) -> Any:
    """x, if the node swaps its last two dimensions for one reader."""
    x, *dims = unpack(node, "transpose", dim0=None, dim1=None)
    swaps = any(is_last_dim(a, x) and is_last_dim(b, x, 2) for a, b in (dims, dims[::-1]))
    return x if swaps and only_reader(node) else None
