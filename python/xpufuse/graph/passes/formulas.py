"""Finds activations that a model writes out by hand, such as x · tanh(softplus(x)).

A formula is known by its values, so it may be arranged in any way. Only smooth operations are
followed, and two smooth functions that agree at all the probes agree everywhere.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from xpufuse.graph.effects import is_observable, memory, why_not_delay, written_after
from xpufuse.graph.escapes import is_exposed, needs_gradient
from xpufuse.graph.matching import ancestors
from xpufuse.graph.nodes import example, insert, is_tensor, live_nodes, operation, replace
from xpufuse.graph.passes.borrowing import unsaved
from xpufuse.graph.passes.casts import is_only_rounded_to

_CURVES = {"tanh", "erf", "sigmoid", "softplus", "exp", "log", "log1p"}
_SMOOTH = {"add", "sub", "rsub", "mul", "div", "neg", "pow", "square", "reciprocal", *_CURVES}
_KNOWN: list[tuple[Callable[..., Tensor], dict[str, Any]]] = [
    (F.gelu, {}),
    (F.gelu, {"approximate": "tanh"}),
    (F.silu, {}),
    (F.mish, {}),
]
# fp32's own rounding. It admits a constant that was written with eight digits, such as sqrt(2/pi).
_TOLERANCE = 6e-8


def replace_formulas(graph: Graph) -> None:
    for x in live_nodes(graph.nodes):
        if is_tensor(x) and example(x).is_floating_point():
            while _replace_one(x):
                pass


def _replace_one(x: Node) -> bool:
    formula = _smooth_functions_of(x)
    if not any(operation(node) in _CURVES for node in formula):
        return False
    probes = torch.linspace(-3.5, 3.6, 64, dtype=torch.float64, device="cpu").sinh()
    values = {x: probes}
    for end in formula:
        values[end] = _evaluate(end, values)
        for function, options in _KNOWN:
            error = (values[end] - function(probes, **options)).abs()
            if not (error <= _TOLERANCE * probes.abs()).all():
                continue
            parts = sorted(ancestors(end, [x]).intersection(formula))
            if _may_replace(x, parts):
                replace(parts, _activation(x, end, function, options))
                return True
    return False


def _may_replace(x: Node, parts: list[Node]) -> bool:
    *inner, end = parts
    is_shared = any(user not in parts for node in inner for user in node.users)
    # The activation saves x for backward, which the formula may not have done.
    may_change = needs_gradient(x) and (is_exposed(x) or memory(x) in written_after(end))
    return not (is_shared or why_not_delay(parts, end) or (may_change and unsaved([x], parts)))


def _activation(x: Node, end: Node, function: Callable[..., Tensor], options: Any) -> Node:
    """Autocast may have widened the formula. It stays wide unless a product rounds it anyway."""
    narrow, wide = example(x).dtype, example(end).dtype
    if narrow != wide and not is_only_rounded_to(end, narrow):
        x = insert(end, "to", x, wide, like=end)
    activation = insert(end, function, x, like=end, **options)
    if example(x).dtype != wide:
        activation.meta["example_value"] = example(end).to(narrow)
    return activation


def _smooth_functions_of(x: Node) -> list[Node]:
    """The nodes that depend on x alone, each after its inputs."""
    known = [x]
    for node in known:
        known += [
            user
            for user in node.users
            if user not in known
            and operation(user) in _SMOOTH
            and user.kwargs.keys() <= {"beta", "threshold", "alpha"}
            and not is_observable(user)
            and all(each in known or _is_constant(each) for each in user.all_input_nodes)
        ]
    return known[1:]


def _is_constant(node: Node) -> bool:
    """Such as torch.sqrt(torch.tensor(2 / pi))."""
    if not is_tensor(node) or example(node).dim() > 0 or len(node.users) > 1:
        return False
    if operation(node) == "tensor":
        return isinstance(next(iter(node.args), None), float) and node.kwargs.keys() <= {"device"}
    inputs = node.all_input_nodes
    return operation(node) in (*_SMOOTH, "sqrt") and all(map(_is_constant, inputs))


def _evaluate(node: Node, values: dict[Node, Tensor]) -> Tensor:
    if node in values:
        return values[node].clone()
    if operation(node) == "tensor":
        return torch.tensor(node.args[0], dtype=torch.float64, device="cpu")
    args: Any = map_arg(node.args, lambda each: _evaluate(each, values))
    target: Any = node.target
    function = getattr(Tensor, target) if isinstance(target, str) else target
    result: Tensor = function(*args, **node.kwargs)
    return result
