"""Makes inputs of the Python numbers that change between calls, and constants of the others.

Dynamo would trace again for each value of a module's integer, and of a float that an operator takes
as a C++ double. And where two like modules differ in a float, it would hide both from the patterns.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import SymFloat, Tensor

from xpufuse.capture import dynamo
from xpufuse.runtime.torch_internals import (
    is_in_backward,
    qualified_name,
    tree_leaves,
    tree_map_only,
)

# Two values are often one for training and one for validation.
VALUES_OF_AN_INPUT = 3
# A graph may hold for one value alone by chance, as for a rate of zero.
MOST_GRAPHS_FOR_ONE_VALUE = 3

# These take a size, or a constant that Dynamo may fold, from a float.
_SIZED_BY_FLOATS = "interpolate", "upsample", "fractional", "new_", "quantize"


class Numbers:
    """What the traces of one capture have seen. A place is a code object's id and a name in it."""

    def __init__(self) -> None:
        self._values: dict[Hashable, dict[int, set[float]]] = defaultdict(lambda: defaultdict(set))
        self._fixed: dict[Hashable, set[float]] = defaultdict(set)

    def is_input(self, place: Hashable, module: object, value: float) -> bool:
        """Like blocks may share a graph for their floats, but their integers are often sizes."""
        by_module = self._values[place]
        if not is_in_backward():  # A checkpoint must recompute a call as it was made.
            by_module[id(module)].add(value)
        if isinstance(value, float):
            return len(set().union(*by_module.values())) >= VALUES_OF_AN_INPUT
        return self.changes(place)

    def changes(self, place: Hashable) -> bool:
        """Between the calls of one module."""
        return any(len(each) >= VALUES_OF_AN_INPUT for each in self._values[place].values())

    def needs_a_graph_for_each_value(self, place: Hashable, value: float, variable: Any) -> bool:
        """Counts a trace that was to take it as an input."""
        if self.changes(place) and dynamo.is_fixed(variable):
            self._fixed[place].add(value)
            return len(self._fixed[place]) >= MOST_GRAPHS_FOR_ONE_VALUE
        return False


def with_any_floats(target: Any, args: Any, kwargs: Any, run: Callable[[Any, Any], Any]) -> Any:
    """Has `run` find an operator's shapes from its floats' present values, without a guard on them.

    The graph passes on whatever values they have later, as it runs as Python.
    """
    leaves = tree_leaves((args, kwargs))
    tensors = [each for each in leaves if isinstance(each, Tensor)]
    if (
        any(isinstance(each, SymFloat) for each in leaves)
        and tensors
        and all(getattr(each, "constant", None) is None for each in tensors)
        and _ignores_floats(target)
    ):
        args, kwargs = tree_map_only(SymFloat, _present_value, (args, kwargs))
    return run(args, kwargs)


def _ignores_floats(target: Any) -> bool:
    """Whether the shapes of its results cannot depend on them."""
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    is_torchs = isinstance(target, str) or any(
        getattr(each, name, None) is target for each in (torch, torch.nn.functional)
    )
    return is_torchs and not qualified_name(target) and not name.startswith(_SIZED_BY_FLOATS)


def _present_value(number: Any) -> Any:
    if number.node.hint is None:  # It is read from a tensor.
        return number
    # This does get a guard: a dropout of nothing returns its very input.
    return 0.0 if number == 0 else float(number.node.hint)
