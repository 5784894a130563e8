"""activation(batch_norm(x) · weight + bias + skip) + residual"""

from collections.abc import Collection
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.ops.activations import ACTIVATIONS, activate
from xpufuse.ops.norm.aten import aten_weight, copied_by_aten
from xpufuse.ops.norm.stats import STATS, GroupedNorm
from xpufuse.runtime.backends import Backend, Fields
from xpufuse.runtime.derivative import Derivative
from xpufuse.runtime.dispatch import register
from xpufuse.runtime.eligibility import wants_gradient
from xpufuse.runtime.gradients import Gradients, Needs, Tensors
from xpufuse.runtime.layout import dense, dense_or_none, empty_like


class BatchNormArgs(NamedTuple):
    """In backward, `skip` is the output, which tells what ReLU let through."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    skip: Tensor | None
    # Without these two, the batch's own statistics.
    mean: Tensor | None
    variance: Tensor | None
    residual: Tensor | None
    eps: float
    channels_last: bool
    activation: str

    def after_norm(self, z: Tensor) -> Tensor:
        return activate(z if self.skip is None else z + self.skip, self.activation, self.residual)

    def through_relu(self, grads: Tensors) -> Tensor:
        """The skip's gradient."""
        assert self.skip is not None
        grad = reduce(torch.add, [each for each in grads if each is not None])
        return dense(ACTIVATIONS["relu"].backward(grad, self.skip.detach()), self.channels_last)

    def keeps_bias(self) -> bool:
        return self.activation != "none" and self.skip is None and self.bias is not None

    def fields(self, stats: Tensor | None, activation: str) -> Fields:
        """The fields of the C++ BatchNorm."""
        return dict(
            x=dense(self.x, self.channels_last),
            weight=dense_or_none(self.weight),
            bias=dense_or_none(self.bias),
            skip=dense_or_none(self.skip, self.channels_last),
            activation=activation,
            training=self.mean is None,
            stats=dense_or_none(stats),
        )


class Running(NamedTuple):
    """The fields of the C++ RunningStats."""

    mean: Tensor
    variance: Tensor
    momentum: float

    def move_towards(self, stats: Tensor, elements: int) -> None:
        measured = stats[:, 0] + stats[:, 1], stats[:, 3] * (elements / (elements - 1))
        for running, value in zip((self.mean, self.variance), measured, strict=True):
            running.copy_((1 - self.momentum) * running.float() + self.momentum * value)


class BatchNorm(GroupedNorm[BatchNormArgs]):
    name = "batch_norm"
    arguments = BatchNormArgs
    constants = "mean", "variance"

    def reference(self, args: BatchNormArgs, updated: Running | None = None) -> Tensors:
        mean, variance, momentum = updated or (args.mean, args.variance, 0.0)
        weight = aten_weight(args.weight, args.bias)
        z = F.batch_norm(
            args.x, mean, variance, weight, args.bias, args.mean is None, momentum, args.eps
        )
        return (args.after_norm(z),)

    def reference_forward(self, args: BatchNormArgs, training: bool) -> Tensors:
        x = dense(args.x, args.channels_last)
        weight, bias, mean, variance = map(dense_or_none, (*args[1:3], args.mean, args.variance))
        z, own_mean, rstd = torch.native_batch_norm(
            x, weight, bias, mean, variance, mean is None, 0.0, args.eps
        )
        if mean is None or variance is None:
            mean, variance = own_mean, x.float().var([0, *range(2, z.dim())], correction=0)
        else:
            rstd = (variance + args.eps).rsqrt()
        out = dense(args.after_norm(z), args.channels_last)
        return out, self.rows_of(args, mean, rstd, variance)

    def to_save(self, args: BatchNormArgs, results: Tensors) -> Tensors:
        out = None if args.skip is None else results[0]
        return *args[:3], out, args.mean, args.variance, results[-1]

    def unread(self, args: BatchNormArgs) -> Collection[int]:
        return (2,) if wants_gradient(*args[:3]) else (0, 1, 2, 4, 5)

    def borrowed(self, args: BatchNormArgs) -> Collection[int]:
        if not wants_gradient(*args[:3]):
            return ()
        return copied_by_aten(args.x, args.weight, args.channels_last)

    def differentiate(
        self, args: BatchNormArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        if args.skip is None:
            return super().differentiate(args, saved, grads, needs)
        grad, norm = args.through_relu(grads), args._replace(skip=None, activation="none")
        found = super().differentiate(norm, saved, (grad,), (*needs[:3], False, *needs[4:]))
        found[3] = grad if needs[3] else None
        return found

    def empty_results(
        self, backend: Backend | None, args: BatchNormArgs, training: bool
    ) -> Tensors:
        x = args.x
        stats = x.new_empty((x.shape[1], STATS + args.keeps_bias()), dtype=torch.float32)
        return empty_like(backend, x, args.channels_last), stats

    def forward(
        self, backend: Backend, args: BatchNormArgs, training: bool, updated: Running | None = None
    ) -> Tensors:
        out, stats = self.empty_results(backend, args, training)
        running = updated or dict(
            mean=dense_or_none(args.mean), variance=dense_or_none(args.variance)
        )
        residual = dense_or_none(args.residual, args.channels_last)
        backend.on(out).batch_norm_forward(
            args.fields(stats, args.activation), running, args.eps, residual, out
        )
        return out, stats

    def backward(
        self, backend: Backend, args: BatchNormArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        has_skip = args.skip is not None
        if has_skip and not any(needs[:3]):  # Then x was not saved.
            return [None, None, None, args.through_relu(grads), None, None]
        # The skip's gradient is also what the kernel's first pass leaves for its second.
        found = self.empty_gradients(backend, args, (*needs[:3], has_skip, False, False))
        fields = args.fields(saved[0], "none" if has_skip else args.activation)
        named = dict(x=found[0], weight=found[1], bias=found[2], skip=found[3])
        grad, *others = [dense(each, args.channels_last) for each in grads if each is not None]
        second = others[0] if others else None
        backend.on(grad).batch_norm_backward(fields, grad, grads=named, second_grad_out=second)
        return [*found[:3], found[3] if needs[3] else None, None, None]


class ForkedBatchNorm(BatchNorm):
    """In eager calls with a skip: a second output is an alias of the first."""

    outputs = 2

    def __init__(self) -> None:
        self.apply = Derivative(self).apply

    def judged_as(self, args: BatchNormArgs) -> tuple[BatchNorm, BatchNormArgs]:
        return BATCH_NORM, args

    def forward(self, *given: Any, **updated: Any) -> Tensors:
        out, stats = super().forward(*given, **updated)
        return out, out.detach(), stats


BATCH_NORM = register(BatchNorm())
FORKED = ForkedBatchNorm()
