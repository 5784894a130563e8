"""Random optimizers, on parameters and gradients of random shapes and layouts."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.optim import Optimizer

from xpufuse.testing.conformance import views
from xpufuse.testing.conformance.check import Target
from xpufuse.testing.conformance.problems import Tensors
from xpufuse.testing.conformance.tolerance import Results
from xpufuse.testing.conformance.training import Recipe, Run, train_three_ways
from xpufuse.testing.random_cases.case import Case, Watch
from xpufuse.testing.random_cases.dice import Dice
from xpufuse.testing.random_cases.layouts import before_a_closed_page, laid_out


@dataclass(frozen=True)
class TrainingCase:
    recipe: Recipe
    dtype: torch.dtype
    layout_seed: int

    def compare(self, target: Target, draw: int, watch: Watch) -> Results:
        recipe = replace(self.recipe, seed=draw)
        return train_three_ways(target, recipe, self._scenario, self.dtype, watch)

    def nearby_errors(self, target: Target) -> Tensors:
        return {}

    def _scenario(self, run: Run) -> Optimizer:
        dice = Dice(self.layout_seed)
        for parameter in dice.some(run.parameters):
            if parameter.dim() == 4:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
            parameter.data = dice.pick(views.unaligned, before_a_closed_page)(parameter.data)
        optimizer = run.optimizer()
        for _ in range(dice.randint(1, 3)):
            optimizer.zero_grad()
            for parameter in [run.parameters[0], *dice.some(run.parameters[1:], 0.8)]:
                grad = run.random(parameter.shape)
                grad = laid_out(dice, grad) if dice.chance(0.3) else grad
                parameter.grad = before_a_closed_page(grad)
            optimizer.step()
        return optimizer


def optimizer(dice: Dice) -> Case:
    name = dice.pick("SGD", "Adam", "AdamW")
    options: dict[str, Any] = {
        "lr": dice.uniform(0.1, 0.5),
        "weight_decay": dice.pick(0, dice.uniform(0.01, 0.5)),
        "maximize": dice.chance(0.3),
    }
    if name == "SGD":
        options["momentum"] = dice.pick(0, dice.uniform(0.1, 0.99))
        options["nesterov"] = options["momentum"] > 0 and dice.chance(0.5)
        options["dampening"] = 0 if options["nesterov"] else dice.pick(0, 0.3)
    else:
        options["betas"] = dice.pick(0.0, 0.5, 0.9), dice.pick(0.5, 0.9, 0.99)
        options["eps"] = dice.uniform(0.01, 0.1)
        options["amsgrad"] = dice.chance(0.3)
    shapes = [
        dice.sizes(*dice.pick((), (5000,), (100, 100), (20, 20, 3, 3)), volume=10_000)
        for _ in range(dice.randint(1, 4))
    ]
    shapes += dice.some([(0,)], 0.1)
    return TrainingCase(Recipe(name, options, shapes), dice.dtype(), dice.getrandbits(32))
