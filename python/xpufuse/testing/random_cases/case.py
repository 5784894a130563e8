"""A random problem, with the layouts of its tensors and the gradients that are wanted."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from xpufuse.testing.conformance.chains import ChainProblem
from xpufuse.testing.conformance.check import Target
from xpufuse.testing.conformance.harness import (
    evaluate,
    evaluate_exactly,
    fused_kernel_set_aside,
    three_ways,
)
from xpufuse.testing.conformance.problems import Function, Problem, Tensors
from xpufuse.testing.conformance.tolerance import Results, in_fp64
from xpufuse.testing.random_cases.dice import Dice
from xpufuse.testing.random_cases.layouts import before_a_closed_page, laid_out

# Surrounds our side of a comparison.
Watch = AbstractContextManager[object]

NEARBY_INPUTS = 8


class Case(Protocol):
    def compare(self, target: Target, draw: int, watch: Watch) -> Results:
        """Each `draw` has other values in the same shapes and layouts."""

    def nearby_errors(self, target: Target) -> Tensors:
        """PyTorch's largest error in each element, on inputs within a rounding of the first draw's.

        Only a chain of steps can be steep enough to need them. Any other case gives none.
        """


Family = Callable[[Dice], Case]


@dataclass(frozen=True)
class OperatorCase:
    problem: Problem
    needs: Collection[str]
    layout_seed: int
    wide: Collection[str]
    autocast: bool
    repeated: dict[str, int]  # The dimension along which a tensor is expanded.

    def compare(self, target: Target, draw: int, watch: Watch) -> Results:
        problem, tensors = self.problem, self._tensors(target.device, draw)
        ours: Function = problem.fused
        stock: Function = problem.stock
        if self.autocast:
            cast = torch.autocast(target.device_type, problem.dtype)
            ours, stock = cast(ours), cast(stock)
        with fused_kernel_set_aside(target, problem):
            return three_ways(problem, tensors, ours, stock, self.needs, watch)

    def nearby_errors(self, target: Target) -> Tensors:
        if not isinstance(self.problem, ChainProblem):
            return {}
        tensors, generator = self._tensors(target.device, 0), torch.Generator().manual_seed(0)
        largest: Tensors = {}
        for _ in range(NEARBY_INPUTS):
            nudged = {name: _nudged(each, generator) for name, each in tensors.items()}
            exact = evaluate_exactly(self.problem.stock, nudged, self.needs)
            for name, result in evaluate(self.problem.stock, nudged, self.needs).items():
                errors = (in_fp64(result) - exact[name]).abs()
                largest[name] = errors.maximum(largest.get(name, errors))
        return largest

    def __str__(self) -> str:
        tensors = [
            f"{name}: {each.dtype} {list(each.shape)}, strides {each.stride()}"
            for name, each in self._tensors("cpu", 0).items()
        ]
        fields = ("operator", "options", "activation", "vendor", "then", "layer", "skips")
        facts = {name: value for name, value in vars(self.problem).items() if name in fields}
        facts |= {"needs": self.needs, "autocast": self.autocast}
        return "\n".join([str(facts), *tensors])

    def _tensors(self, device: str, draw: int) -> Tensors:
        dice = Dice(self.layout_seed)
        awkwardness = dice.pick(0, 0.3, 0.3, 0.8)
        tensors = self.problem.sample(device, draw)
        tensors |= {name: _repeat(tensors[name], dim) for name, dim in self.repeated.items()}
        tensors = self.problem.away_from_kinks(tensors)
        for name, tensor in tensors.items():
            if name in self.wide:
                tensor = tensor.float()
            if name not in self.repeated and dice.chance(awkwardness):
                tensor = laid_out(dice, tensor)
            tensors[name] = before_a_closed_page(tensor) if dice.chance(0.5) else tensor
        return tensors


def case_of(
    dice: Dice,
    problem: Problem,
    *,
    optional: Collection[str] = (),
    wide: Collection[str] = (),
    autocasts: bool = False,
    frozen: Collection[str] = (),
    repeatable: Collection[str] | None = None,
) -> OperatorCase:
    """Draws the dtype, and the rest that every operator has.

    The `wide` tensors are fp32, and the `frozen` ones get no gradient. Only the `repeatable` ones,
    or by default any, may be expanded.
    """
    problem = problem.without(*dice.some(optional, 0.35)).but(dtype=dice.dtype())
    needs = dice.pick(problem.inputs, problem.inputs, dice.some(problem.inputs), [])
    autocast = autocasts and problem.dtype != torch.float32 and dice.chance(0.2)
    if autocast:
        wide = dice.some(each for each in problem.inputs if each != "residual")
    repeated = {
        name: dice.randrange(len(shape)) if repeatable is None else 0
        for name, shape in problem.shapes.items()
        if (repeatable is None or name in repeatable) and shape and all(shape) and dice.chance(0.06)
    }
    needs = [name for name in needs if name not in frozen]
    return OperatorCase(problem, needs, dice.getrandbits(32), wide, autocast, repeated)


def _nudged(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Each element stays, or moves by about a unit in its last place."""
    steps = torch.randint(-1, 2, tensor.shape, generator=generator)
    return (in_fp64(tensor) * (1 + steps.double() * torch.finfo(tensor.dtype).eps)).to(tensor)


def _repeat(tensor: Tensor, dim: int) -> Tensor:
    return tensor.narrow(dim, 0, 1).clone().expand_as(tensor)
