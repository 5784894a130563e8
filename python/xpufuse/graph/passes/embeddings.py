"""Finds the lookups in large tables, whose gradients then come from the CPU's pool."""

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph

from xpufuse import functional
from xpufuse.graph.matching import nodes_named, unpack
from xpufuse.graph.nodes import Site, example
from xpufuse.ops.elementwise.embedding import SMALLEST_BYTES

_USUAL = {"max_norm": None, "norm_type": 2.0, "scale_grad_by_freq": False, "sparse": False}


def is_worth_pooling(table: Tensor) -> bool:
    return table.is_cpu and table.numel() * table.element_size() >= SMALLEST_BYTES


def pool_embeddings(graph: Graph) -> None:
    for node in nodes_named(graph, "embedding"):
        x, table, pad, *rest = unpack(node, "embedding", weight=None, padding_idx=None, **_USUAL)
        is_plain = node.target is F.embedding and rest == [*_USUAL.values()]
        if is_plain and example(node).requires_grad and is_worth_pooling(example(table)):
            node.target, node.args, node.kwargs = functional.embedding, (x, table, pad), {}
            node.meta["site"] = Site("embedding")
