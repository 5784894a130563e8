"""Spares the fp32 results that autocast makes only for the next product to round them again."""

import torch
from torch.fx import Graph, Node

from xpufuse.graph.nodes import example, nodes_in, operation
from xpufuse.graph.passes.borrowing import results_of
from xpufuse.runtime.torch_internals import tree_leaves

_PRODUCTS = ("linear", "conv1d", "conv2d", "conv3d", "gated_linear", "gated_mlp", "multi_linear")
_ATTENTION = ("scaled_dot_product_attention", "written_out_attention", "adjusted_attention")
_WITH_DTYPE = ("layer_norm", "rms_norm", "rotary_embedding")


def narrow_results(graph: Graph) -> None:
    for call in graph.nodes:
        if call.meta.get("producer") in _WITH_DTYPE and (result := results_of(call)[0]).users:
            for dtype in (torch.bfloat16, torch.float16):
                if is_only_rounded_to(result, dtype):
                    call.update_kwarg("dtype", dtype)


def is_only_rounded_to(node: Node, dtype: torch.dtype) -> bool:
    """Whether every reader is a product that autocast runs in `dtype`."""
    dtypes = (tree_leaves(example(user))[0].dtype for user in node.users)
    return all(_is_a_factor(node, user) for user in node.users) and set(dtypes) <= {dtype}


def _is_a_factor(node: Node, user: Node) -> bool:
    name = user.meta.get("producer", operation(user))
    factors = 3 if name in _ATTENTION else 1 if name in _PRODUCTS else 0
    return node not in nodes_in((user.args[factors:], user.kwargs))
