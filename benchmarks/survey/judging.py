"""Holds the steps of a phase to the accuracy rule."""

from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.survey.trial import Step, Tensors
from xpufuse.testing.conformance.check import require
from xpufuse.testing.conformance.tolerance import require_accurate, require_identical

# Beyond this error in stock's own outputs, the fp64 pass has computed something else.
MOST_STOCK_ERROR = {torch.float32: 1e-4, torch.bfloat16: 0.15}
# A gradient this much smaller than the model's largest is zero but for fp64's rounding.
VANISHING = 1e-10


def differences(steps: Sequence[Step], dtype: torch.dtype, floor: float) -> list[str]:
    """The L2 errors are those of all the steps together, and the elements are the first one's."""
    for step in steps:
        if odd := step.ours.keys() ^ step.stock.keys():
            return [f"only one side has {', '.join(sorted(odd))}"]
    found = []
    for names in _groups(steps[0].stock, steps[0].exact):
        try:
            _judge(names, steps, dtype, floor)
        except AssertionError as error:
            found.append(str(error))
    return found


def _groups(stock: Tensors, exact: Tensors) -> list[list[str]]:
    """A bias before a softmax or a norm has no gradient, and so no relative error. It is judged
    as a part of its layer's weight."""
    sizes = {name: exact[name].norm() for name in stock if name.endswith(".grad")}
    least = VANISHING * max(sizes.values(), default=0)
    groups = {name: [name] for name in stock}
    for name, size in sizes.items():
        weight = name.removesuffix("bias.grad") + "weight.grad"
        if size < least and weight in groups:
            groups[weight] += groups.pop(name)
    return list(groups.values())


def _judge(names: list[str], steps: Sequence[Step], dtype: torch.dtype, floor: float) -> None:
    name = " with ".join(names)
    first, *others = threes = [
        tuple(_joined(side, names) for side in (step.ours, step.stock, step.exact))
        for step in steps
    ]
    if not first[1].is_floating_point():
        for ours, stock, _ in threes:
            require_identical(name, ours, stock)
        return
    require_accurate(name, *first, floor, others)
    if name.startswith("output"):
        _, stock, exact = first
        error = float((stock - exact).norm() / exact.norm())
        require(
            error <= MOST_STOCK_ERROR[dtype],
            f"{name}: PyTorch's own error is {error:.3g}, so it sets no bar",
        )


def _joined(results: Tensors, names: list[str]) -> Tensor:
    if len(names) == 1:
        return results[names[0]]
    return torch.cat([results[name].flatten() for name in names])
