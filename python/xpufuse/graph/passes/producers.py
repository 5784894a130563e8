"""Recognises the calls that can start a chain, and says how to make each through our operators."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import Node

from xpufuse import functional
from xpufuse.graph.effects import why_not_delay
from xpufuse.graph.escapes import is_watched
from xpufuse.graph.matching import keeps_rows
from xpufuse.graph.nodes import (
    arguments,
    example,
    insert_view,
    is_in_place,
    is_tensor,
    only_reader,
    operation,
    same_sizes,
)

CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
_AFFINE = {"weight": None, "bias": None}
_STATISTICS = {"running_mean": None, "running_var": None}
# What each takes after its input.
PARAMETERS: dict[str, dict[str, Any]] = {
    "linear": _AFFINE,
    **{name: dict(_AFFINE, stride=1, padding=0, dilation=1, groups=1) for name in CONVOLUTIONS},
    "group_norm": dict(num_groups=None, **_AFFINE, eps=1e-5),
    "batch_norm": dict(_STATISTICS, **_AFFINE, training=False, momentum=0.1, eps=1e-5),
    "addmm": dict(mat1=None, mat2=None),
    **{name: dict(other=None) for name in ("matmul", "mm", "bmm")},
}


@dataclass
class Producer:
    function: Callable[..., Tensor]
    args: list[Any]
    # What the call stands for, in the graph's order.
    nodes: list[Node]
    options: dict[str, Any] = field(default_factory=dict)
    # For explain(): what has been folded in so far, and why the rest was not.
    folded: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.function.__name__


def producer_of(node: Node) -> Producer | None:
    """The node's operation is one of PARAMETERS."""
    name = operation(node)
    args = arguments(node, input=None, **PARAMETERS[name])
    if not args or not is_tensor(node) or is_in_place(node):
        return None
    if name not in ("addmm", "matmul", "mm", "bmm"):
        return Producer(getattr(functional, name), args, [node])
    bias, left, right = args if name == "addmm" else (None, *args)
    if not (is_tensor(left) and is_tensor(right)):
        return None
    if example(right).dim() != 2:
        return Producer(functional.matmul, [left, right], [node])
    weight = insert_view(node, "t", right)
    return _without_flattening(Producer(functional.linear, [left, weight, bias], [node]))


def _without_flattening(linear: Producer) -> Producer:
    """addmm takes matrices, so a model flattens the batch before it and restores it after."""
    (rows, _, bias), (product,) = linear.args, linear.nodes
    if (
        (restored := only_reader(product))
        and all(operation(each) in ("view", "reshape", "flatten") for each in (rows, restored))
        and keeps_rows(rows)
        and not is_watched(rows)
        and not (is_tensor(bias) and example(bias).dim() > 1)
        and same_sizes(example(rows.args[0]).shape[:-1], example(restored).shape[:-1])
        and example(product).dtype == example(restored).dtype
        and not why_not_delay([rows, product], restored)
    ):
        linear.args[0] = rows.args[0]
        linear.nodes = [rows, product, restored] if only_reader(rows) else [product, restored]
    return linear
