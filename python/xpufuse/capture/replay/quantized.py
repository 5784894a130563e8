"""A quantized weight has no memory of its own, so a segment pins the tensors inside it."""

from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from xpufuse.graph.nodes import example
from xpufuse.ops.quantized.forms import FORMS
from xpufuse.ops.quantized.linear import Quantized

_PRODUCTS = {each.__name__ for each in FORMS}  # type: ignore[attr-defined]


def is_quantized_weight(node: Node) -> bool:
    return node.op == "placeholder" and isinstance(example(node), Quantized)


def reads_only_the_parts(node: Node) -> bool:
    """As our products do. PyTorch's operators would get a dequantized copy."""
    return node.meta.get("producer") in _PRODUCTS


def pass_in_parts(weight: Node, inner: Graph) -> tuple[list[Any], Node]:
    """The segment's arguments for it, and the node of `inner` that puts them together again.

    The first is the weight in a tuple, where no recording takes it for an input.
    """
    names, _ = example(weight).__tensor_flatten__()
    arguments = [(weight,), *(weight.graph.call_function(getattr, (weight, x)) for x in names)]
    inputs = [inner.placeholder(f"{weight.name}_{each}") for each in ("whole", *names)]
    return arguments, inner.call_function(_with_parts, tuple(inputs))


def _with_parts(whole: tuple[Any], *parts: Tensor) -> Any:
    """While it is recorded, the parts are stand-ins."""
    (weight,) = whole
    if parts[0] is weight.codes:
        return weight
    names, facts = weight.__tensor_flatten__()
    return weight.__tensor_unflatten__(dict(zip(names, parts, strict=True)), facts)
