"""What GroupNorm and BatchNorm save: a row of floats for each group.

Backward makes the value before an activation again, from a bias that PyTorch would not have kept.
So forward keeps the bias at the end of the rows, and its owner is free to overwrite it.
"""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor

from xpufuse.runtime.backends import Backend, Plan
from xpufuse.runtime.gradients import Gradients, Needs, Tensors
from xpufuse.runtime.layout import as_if_dense, empty_like
from xpufuse.runtime.operator import Operator
from xpufuse.runtime.verdicts.samples import Sampler

# The mean as a sum of two floats, 1 / sqrt(variance + eps), the variance.
STATS = 4

# Its arguments have a bias, and say with keeps_bias() whether forward keeps it.
N = TypeVar("N", bound=Any)


class GroupedNorm(Operator[N]):
    """Its tensors begin with x, the weight and the bias."""

    # A second derivative reaches the bias through the rows.
    saved = intermediates = 1
    adds_residual = True

    def sample(self, args: N, draw: Sampler) -> N:
        samples, channels, *sides = args.x.shape
        # Two samples alone would leave a channel too few values.
        samples = draw.few(samples) if math.prod(sides) >= 16 else draw.size(samples)
        shape = samples, channels, *map(draw.size, sides)
        tensors = {
            name: draw.like(
                each,
                shape[: each.dim()] if each.dim() > 1 else (channels,),
                positive=name == "variance",
            )
            for name, each in args._asdict().items()
            if isinstance(each, Tensor)
        }
        made: N = args._replace(**tensors)
        return made

    def plan(self, backend: Backend, args: N) -> Plan:
        x = as_if_dense(args.x, args.channels_last)
        return backend.plan(self.name, x, x, args.activation)

    def empty_gradient(self, backend: Backend | None, args: N, position: int) -> Tensor:
        tensor = args[position]
        return empty_like(backend, tensor, args.channels_last and tensor.dim() > 2)

    def rows_of(self, args: N, mean: Tensor, rstd: Tensor, variance: Tensor) -> Tensor:
        stats = torch.stack((mean, torch.zeros_like(mean), rstd, variance), -1).float()
        if not args.keeps_bias():
            return stats
        by_group = args.bias.float().reshape(stats.shape[-2], -1)
        return torch.cat((stats, by_group.expand(*stats.shape[:-1], -1)), -1)

    def as_in_forward(self, args: N, stats: Tensor | None) -> N:
        """With the bias that forward kept, if any."""
        if stats is None or not args.keeps_bias():
            return args
        kept = stats[..., STATS:]
        of_first_sample = kept[:1].sum(0) if kept.dim() == 3 else kept  # There may be none.
        forward: N = args._replace(bias=of_first_sample.flatten().to(args.bias.dtype))
        return forward

    def differentiate(self, args: N, saved: Tensors, grads: Tensors, needs: Needs) -> Gradients:
        return self.pull_back(self.reference, self.as_in_forward(args, saved[0]), grads, needs)

    def through_intermediates(self, args: N, grads: Tensors, needs: Needs) -> Gradients:
        found: Gradients = [None] * len(needs)
        if needs[2] and args.keeps_bias() and grads[0] is not None:
            found[2] = self.as_in_forward(args, grads[0]).bias
        return found
