"""Holds the steps of a phase to the accuracy rule."""

from collections.abc import Sequence

import torch
from torch import Tensor

from benchmarks.survey.trial import Step, Trial
from xpufuse.testing.conformance.check import require
from xpufuse.testing.conformance.tolerance import Three, require_accurate, require_identical

# Beyond this error in stock's own outputs, the fp64 pass has computed something else.
MOST_STOCK_ERROR = {torch.float32: 1e-4, torch.bfloat16: 0.15}
# A gradient that is this much smaller than its neighbours is zero but for fp64's rounding.
VANISHING = 1e-9


def differences(steps: Sequence[Step], trial: Trial) -> list[str]:
    """The L2 errors are those of all the steps together, and the elements are the first one's."""
    for step in steps:
        if odd := step.ours.keys() ^ step.stock.keys():
            return [f"only one side has {', '.join(sorted(odd))}"]
    found = []
    for name in steps[0].stock:
        try:
            _judge(name, [_three(name, step) for step in steps], trial)
        except AssertionError as error:
            found.append(str(error))
    return found


def _three(name: str, step: Step) -> Three:
    """A bias before a softmax or a norm has no gradient, and so no relative error. A typical
    element of its weight's gradient is added on every side, to give it one."""
    ours, stock, exact = step.ours[name], step.stock[name], step.exact[name]
    if name.endswith("bias.grad"):
        weight = step.exact.get(name.removesuffix("bias.grad") + "weight.grad", exact)
        typical = weight.square().mean().sqrt()
        if exact.abs().max() < VANISHING * typical:
            return ours.double() + typical, stock.double() + typical, exact + typical
    return ours, stock, exact


def _with_even_rows(ours: Tensor, stock: Tensor, exact: Tensor) -> Three:
    """The rule expects noise of one size in every element. But a token's gradient, and its noise,
    may be many times another's. So each row's errors are measured against that row."""
    norms = exact.norm(dim=1, keepdim=True)
    sizes = norms.where(norms > VANISHING * norms.max(), norms.mean()).clamp(min=1e-30)
    return ours / sizes, stock / sizes, exact / sizes


def _judge(name: str, threes: list[Three], trial: Trial) -> None:
    if name in trial.embedding_gradients:
        threes = [_with_even_rows(*each) for each in threes]
    (ours, stock, exact), *others = threes
    if not stock.is_floating_point():
        for ours, stock, _ in threes:
            require_identical(name, ours, stock)
        return
    if trial.has_flips and name.endswith(".grad"):
        # A flip moves a few elements far, on one side only, so that just the L2 errors compare.
        require_accurate(name, *map(torch.zeros_like, threes[0]), trial.floor, threes)
    else:
        require_accurate(name, ours, stock, exact, trial.floor, others)
    if name.startswith("output"):
        error = float((stock - exact).norm() / exact.norm())
        require(
            error <= MOST_STOCK_ERROR[trial.dtype],
            f"{name}: PyTorch's own error is {error:.3g}, so it sets no bar",
        )
