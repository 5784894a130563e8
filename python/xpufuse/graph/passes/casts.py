"""Spares the fp32 results that autocast makes only for the next product to round them again."""

import torch
from torch.fx import Graph, Node

from xpufuse.graph.effects import memory, written_after
from xpufuse.graph.escapes import is_exposed, needs_gradient
from xpufuse.graph.matching import is_cast
from xpufuse.graph.nodes import example, live_nodes, nodes_in, only_reader, operation, replace
from xpufuse.graph.passes.borrowing import results_of
from xpufuse.runtime.torch_internals import tree_leaves

_PRODUCTS = ("linear", "conv1d", "conv2d", "conv3d", "gated_linear", "gated_mlp", "multi_linear")
_ATTENTION = ("scaled_dot_product_attention", "written_out_attention", "adjusted_attention")
_WITH_DTYPE = ("layer_norm", "rms_norm", "rotary_embedding")


def drop_widenings(graph: Graph) -> None:
    """PEFT casts a 16-bit input to its adapter's fp32, and autocast casts it straight back."""
    for cast in filter(is_cast, live_nodes(graph.nodes)):
        source, reader = cast.all_input_nodes[0], only_reader(cast)
        dtype = example(source).dtype
        if (
            example(cast).dtype == torch.float32 != dtype
            and operation(reader) == "linear"
            and is_only_rounded_to(cast, dtype)
            and needs_gradient(cast) == needs_gradient(source)
            # The layer will save the source itself, where it saved a copy.
            and not (is_exposed(source) or memory(source) in written_after(cast))
        ):
            replace([cast], source)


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
