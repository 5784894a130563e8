"""Recognises a node as one step of an epilogue. ops/elementwise/steps.py has the steps."""

from torch.fx import Node

from xpufuse.graph.nodes import arguments, dropout_arguments, is_number, is_tensor, operation
from xpufuse.ops.elementwise.steps import MEANINGS, Step

# For a node that changes nothing, such as a division by one.
NOTHING: Step = ()

# Each with its parameters and their defaults.
_UNARY: dict[str, dict[str, float]] = {
    **{name: {} for name, each in MEANINGS.items() if not each.parameters and name != "gelu"},
    "leaky_relu": {"negative_slope": 0.01},
    "elu": {"alpha": 1.0},
    "hardtanh": {"min_val": -1.0, "max_val": 1.0},
}
_ALIASES: dict[str, Step] = {"relu6": ("hardtanh", 0.0, 6.0), "neg": ("mul", -1)}
COMPARISONS = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
# What each becomes when the chain's value is its second operand.
_BINARY = {
    **{name: name for name in ("add", "mul", "max", "min")},
    **{"sub": "rsub", "rsub": "sub", "div": "rdiv"},
    **COMPARISONS,
}


def step_of(node: Node, value: Node) -> Step | None:
    """What `node` does to `value`, if an epilogue can do that."""
    name = operation(node)
    if name in _BINARY:
        return _binary(name, node, value)
    if not node.args or node.args[0] is not value:
        return None
    if name in _UNARY or name in _ALIASES:
        found = arguments(node, input=None, **_UNARY.get(name, {}), inplace=False)
        if found and isinstance(found[-1], bool):
            return _ALIASES.get(name, (name, *found[1:-1]))
    if name == "gelu" and (found := arguments(node, input=None, approximate="none")):
        return ("gelu_tanh" if found[1] == "tanh" else "gelu",)
    if name == "pow" and (found := arguments(node, input=None, exponent=None)):
        return ("pow", found[1]) if is_number(found[1]) else None
    if found := dropout_arguments(node):
        return ("dropout", found[1]) if found[2] else NOTHING
    return None


def _binary(name: str, node: Node, value: Node) -> Step | None:
    found = arguments(node, input=None, other=None)
    if not found:
        return None
    first, second = found
    if first is second:
        return ("square",) if name == "mul" else None
    other = second if first is value else first
    # A number after max or min names a dimension.
    if not (is_tensor(other) or (is_number(other) and name not in ("max", "min"))):
        return None
    if first is not value:
        name = _BINARY[name]
    return NOTHING if name in ("mul", "div") and other == 1 else (name, other)
