"""batch_norm's arguments, and the update of its running statistics.

The operator in batch_norm_operator.py changes nothing, so that it can be traced and run again.
An eager call has its kernel make the update, and an observed one makes it with PyTorch's operators.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.ops import arguments
from xpufuse.ops.elementwise.pointwise import finish, followed_by
from xpufuse.ops.elementwise.steps import Steps, checked_steps
from xpufuse.ops.norm.batch_norm_operator import BATCH_NORM, FORKED, BatchNormArgs, Running
from xpufuse.ops.residual import route_with_residual
from xpufuse.runtime.backends import LOADERS
from xpufuse.runtime.choice import announce_declined, choose, infer
from xpufuse.runtime.dispatch import apply, run_registered
from xpufuse.runtime.eligibility import (
    MOST_DIMENSIONS,
    any_requires_grad,
    is_lazy,
    is_observed,
    why_not_plain,
    why_transformed,
)
from xpufuse.runtime.gradients import Tensors
from xpufuse.runtime.layout import prefers_channels_last
from xpufuse.runtime.plans import prepared
from xpufuse.switches import switches


@prepared
def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    then: Steps = (),
) -> Tensor:
    """activation(batch_norm(x) · weight + bias) + residual, and then the steps.

    x is [N, C, ...], and the running statistics, weight and bias are [C]. A sum with a tensor like
    x and a ReLU after it, which end a residual block, run in the norm's own passes.
    """
    name = arguments.activation_name("batch_norm", activation)
    then = checked_steps("batch_norm", then)
    given = x, running_mean, running_var, weight, bias, training, momentum, eps
    skip = None
    if name == "none" and then and then[0][0] == "relu" and _is_like(residual, x):
        name, skip, residual, then = "relu", residual, None, then[1:]
    elif name == "none" and residual is None and _starts_with_add_relu(then, x):
        name, skip, then = "relu", then[0][1], then[2:]
    elif then:
        return followed_by("batch_norm", partial(batch_norm, *given), x.shape, name, residual, then)
    elif not (residual is None or _is_like(residual, x)):
        arguments.check_addable("batch_norm", "residual", residual, x, x.shape)
        return batch_norm(*given, activation=activation) + residual

    objection = _check(x, running_mean, running_var, weight, bias, training, eps)
    fixed = (None, None) if training else (running_mean, running_var)
    layout = prefers_channels_last(x)
    args = BatchNormArgs(x, weight, bias, skip, *fixed, residual, eps, layout, name)
    if training and running_mean is not None and running_var is not None:
        (out,) = _call_and_update(args, Running(running_mean, running_var, momentum), objection)
    else:
        out = route_with_residual(BATCH_NORM, args, x.shape, objection)
    return finish("batch_norm", out, then)


@prepared
def forked_batch_norm(*given: Any, then: Steps) -> tuple[Tensor, Tensor]:
    """batch_norm()'s output for each of two readers, neither of which may overwrite it.

    At the end of a residual block, backward then adds their gradients as it first reads them.
    """
    x, mean, variance, weight, bias, training, momentum, eps = given
    is_block_end = len(then) == 2 and _starts_with_add_relu(then, x)
    if not (is_block_end and training and mean is not None):
        return (out := batch_norm(*given, then=then)), out
    objection, layout = _check(x, mean, variance, weight, bias, True, eps), prefers_channels_last(x)
    args = BatchNormArgs(x, weight, bias, then[0][1], None, None, None, eps, layout, "relu")
    found = _call_and_update(args, Running(mean, variance, momentum), objection, forks=True)
    return found[0], found[-1]


def _is_like(other: object, x: Tensor) -> bool:
    if not isinstance(other, Tensor) or other.is_nested:
        return False
    return other.shape == x.shape and other.dtype == x.dtype and other.device == x.device


def _starts_with_add_relu(steps: Steps, x: Tensor) -> bool:
    if len(steps) < 2 or steps[0][0] != "add" or steps[1][0] != "relu":
        return False
    return _is_like(steps[0][1], x)


def _check(
    x: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    eps: float,
) -> str | None:
    """Raises for bad arguments, and returns any reason why only the reference will do."""
    if x.numel() == 0:
        return "PyTorch defines what an empty x does"
    shape = x.shape
    if len(shape) < 2:
        raise arguments.refusal("batch_norm", "x", shape, "be [N, C, ...]")
    if (mean is None) != (variance is None) or (mean is None and not training):
        raise ArgumentError(
            "batch_norm: running_mean and running_var must both be given, or in training neither"
        )
    if training and x.numel() == shape[1]:
        raise ArgumentError(
            f"batch_norm: x is {list(shape)}, but training needs more than 1 value per channel"
        )
    dtypes = (x.dtype, torch.float32) if x.element_size() == 2 else (x.dtype,)
    vectors = {"weight": weight, "bias": bias, "running_mean": mean, "running_var": variance}
    for name, vector in vectors.items():
        arguments.check_matches("batch_norm", name, vector, x, shape[1:2], dtypes)
    if len(shape) > MOST_DIMENSIONS:
        return "x has more than five dimensions"
    if eps <= 0:
        return "eps is not positive"
    if any_requires_grad((mean, variance)):
        return "a running statistic requires a gradient"
    return None


def _call_and_update(
    args: BatchNormArgs, running: Running, objection: str | None, forks: bool = False
) -> Tensors:
    operator, x, tensors = FORKED if forks else BATCH_NORM, args.x, args[:7]  # Up to the residual.
    everything = (*tensors, running.mean, running.variance)
    if objection := objection or why_not_plain(everything) or why_transformed():
        announce_declined(operator, objection)
        return operator.reference(args, running)

    is_dense = running.mean.is_contiguous() and running.variance.is_contiguous()
    # A kernel whose result may yet be rejected must leave the running statistics alone.
    if is_observed() or switches.check_finite or is_lazy(everything) or not is_dense:
        if x.device.type not in LOADERS:
            return _call_and_update(args, running, "there is no back end for the device")
        out, stats = run_registered(BATCH_NORM, [*args])
        running.move_towards(stats.detach(), x.numel() // x.shape[1])
        return (out,)

    choice = choose(operator, args)
    if choice.implementation is None:
        choice.announce(operator.name)
        return operator.reference(args, running)
    updating = replace(choice.implementation, forward=partial(operator.forward, updated=running))
    choice = choice._replace(implementation=updating)
    if any_requires_grad(tensors):
        return apply(operator, tensors, args, choice)
    return infer(operator, choice, args)
