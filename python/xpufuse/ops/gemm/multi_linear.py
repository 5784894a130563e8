"""Several linear layers on one input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.ops.gemm import layers
from xpufuse.ops.gemm.projections import Projections
from xpufuse.runtime.autocast import autocast_all
from xpufuse.runtime.backends import Backend
from xpufuse.runtime.dispatch import register, route, run_reference
from xpufuse.runtime.gradients import Gradients, Needs, Tensors
from xpufuse.runtime.layout import empty
from xpufuse.runtime.plans import prepared

# In one call of a kernel.
MOST_LAYERS = 4


@prepared
def multi_linear(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] | None = None
) -> tuple[Tensor, ...]:
    """linear(x, weight, bias) for each weight and its bias, which may be None."""
    biases = [None] * len(weights) if biases is None else biases
    if len(biases) != len(weights):
        raise ArgumentError(f"multi_linear: {len(weights)} weights have {len(biases)} biases")
    parameters = [each for at in range(len(weights)) for each in (weights[at], biases[at])]
    outputs: list[Tensor] = []
    for first in range(0, len(weights), MOST_LAYERS):
        outputs += _some_layers(x, parameters[2 * first : 2 * (first + MOST_LAYERS)], first)
    return tuple(outputs)


def _some_layers(x: Tensor, given: list[Any], first: int) -> Sequence[Any]:
    count = len(given) // 2
    given = given + [None] * (2 * (MOST_LAYERS - count))
    if objection := layers.why_not_layers(x, given):
        return run_reference(MULTI_LINEAR, MultiLinearArgs(x, *given), objection)[:count]

    x, *parameters = autocast_all(x, *given)
    for index in range(count):
        weight, bias = parameters[2 * index : 2 * index + 2]
        layers.check_layer("multi_linear", f"layer {first + index}'s ", x, weight, bias, None)
    args = MultiLinearArgs(x, *parameters)
    return route(MULTI_LINEAR, args, originals=layers.originals(x, given))[:count]


class MultiLinearArgs(NamedTuple):
    x: Tensor
    weight0: Tensor
    bias0: Tensor | None
    weight1: Tensor | None
    bias1: Tensor | None
    weight2: Tensor | None
    bias2: Tensor | None
    weight3: Tensor | None
    bias3: Tensor | None
    float32_parameter_grads: bool = False


def _padded(outputs: Sequence[Tensor]) -> Tensors:
    return (*outputs, *[None] * (MOST_LAYERS - len(outputs)))


class MultiLinear(Projections[MultiLinearArgs]):
    arguments = MultiLinearArgs
    outputs = sharing = MOST_LAYERS
    # A layer whose output is not used has no gradients, as in PyTorch.
    sources = (0, 1, 2), (0, 3, 4), (0, 5, 6), (0, 7, 8)

    def reference(self, args: MultiLinearArgs) -> Tensors:
        return _padded([F.linear(args.x, weight, bias) for weight, bias in self.layers(args)])

    def empty_results(
        self, backend: Backend | None, args: MultiLinearArgs, training: bool
    ) -> Tensors:
        shapes = [(*args.x.shape[:-1], weight.shape[0]) for weight, _ in self.layers(args)]
        return _padded([empty(backend, args.x, shape) for shape in shapes])

    def forward(self, backend: Backend, args: MultiLinearArgs, training: bool) -> Tensors:
        outputs = self.empty_results(backend, args, training)
        self.project(backend, args, outputs)
        return outputs

    def backward(
        self, backend: Backend, args: MultiLinearArgs, saved: Tensors, grads: Tensors, needs: Needs
    ) -> Gradients:
        found = self.empty_gradients(backend, args, needs)
        self.project_backward(backend, args, grads, found)
        return found


MULTI_LINEAR = register(MultiLinear("multi_linear"))
