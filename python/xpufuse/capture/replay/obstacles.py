"""Why a graph, or one of its nodes, cannot be part of a device graph."""

import torch
from torch import Tensor
from torch.fx import Graph, Node

from xpufuse.capture.replay.quantized import is_quantized_weight, reads_only_the_parts
from xpufuse.graph import schemas
from xpufuse.graph.effects import WATCH_GRADIENTS, sets_a_mode
from xpufuse.graph.nodes import example, spelling
from xpufuse.graph.settings import Settings
from xpufuse.runtime.torch_internals import tree_leaves

# A replay hands on copies, in which these would find other memory around a value.
_READ_LAYOUT = ("as_strided", "storage_offset", "data_ptr", "untyped_storage", "_base", "set_")
# These wait for the device, or send it numbers from the host.
_USE_THE_HOST = {
    *("item", "tolist", "tensor", "as_tensor", "asarray", "new_tensor", "nonzero", "equal"),
    *("one_hot", "multinomial", "repeat_interleave", "bincount", "ctc_loss", "histc", "quantile"),
    *("inverse", "cholesky", "svd", "det", "logdet", "slogdet", "qr", "pinverse", "matrix_exp"),
}
_PLAIN_LINALG = ("linalg_norm", "linalg_vector_norm", "linalg_cross", "linalg_vecdot")


def why_not_graph(graph: Graph, settings: Settings) -> str | None:
    if settings.step_in_backward:
        return "step_in_backward takes the optimizer's settings from the host"
    for node in graph.nodes:
        name = str(node.args[1]) if node.target is getattr else spelling(node)
        if name.startswith(_READ_LAYOUT) or schemas.changes_metadata(name):
            return f"{name} reads or changes where a tensor lies"
    return None


def why_not_node(node: Node, device: torch.device) -> str | None:
    name = node.meta.get("producer") or spelling(node)
    sources = node.all_input_nodes
    if reads_only_the_parts(node):
        sources = [each for each in sources if not is_quantized_weight(each)]
    for value in tree_leaves([example(each) for each in (node, *sources)]):
        if isinstance(value, Tensor) and (reason := _why_not_tensor(value, device)):
            return reason
    if "cross_entropy" in name and "producer" in node.meta:
        return "the host checks the labels"
    if name in (*WATCH_GRADIENTS, "apply") or not (name or _is_our_layout(node)):
        return "it runs code that is not PyTorch's own"
    # A view or a new layout that a pass added is a method, and has no example either.
    if sets_a_mode(node) and node.op == "call_function":
        return "it changes a setting"
    is_solver = name.startswith("linalg_") and name not in _PLAIN_LINALG
    if is_solver or name in _USE_THE_HOST or _indexes_from_the_host(node):
        return "it waits for the device, or sends it numbers"
    return None


def _why_not_tensor(value: Tensor, device: torch.device) -> str | None:
    if value.device != device:
        return f"it has a tensor on {value.device}"
    if value.layout != torch.strided or value.is_nested or hasattr(value, "__tensor_flatten__"):
        return "it has a sparse tensor or a tensor subclass"
    return None


def _is_our_layout(node: Node) -> bool:
    return getattr(node.target, "__module__", "").startswith("xpufuse.graph.")


def _indexes_from_the_host(node: Node) -> bool:
    """With a list, which is sent to the device, or with a mask, whose count is read back."""
    if spelling(node).strip("_") not in ("getitem", "setitem"):
        return False
    index = node.args[1]
    return any(
        isinstance(each, list) or getattr(example(each), "dtype", None) == torch.bool
        for each in (index if isinstance(index, tuple) else (index,))
    )
