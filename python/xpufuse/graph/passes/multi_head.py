"""nn.MultiheadAttention is a single node in a graph, with its parts out of sight."""

import types
from typing import Any

import torch.nn.functional as F
from torch.fx import Graph

from xpufuse import functional
from xpufuse.graph.nodes import Site

_CALLERS_OF_LINEAR = ("multi_head_attention_forward", "_in_projection", "_in_projection_packed")


def _with_our_operators() -> Any:
    """PyTorch's own code, in a copy of its namespace."""
    ours = {
        "linear": functional.linear,
        "scaled_dot_product_attention": functional.scaled_dot_product_attention,
    }
    names: dict[str, Any] = {**vars(F), **ours, "__name__": __name__}
    for name in _CALLERS_OF_LINEAR:
        original = names[name]
        names[name] = types.FunctionType(original.__code__, names, name, original.__defaults__)
    return names[_CALLERS_OF_LINEAR[0]]


multi_head_attention_forward = _with_our_operators()


def open_multi_head_attention(graph: Graph) -> None:
    for node in graph.nodes:
        if node.target is F.multi_head_attention_forward:
            node.target = multi_head_attention_forward
            node.meta["site"] = Site("multi_head_attention", "our operators run one by one in it")
