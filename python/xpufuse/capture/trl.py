"""Stands in for the autograd.Function with which TRL scores tokens, and finds its reference models.

TRL replaces a model's forward by one that calls the backbone and then that Function, so no output
layer is called, and no graph or tensor subclass would see the loss. We never import TRL.
"""

import functools
import inspect
import math
import sys
import warnings
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from xpufuse import functional
from xpufuse.capture.entries import Optimized
from xpufuse.capture.forward import detach, region_of
from xpufuse.errors import FallbackWarning
from xpufuse.ops.quantized.linear import Quantized
from xpufuse.runtime.autocast import autocast_dtype
from xpufuse.runtime.backends import loaded
from xpufuse.runtime.eligibility import why_not_plain

_MODULE, _FUNCTION = "trl.trainer.utils", "_ChunkedLogProbFunction"
_PARAMETERS = (
    *("ctx", "hidden", "weight", "bias", "targets", "temperature", "chunk_size"),
    *("final_logit_softcapping", "logit_scale", "outputs", "support_ids", "score_ids"),
    "vocab_size",
)
# Its results between the log-probabilities and those of `score_ids`. Each is None unless asked for.
_OPTIONAL = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_IGNORED = -100

# The reference models that were given entries, each with what it shares with its policy.
_references: weakref.WeakKeyDictionary[nn.Module, Optimized] = weakref.WeakKeyDictionary()


def stand_in() -> None:
    module = sys.modules.get(_MODULE)
    function = getattr(module, _FUNCTION, None)
    if inspect.isclass(function):
        setattr(module, _FUNCTION, LogProbFunction(function))


def attach_references(model: nn.Module) -> None:
    """A trainer's reference model runs as its policy does, so the two start with equal scores."""
    for trainer in _running_trainers():
        reference = getattr(trainer, "ref_model", None)
        if not isinstance(reference, nn.Module) or not hasattr(model, "get_output_embeddings"):
            continue
        optimized, earlier = _optimized(model), _references.get(reference)
        if optimized and optimized is not earlier and model in trainer.model.modules():
            if _owners(reference) <= {earlier, optimized}:  # Or the user has optimized it.
                detach(reference)
                optimized.attach(reference)
            _references[reference] = optimized


def detach_references(model: nn.Module) -> None:
    for reference, optimized in list(_references.items()):
        if any(each is optimized.model() for each in model.modules()):
            del _references[reference]
            if _owners(reference) == {optimized}:
                detach(reference)


def _owners(model: nn.Module) -> set[Optimized]:
    return {region.optimized for each in model.modules() if (region := region_of(each))}


def _optimized(model: object) -> Optimized | None:
    """A reference model is known by its backbone."""
    for each in (model, getattr(model, "base_model", None)):
        if isinstance(each, nn.Module) and (region := region_of(each)):
            return region.optimized
    return None


def _running_trainers() -> Iterator[Any]:
    """Those whose methods led to this call. Nothing else ties a model to its trainer."""
    trainer = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    frame = sys._getframe().f_back  # Its own would be a cycle, which holds the model.
    while frame and trainer:
        is_trls = frame.f_globals.get("__name__", "").startswith("trl.")
        if is_trls and isinstance(owner := frame.f_locals.get("self"), trainer):
            yield owner
        frame = frame.f_back


class LogProbFunction:
    """Passes every call on to TRL's own, but those of an optimized model that we know."""

    def __init__(self, original: Any) -> None:
        self.original = original

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "original"), name)

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        if not (torch.compiler.is_compiling() or kwargs):
            # The Function is told neither whose call it is, nor which tokens count.
            caller = sys._getframe(1).f_locals
            optimized = _optimized(caller.get("self"))
            # DeepSpeed's ZeRO-3 takes the weight apart again before backward.
            is_sharded = any(hasattr(each, "ds_id") for each in args)
            if optimized and not is_sharded and _is_known(self.original) and _suits_us(args):
                return _results(args, caller, optimized.dtype)
        return self.original.apply(*args, **kwargs)


