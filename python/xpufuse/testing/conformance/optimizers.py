"""The optimizers against PyTorch's, alone and with the tools that surround them."""

import torch
from torch.optim import Optimizer, lr_scheduler

from xpufuse.testing.conformance import views
from xpufuse.testing.conformance.cases import DTYPES
from xpufuse.testing.conformance.check import Section, Target, named, require
from xpufuse.testing.conformance.training import (
    Recipe,
    Run,
    Scenario,
    through_a_file,
    verify_training,
)

section = Section("optimizers")

SGD = Recipe("SGD", {"lr": 0.1, "momentum": 0.9})
ADAM, ADAMW = Recipe("Adam", {"lr": 0.1}), Recipe("AdamW", {"lr": 0.1})
RECIPES = {"sgd": SGD, "adam": ADAM, "adamw": ADAMW}
VARIANTS = {
    **RECIPES,
    "sgd_plain": SGD.but(momentum=0),
    "sgd_plain_decay": SGD.but(momentum=0, weight_decay=0.3, maximize=True),
    "sgd_dampening": SGD.but(dampening=0.3),
    "sgd_nesterov": SGD.but(nesterov=True, weight_decay=0.3),
    "sgd_maximize": SGD.but(maximize=True, weight_decay=0.3),
    "adam_decay": ADAM.but(weight_decay=0.3),
    "adam_betas": ADAM.but(betas=(0.3, 0.6), eps=0.1),
    "adam_no_momentum": ADAM.but(betas=(0.0, 0.9)),
    "adam_amsgrad": ADAM.but(amsgrad=True, betas=(0.9, 0.5)),
    "adam_maximize": ADAM.but(maximize=True, weight_decay=0.3),
    "adamw_everything": ADAMW.but(weight_decay=0.3, amsgrad=True, maximize=True, betas=(0.8, 0.5)),
    "adamw_tensor_rate": ADAMW.but(lr=torch.tensor(0.125), foreach=False),
    "adamw_foreach": ADAMW.but(foreach=True),
    "adamw_fused": ADAMW.but(fused=True),
}


@section.check(VARIANTS, DTYPES)
def options(target: Target, recipe: Recipe, dtype: torch.dtype) -> None:
    if dtype == torch.float16 and recipe.name != "SGD":
        recipe = recipe.but(eps=0.01)  # The default is zero in fp16, and PyTorch divides by it.
    if dtype == torch.bfloat16 and recipe.name == "Adam" and "weight_decay" in recipe.options:
        # Where the decay cancels a gradient, rounding alone would decide the sign of a full step.
        recipe = recipe.but(eps=0.01)
    verify_training(target, recipe, lambda run: run.train(run.optimizer()), dtype)


def _groups(run: Run) -> Optimizer:
    first, second, *rest = run.parameters
    optimizer = run.optimizer([{"params": [first], "lr": 0.3}, {"params": rest, "weight_decay": 1}])
    run.train(optimizer, 2)
    second.grad = None
    optimizer.add_param_group({"params": [second], "maximize": True})
    return run.train(optimizer, 2)


def _scheduler(run: Run) -> Optimizer:
    optimizer = run.optimizer()
    # This one changes the momentum as well as the rate.
    scheduler = lr_scheduler.OneCycleLR(optimizer, max_lr=0.3, total_steps=8)
    for _ in range(6):
        run.train(optimizer, 1)
        scheduler.step()
    return optimizer


def _accumulation_and_clipping(run: Run) -> Optimizer:
    optimizer = run.optimizer()
    for _ in range(3):
        optimizer.zero_grad(set_to_none=False)
        run.loss().backward()
        run.loss().backward()
        torch.nn.utils.clip_grad_norm_(run.parameters, 200.0)
        optimizer.step()
    return optimizer


