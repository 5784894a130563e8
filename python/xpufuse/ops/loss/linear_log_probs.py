"""Log-probabilities and entropies of an output layer, without ever holding all the logits.

Forward keeps a few numbers for each row, and backward makes the logits again.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.ops.arguments import as_float, refusal
from xpufuse.ops.gemm import layers
from xpufuse.ops.loss.labels import LABEL_DTYPES, Labels, Loss, check_labels
from xpufuse.ops.loss.linear_cross_entropy import borrowed_layer
from xpufuse.ops.loss.linear_log_probs_chunks import (
    Distributions,
    LogProbsGrads,
    OutputLayer,
    OutputLayerGrads,
    vendor_backward,
    vendor_forward,
)
from xpufuse.runtime import deferred_checks
from xpufuse.runtime.autocast import autocast_all
from xpufuse.runtime.backends import Backend, Plan
from xpufuse.runtime.dispatch import register, route
from xpufuse.runtime.gradients import Gradients, Needs, Tensors, filled
from xpufuse.runtime.layout import dense_or_none, empty_like, rows, rows_or_none
from xpufuse.runtime.plans import prepared
from xpufuse.runtime.recorder import each_time

_NAME = "linear_log_probs"
# kLogProbsStats in C++, whose header says what they are.
_STATS = 6


class LogProbs(NamedTuple):
    """`log_probs` and `is_top1` are shaped like the target, and the others have a value a row."""

    log_probs: Tensor
    entropy: Tensor
    # These three have no gradient.
    mean_logits: Tensor
    is_top1: Tensor
    log_sum_sq_probs: Tensor


_IS_TOP1 = LogProbs._fields.index("is_top1")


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
    parameters = weight, bias
    objection = layers.why_not_layers(x, parameters)
    if not objection:
        x, weight, bias = autocast_all(x, weight, bias)
        layers.check_layer(_NAME, "", x, weight, bias, None)

    shaping = as_float(scale), 0.0 if softcap is None else as_float(softcap), as_float(temperature)
    args = LogProbsArgs(x, weight, bias, target, ignore_index, *shaping, chunk_classes or 0)
    return LogProbs(*route(LOG_PROBS, args, objection, layers.originals(x, parameters)))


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
    float32_parameter_grads: bool = False


class LinearLogProbs(Loss[LogProbsArgs]):
    name = _NAME
    arguments = LogProbsArgs
    outputs = len(LogProbs._fields)
    saved = 2
    sources = ((0, 1, 2), (0, 1, 2), (), (), ())
    vendor_name = "vendor+loss"

    def borrowed(self, args: LogProbsArgs) -> Collection[int]:
        return [*borrowed_layer(args.x, args.weight), 3]

    def reference(self, args: LogProbsArgs) -> Tensors:
        capped = _capped(args, _logits(args))
        top, gaps, others = _around_top(capped, _factor(args))
        log_sum = others.sum(-1, keepdim=True).log1p()
        log_probs = gaps - log_sum
        probs = log_probs.exp()
        entropy = -(probs * log_probs.masked_fill(probs == 0, 0)).sum(-1)
        log_sum_sq_probs = others.square().sum(-1).log1p() - 2 * log_sum.squeeze(-1)

        targets = _targets(args)
        ignored = targets == args.ignore_index
        unused = ignored.all(-1)
        chosen = log_probs.gather(-1, targets.masked_fill(ignored, 0))
        outputs = (
            chosen.masked_fill(ignored, 0),
            entropy.masked_fill(unused, 0),
            (capped.detach().mean(-1) * _factor(args)).masked_fill(unused, 0),
            (targets == top) & ~ignored,
            log_sum_sq_probs.detach().masked_fill(unused, 0),
        )
        return tuple([outputs[at].view(shape) for at, shape in enumerate(_shapes(args))])

    def reference_forward(self, args: LogProbsArgs, training: bool) -> Tensors:
        logits, targets = _logits(args), _targets(args)
        capped = _capped(args, logits)
        top, gaps, others = _around_top(capped, _factor(args))
        sums = capped, others, others * gaps.masked_fill(others == 0, 0), others.square()
        columns = capped.gather(-1, top), top, *(each.sum(-1, keepdim=True) for each in sums)
        chosen = logits.gather(-1, targets.masked_fill(targets == args.ignore_index, 0))
        results = *self.reference(args), torch.cat(columns, -1), chosen
        return tuple(filled(self.empty_results(None, args, training), results))

    def empty_results(self, backend: Backend | None, args: LogProbsArgs, training: bool) -> Tensors:
        """The outputs, each row's statistics, and the logits of its targets."""
        count = math.prod(args.x.shape[:-1])
        shapes = *_shapes(args), (count, _STATS), (count, _per_row(args))
        return tuple(
            args.x.new_empty(shape, dtype=torch.bool if at == _IS_TOP1 else torch.float32)
            for at, shape in enumerate(shapes)
        )

    def empty_gradient(self, backend: Backend | None, args: LogProbsArgs, position: int) -> Tensor:
        tensors: Tensors = args[:3]
        is_wide = position > 0 and args.float32_parameter_grads
        return empty_like(backend, tensors[position], dtype=torch.float32 if is_wide else None)

    def plan(self, backend: Backend, args: LogProbsArgs) -> Plan:
        x, (classes, features) = args.x, args.weight.shape
        count = math.prod(x.shape[:-1])
        if not self.by_vendor:
            return backend.plan("linear_log_probs", x, x.dtype, count, features, classes)
        kernel, objection = backend.plan("log_probs", x, x.dtype, count, classes)
        return kernel and self.vendor_name, objection

    def forward(self, backend: Backend, args: LogProbsArgs, training: bool) -> Tensors:
        results = self.empty_results(backend, args, training)
        layer, distributions = _lowered(args, results[self.outputs :])
        labels = Labels(distributions.targets, args.ignore_index, "none", 0.0)
        check_labels(_NAME, labels, distributions.classes)
        out = LogProbs(*(each.view(-1) for each in results[: self.outputs]))
        out = out._replace(log_probs=out.log_probs.view_as(distributions.targets))
        if self.by_vendor:
            _in_plan(vendor_forward, layer)(backend, layer, distributions, out)
        else:
            backend.on(layer.x).linear_log_probs_forward(layer, distributions, out)
        if not training:
            deferred_checks.finish()
        return results

    def backward(
        self, backend: Backend, args: LogProbsArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        deferred_checks.finish_after_backward()
        layer, distributions = _lowered(args, saved)
        arriving = LogProbsGrads(
            None if grads[0] is None else grads[0].contiguous().view_as(distributions.targets),
            None if grads[1] is None else grads[1].contiguous().view(-1),
        )
        found = self.empty_gradients(backend, args, needs)
        bias_sums: Any = found[2] if found[2] is None else found[2].float()
        into = OutputLayerGrads(rows_or_none(found[0]), found[1], bias_sums)
        if self.by_vendor:
            _in_plan(vendor_backward, layer)(backend, layer, distributions, arriving, into)
        else:
            backend.on(layer.x).linear_log_probs_backward(layer, distributions, arriving, into)
        if bias_sums is not found[2]:
            found[2].copy_(bias_sums)
        return found


def _in_plan(function: Callable[..., None], layer: OutputLayer) -> Callable[..., None]:
    """On the CPU it reads the targets, to skip the ignored rows."""
    return each_time(function) if layer.x.is_cpu else function


def _per_row(args: LogProbsArgs) -> int:
    return args.target.shape[-1] if args.target.dim() == args.x.dim() else 1


def _targets(args: LogProbsArgs) -> Tensor:
    return args.target.long().reshape(args.target.numel() // _per_row(args), _per_row(args))


def _shapes(args: LogProbsArgs) -> list[torch.Size]:
    """Of the outputs."""
    each_target, each_row = args.target.shape, args.x.shape[:-1]
    return [each_target, each_row, each_row, each_target, each_row]


def _lowered(args: LogProbsArgs, saved: Tensors) -> tuple[OutputLayer, Distributions]:
    layer = OutputLayer(rows(args.x), args.weight, dense_or_none(args.bias), args.chunk_classes)
    given = _targets(args).contiguous(), args.ignore_index, args.weight.shape[0]
    shaping = args.scale, args.softcap, args.temperature
    return layer, Distributions(*given, *shaping, saved[0].contiguous(), saved[1].contiguous())


def _logits(args: LogProbsArgs) -> Tensor:
    logits = rows(F.linear(args.x, args.weight, args.bias))
    return logits if logits.dtype == torch.float64 else logits.float()


def _capped(args: LogProbsArgs, logits: Tensor) -> Tensor:
    """The softmax is of this times _factor()."""
    return torch.tanh(logits * (args.scale / args.softcap)) if args.softcap > 0 else logits


def _factor(args: LogProbsArgs) -> float:
    return (args.softcap if args.softcap > 0 else args.scale) / args.temperature


def _around_top(logits: Tensor, factor: float) -> tuple[Tensor, Tensor, Tensor]:
    """The top class, each logit's gap to it, and exp(gap) of the other classes.

    In a sum the top's 1 would round away all that the others have when its probability is near 1.
    """
    largest, top = logits.max(-1, keepdim=True)
    # As in log_softmax, an infinite top gives NaN.
    nothing = 0 * largest.detach()
    gaps = ((logits - largest) * factor).scatter(-1, top, nothing)
    return top, gaps, gaps.exp().scatter(-1, top, nothing)


LOG_PROBS = register(LinearLogProbs())