def _suits_us(args: tuple[Any, ...]) -> bool:
    if len(args) != len(_PARAMETERS) - 1:
        return False
    x, weight, bias, _, temperature, _, softcap, scale, outputs, *others = args
    dtypes = {each.dtype for each in (x, weight, bias) if each is not None}
    weight = weight.scales if isinstance(weight, Quantized) else weight
    return (
        all(each is None for each in others)
        and all(map(_is_positive, (temperature, scale, 1 if softcap is None else softcap)))
        and set(outputs) <= {"log_probs", *_OPTIONAL}
        and (len(dtypes) == 1 or autocast_dtype(x) is not None)
        # Our operator's reference would store all the logits.
        and not why_not_plain((x, weight, bias))
        and not isinstance(backend := loaded[x.device.type], str)
        and not backend.why_not(x)
    )


def _results(
    args: tuple[Any, ...], caller: Mapping[str, Any], dtype: torch.dtype | None
) -> tuple[Tensor | None, ...]:
    x, weight, bias, targets, temperature, _, softcap, scale, outputs, *_ = args
    weight = weight.dequantize() if isinstance(weight, Quantized) else weight
    targets = _with_ignored(targets, caller.get("labels"))
    narrows = dtype is not None and not caller.get("cast_lm_head_to_fp32")
    with torch.autocast(x.device.type, dtype) if narrows else nullcontext():
        found = functional.linear_log_probs(
            x, weight, targets, bias, temperature=temperature, scale=scale, softcap=softcap
        )
    optional = (getattr(found, name) if name in outputs else None for name in _OPTIONAL)
    return found.log_probs, *optional, None


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def _with_ignored(targets: Tensor, labels: object) -> Tensor:
    """Without Triton, TRL scores class 0 in place of -100, and then gives those rows zeros."""
    if not (isinstance(labels, Tensor) and labels.is_cpu and targets.is_cpu):
        return targets
    labels = labels.reshape(-1)
    is_source = labels.dtype == targets.dtype and torch.equal(labels.clamp(min=0), targets)
    return targets.masked_fill(labels == _IGNORED, _IGNORED) if is_source else targets


@functools.cache
def _is_known(function: Any) -> bool:
    """Whether this version of TRL means what we do."""
    try:
        if tuple(inspect.signature(function.forward).parameters) != _PARAMETERS:
            raise TypeError("it takes other arguments")
        # A new thread has none of the caller's autocast, gradient mode or hooks.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_compare, function).result()
    except Exception as error:
        message = f"optimize: this TRL computes its log-probabilities by itself, since {error}"
        warnings.warn(message, FallbackWarning, stacklevel=1)
        return False
    return True


def _compare(function: Any) -> None:
    """With linear_log_probs' formula, on a small problem. Draws no random numbers."""
    values = torch.arange(53, dtype=torch.float32, device="cpu").square().sin()
    x, weight, bias = values[:15].view(5, 3), values[15:36].view(7, 3), values[36:43]
    inputs = [each.requires_grad_() for each in (x, weight, bias)]
    temperature, softcap, scale = 0.7, 2.0, 1.5

    logits = softcap * torch.tanh(scale * (x @ weight.T + bias) / softcap) / temperature
    log_probs, top = logits.log_softmax(-1), logits.argmax(-1)
    targets = torch.cat([top[:2], (top[2:] + 1) % len(weight)])
    expected = (
        log_probs.gather(-1, targets[:, None])[:, 0],
        -(log_probs.exp() * log_probs).sum(-1),
        (2 * log_probs).logsumexp(-1),
        logits.mean(-1),
        targets == top,
        None,
    )
    options = temperature, 4, softcap, scale, ("log_probs", *_OPTIONAL), None, None, None
    found = function.apply(*inputs, targets, *options)
    upstream = values[43:48], values[48:53]
    ours, theirs = (
        (*each, *torch.autograd.grad(each[:2], inputs, upstream)) for each in (expected, found)
    )
    try:
        torch.testing.assert_close(theirs, ours, rtol=1e-3, atol=1e-3)
    except AssertionError as error:
        raise ValueError("they differ from ours") from error
    if any(each.requires_grad for each in found[2:5]):
        raise ValueError("more of its results have gradients")
