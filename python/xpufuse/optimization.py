"""optimize() and its companions. Dynamo loads on the first call, which keeps the import quick."""

import platform
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, overload

import torch
from torch import nn
from torch.optim import Optimizer

from xpufuse.capture import decoders
from xpufuse.errors import ArgumentError
from xpufuse.graph.settings import Settings
from xpufuse.optim import in_backward
from xpufuse.optim.adoption import adopt, release, unwrapped
from xpufuse.runtime.private_names import warn_if_unsupported

if TYPE_CHECKING:
    from xpufuse.capture.reports.explanation import Explanation
    from xpufuse.capture.reports.reporting import Report

M = TypeVar("M", bound=nn.Module)
Opt = TypeVar("Opt", bound=Optimizer)


class _Options(TypedDict, total=False):
    dtype: torch.dtype | None
    channels_last: bool | None
    fold_batch_norm: bool
    step_in_backward: bool
    keep_logits: bool


@overload
def optimize(model: M, optimizer: None = None, **options: Unpack[_Options]) -> M: ...


@overload
def optimize(model: M, optimizer: Opt, **options: Unpack[_Options]) -> tuple[M, Opt]: ...


def optimize(
    model: M,
    optimizer: Opt | None = None,
    *,
    dtype: torch.dtype | None = None,
    channels_last: bool | None = None,
    fold_batch_norm: bool = True,
    step_in_backward: bool = False,
    keep_logits: bool = True,
) -> M | tuple[M, Opt]:
    """Makes the model use the fused operators, and an SGD, Adam or AdamW the fused step.

    Both change in place, and are returned. With `dtype` the model computes in bfloat16 or float16,
    and its parameters stay the fp32 master weights. `channels_last` overrides the choice of layout
    for images. `step_in_backward` updates each weight as its gradient is computed. With
    `keep_logits=False`, a training call that computes its own loss returns None for its logits.
    """
    from xpufuse.capture import late_children
    from xpufuse.capture.forward import Forward, detach

    module = _checked(model, optimizer, dtype, step_in_backward)
    is_supported = not warn_if_unsupported()
    if optimizer is not None and is_supported:
        if step_in_backward:
            in_backward.enable(model, optimizer)
        else:
            in_backward.disable(optimizer)
        adopt(optimizer)
    settings = Settings(channels_last, fold_batch_norm, step_in_backward, keep_logits)
    detach(module)
    forward = Forward(module, settings, None if dtype == torch.float32 else dtype)
    if is_supported or forward.dtype:
        forward.install()
    if forward.region:
        forward.region.optimized.ledger.expect_training(module, optimizer and unwrapped(optimizer))
        late_children.listen()
    return model if optimizer is None else (model, optimizer)


@overload
def restore(model: M, optimizer: None = None) -> M: ...


@overload
def restore(model: M, optimizer: Opt) -> tuple[M, Opt]: ...


def restore(model: M, optimizer: Opt | None = None) -> M | tuple[M, Opt]:
    """Undoes optimize(), in place. The weights and the optimizer's state stay as they are now."""
    from xpufuse.capture import frameworks
    from xpufuse.capture.forward import detach

    _check_types("restore", model, optimizer)
    if optimizer is not None:
        in_backward.disable(optimizer)
        release(optimizer)
    frameworks.release(model)
    detach(model)
    return model if optimizer is None else (model, optimizer)


def _provide_decoder(module: nn.Module) -> None:
    with suppress(ImportError):  # With a transformers older than llm needs, tokens run unchanged.
        from xpufuse.llm.decoding.for_regions import provide

        provide(module)


decoders.providers.append(_provide_decoder)


def _check_types(caller: str, model: object, optimizer: object) -> None:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"{caller}: model is a {type(model).__name__}, not a torch.nn.Module")
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise ArgumentError(
            f"{caller}: optimizer is a {type(optimizer).__name__}, not a torch.optim.Optimizer"
        )


def _checked(
    model: nn.Module, optimizer: object, dtype: object, step_in_backward: bool
) -> nn.Module:
    from xpufuse.capture import dynamo

    _check_types("optimize", model, optimizer)
    if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
        raise ArgumentError(
            f"optimize: dtype is {dtype!r} but must be float32, bfloat16 or float16"
        )
    if step_in_backward and optimizer is None:
        raise ArgumentError("optimize: step_in_backward needs the optimizer")
    if not warn_if_unsupported() and not dynamo.is_supported():
        raise RuntimeError(
            f"optimize: torch {torch.__version__} cannot capture a model on Python "
            f"{platform.python_version()}; use a newer torch or an older Python"
        )
    return dynamo.unwrapped(model)


def explain(model: nn.Module, /, *inputs: Any, **keywords: Any) -> "Explanation":
    """Calls the model once, and prints what was fused, what was not, and why.

    The model need not have been optimized. It is left as it was, and so are the random numbers.
    """
    from xpufuse.capture.reports.explanation import observed

    explanation = observed(_checked(model, None, None, False), inputs, keywords)
    explanation.print()
    return explanation


def report(model: nn.Module) -> "Report":
    """Prints what the model's calls since optimize() have run, what they have not, and why.

    It calls nothing, so it works under any trainer. The model may be inside any wrapper.
    """
    from xpufuse.capture.reports.reporting import gather

    _check_types("report", model, None)
    found = gather(model)
    found.print()
    return found