def _missing_gradients(run: Run) -> Optimizer:
    optimizer = run.optimizer()
    optimizer.step()
    for step in range(4):
        optimizer.zero_grad()
        run.loss().backward()
        # One parameter never has a gradient, and the others take turns.
        run.parameters[0].grad = run.parameters[1 + step % 2].grad = None
        optimizer.step()
    return optimizer


def _closure(run: Run) -> Optimizer:
    def closure() -> float:
        optimizer.zero_grad()
        run.loss().backward()
        return 42.0

    optimizer = run.optimizer()
    require(optimizer.step(closure) == 42.0, "step() did not return the closure's loss")
    return optimizer


def _grad_scaler(run: Run) -> Optimizer:
    optimizer = run.optimizer()
    scaler = torch.amp.GradScaler(torch.device(run.device).type, init_scale=1024.0)
    for overflows in (False, True, False, False):
        optimizer.zero_grad()
        scaler.scale(run.loss() * (torch.inf if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    require(scaler.get_scale() == 512, f"the scale is {scaler.get_scale()} after one overflow")
    return optimizer


def _awkward_gradients(run: Run) -> Optimizer:
    optimizer = run.optimizer()
    for view in (views.transposed, views.sliced, views.expanded, views.unaligned):
        grads = [view(run.random(parameter.shape)) for parameter in run.parameters]
        copies = [grad.clone() for grad in grads]
        for parameter, grad in zip(run.parameters, grads, strict=True):
            parameter.grad = grad
        optimizer.step()
        require(all(map(torch.equal, grads, copies)), "the step changed a gradient")
    return optimizer


def _layout_changes_midway(run: Run) -> Optimizer:
    optimizer = run.train(run.optimizer(), 2)
    filters = run.parameters[2]
    filters.data = filters.data.contiguous(memory_format=torch.channels_last)
    return run.train(optimizer, 2)


def _checkpoint_to_pytorch(run: Run) -> Optimizer:
    resumed = run.optimizer(library=torch.optim)
    resumed.load_state_dict(through_a_file(run.train(run.optimizer(), 2)))
    return run.train(resumed, 2)


def _checkpoint_from_pytorch(run: Run) -> Optimizer:
    resumed = run.optimizer()
    resumed.load_state_dict(through_a_file(run.train(run.optimizer(library=torch.optim), 2)))
    return run.train(resumed, 2)


SCENARIOS = named(
    _groups,
    _scheduler,
    _accumulation_and_clipping,
    _missing_gradients,
    _closure,
    _grad_scaler,
    _awkward_gradients,
    _layout_changes_midway,
    _checkpoint_to_pytorch,
    _checkpoint_from_pytorch,
)


@section.check(RECIPES, SCENARIOS)
def scenarios(target: Target, recipe: Recipe, scenario: Scenario) -> None:
    verify_training(target, recipe, scenario)


@section.check(RECIPES)
def grad_scaler_with_fused_flag(target: Target, recipe: Recipe) -> None:
    """GradScaler then leaves the unscaling and the skipping to the step, so PyTorch's runs."""
    verify_training(target, recipe.but(fused=True), _grad_scaler, backends=["torch"])


@section.check(RECIPES)
def strided_parameter(target: Target, recipe: Recipe) -> None:
    def scenario(run: Run) -> Optimizer:
        run.parameters[1].data = views.sliced(run.parameters[1].data)
        return run.train(run.optimizer())

    verify_training(target, recipe, scenario, backends=[target.backend, "torch"])


@section.check({"plain": SGD.but(momentum=0), "momentum": SGD})
def sparse_gradients(target: Target, recipe: Recipe) -> None:
    def scenario(run: Run) -> Optimizer:
        optimizer = run.optimizer()
        for _ in range(3):
            optimizer.zero_grad()
            run.loss().backward()
            run.parameters[1].grad = run.random(run.parameters[1].shape).relu().to_sparse()
            optimizer.step()
        return optimizer

    verify_training(target, recipe, scenario, backends=[target.backend, "torch"])
