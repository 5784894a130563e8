"""Finds attention, called or written out."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from xpufuse import functional
from xpufuse.graph.matching import (
    is_call,
    is_float,
    is_last_dim,
    nodes_named,
    operands,
    source_of,
    substitute,
    uncast,
    unpack,
    unwidened,
)
from xpufuse.graph.nodes import arguments, dropout_arguments, example, same_sizes
from xpufuse.graph.passes.softmax import scores_of
from xpufuse.runtime.autocast import autocast, autocast_dtype
from xpufuse.switches import switches

_NAME = "scaled_dot_product_attention"
_OPTIONS = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None}
_ALL = slice(None)
_ADDING_AN_AXIS = [((_ALL, _ALL, None),), ((_ALL, _ALL, None, _ALL, _ALL),)]


def fuse_attention(graph: Graph) -> None:
    """Runs after softmaxes have taken their scales and masks."""
    for node in nodes_named(graph, _NAME):
        found = arguments(node, query=None, key=None, value=None, **_OPTIONS, enable_gqa=False)
        if found and all(map(is_float, found[:3])):
            options = dict(zip((*_OPTIONS, "enable_gqa"), found[3:], strict=True))
            _emit(node, functional.scaled_dot_product_attention, found[:3], options)
    for node in nodes_named(graph, "matmul", "bmm"):
        # A GPU runs the formula's products on its matrix units. PyTorch's fused kernels would too,
        # but they have no second derivative.
        if _is_for_our_kernels(node) and (written := _written_out(node)):
            _emit(node, written_out_attention, *written)


def written_out_attention(*tensors: Any, **options: Any) -> Tensor:
    """Where our kernels decline, this has a second derivative, as the model's formula had."""
    # Autocast rounds the formula's factors, but not its mask.
    if dtype := autocast_dtype(tensors[0]):
        tensors = tuple(autocast(each, dtype) for each in tensors)
    with sdpa_kernel(SDPBackend.MATH), torch.autocast(tensors[0].device.type, enabled=False):
        return functional.scaled_dot_product_attention(*tensors, **options)


def _is_for_our_kernels(node: Node) -> bool:
    return bool(switches.force_kernels if example(node).is_xpu else example(node).is_cpu)


def _emit(end: Node, function: Any, tensors: list[Node], options: dict[str, Any]) -> None:
    query, heads = tensors[0], [*map(unrepeated, tensors[1:])]
    # With grouped heads, PyTorch's choice among its GPU kernels could be another.
    if all(heads) and _is_for_our_kernels(end):
        grouped = {**options, "enable_gqa": True}
        agree = same_sizes(*(example(each).shape[:2] for each in heads))
        if agree and substitute(end, f"repeat + {_NAME}", function, query, *heads, **grouped):
            return
    substitute(end, _NAME, function, *tensors, **options)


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


def _written_out(node: Node) -> tuple[list[Node], dict[str, Any]] | None:
    """dropout(softmax(query @ keyᵀ · scale + mask)) @ value"""
    weights, value = _factors(node)
    weights = uncast(weights)
    options: dict[str, Any] = {"scale": 1.0}
    if dropout := dropout_arguments(weights):
        if not example(node).is_cpu:  # There the draws depend on the weights' dtype.
            return None
        weights, options["dropout_p"] = uncast(dropout[0]), dropout[1]
    if isinstance(weights, Node) and weights.target is functional.softmax:
        scores, given = weights.args[0], weights.kwargs
        options |= {"scale": given.get("scale", 1.0), "attn_mask": given.get("mask")}
    else:
        scores = scores_of(weights)
    query, transposed = _factors(unwidened(scores))
    key = _transposed(transposed)
    if not all(map(is_float, (query, key, value))):
        return None
    shapes = [example(each).shape[:-2] for each in (query, key, value, node)]
    dtype, mask = example(node).dtype, example(options.get("attn_mask"))
    fits = example(unwidened(scores)).dtype == dtype and (
        mask is None or (mask.dtype in (torch.float32, dtype) and mask.dim() > 1)
    )
    are_alike = all(same_sizes(each, shapes[0]) for each in shapes) and len(shapes[0]) > 0
    return ([query, key, value], options) if fits and are_alike else None


def _factors(node: Any) -> tuple[Any, Any]:
    return next(iter(operands(node, "matmul") + operands(node, "bmm")), (None, None))


def _transposed(node: Any) -> Any:
    x, *dims = unpack(node, "transpose", dim0=None, dim1=None)
    swaps = any(is_last_dim(a, x) and is_last_dim(b, x, 2) for a, b in (dims, dims[::-1]))
    return x if swaps else None
