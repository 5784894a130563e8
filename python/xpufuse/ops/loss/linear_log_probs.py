"""Log-probabilities and entropies of an output layer, without ever holding all the logits."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.ops.arguments import as_float, refusal
from xpufuse.ops.gemm import layers
from xpufuse.ops.loss.labels import LABEL_DTYPES, Loss
from xpufuse.runtime.autocast import autocast_all
from xpufuse.runtime.dispatch import register, route
from xpufuse.runtime.gradients import Tensors
from xpufuse.runtime.plans import prepared

_NAME = "linear_log_probs"


class LogProbs(NamedTuple):
    """`log_probs` and `is_top1` are shaped like the target, and the others have a value a row."""

    log_probs: Tensor
    entropy: Tensor
    # These three have no gradient.
    mean_logits: Tensor
    is_top1: Tensor
    log_sum_sq_probs: Tensor


@prepared
def linear_log_probs(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    chunk_classes: int | None = None,
) -> LogProbs:
    """Of softmax(softcap · tanh(scale · linear(x, weight, bias) / softcap) / temperature), in fp32.

    x is [..., features], and target is [...], or [..., K] for K classes of each row. A target that
    is `ignore_index` gives 0, and a row without any other gives 0 in every field.

    `chunk_classes` is how many columns of logits exist at a time. Fewer save memory and cost time.
    """
    _check_targets(target, x)
    for name, value in ("temperature", temperature), ("scale", scale), ("softcap", softcap):
        if value is not None and not 0 < value < math.inf:
            raise refusal(_NAME, name, value, "be positive and finite")
    if chunk_classes is not None and chunk_classes < 1:
        raise refusal(_NAME, "chunk_classes", chunk_classes, "be at least 1")
    if weight.dim() != 2 or weight.shape[0] == 0:
        raise refusal(_NAME, "weight", weight.shape, "be [classes, features], with a class or more")
    objection = layers.why_not_layers(x, (weight, bias))
    if not objection:
        x, weight, bias = autocast_all(x, weight, bias)
        layers.check_layer(_NAME, "", x, weight, bias, None)

    shaping = as_float(scale), 0.0 if softcap is None else as_float(softcap), as_float(temperature)
    args = LogProbsArgs(x, weight, bias, target, ignore_index, *shaping, chunk_classes or 0)
    return LogProbs(*route(LOG_PROBS, args, objection))


def _check_targets(target: Tensor, x: Tensor) -> None:
    shape = x.shape[:-1]
    fits = target.shape == shape or (target.shape[:-1] == shape and target.shape[-1] > 0)
    if target.dtype not in LABEL_DTYPES or target.device != x.device or not fits:
        must = f"be int64 on {x.device}, with one label or K labels for each row of {list(x.shape)}"
        raise refusal(_NAME, "target", target, must)


class LogProbsArgs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    ignore_index: int
    scale: float
    softcap: float  # 0 for none.
    temperature: float
    chunk_classes: int


class LinearLogProbs(Loss[LogProbsArgs]):
    name = _NAME
    arguments = LogProbsArgs
    outputs = len(LogProbs._fields)
    sources = ((0, 1, 2), (0, 1, 2), (), (), ())

    def reference(self, args: LogProbsArgs) -> Tensors:
        logits = F.linear(args.x, args.weight, args.bias)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32)) * args.scale
        if args.softcap > 0:
            logits = args.softcap * torch.tanh(logits / args.softcap)
        logits = logits / args.temperature

        # The top class stays out of the sum, where it would round away all that the others have.
        largest, top = logits.max(-1, keepdim=True)
        below = (logits - largest).scatter(-1, top, (largest - largest).detach())
        log_sum = below.exp().scatter(-1, top, 0.0).sum(-1, keepdim=True).log1p()
        log_probs = below - log_sum
        probs = log_probs.exp()
        entropy = -(probs * log_probs.masked_fill(probs == 0, 0)).sum(-1)
        squares = (2 * below).exp().scatter(-1, top, 0.0).sum(-1, keepdim=True)
        log_sum_sq_probs = (squares.log1p() - 2 * log_sum).squeeze(-1)

        shape = args.target.shape
        targets = args.target.long().reshape(*top.shape[:-1], _per_row(args))
        ignored = targets == args.ignore_index
        unused = ignored.all(-1)
        chosen = log_probs.gather(-1, targets.masked_fill(ignored, 0))
        return (
            chosen.masked_fill(ignored, 0).reshape(shape),
            entropy.masked_fill(unused, 0),
            logits.detach().mean(-1).masked_fill(unused, 0),
            ((targets == top) & ~ignored).reshape(shape),
            log_sum_sq_probs.detach().masked_fill(unused, 0),
        )


def _per_row(args: LogProbsArgs) -> int:
    return args.target.shape[-1] if args.target.dim() == args.x.dim() else 1


LOG_PROBS = register(LinearLogProbs())
