"""Runs a model optimized, as it is, and in fp64, and holds the first to the accuracy rule."""

import contextlib
import copy
import io

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import xpufuse
from xpufuse.capture.forward import region_of
from xpufuse.testing.conformance.tolerance import FP32_FLOOR, WINOGRAD_FLOOR, require_accurate

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

traces_transformers = pytest.mark.skipif(
    torch.__version__ < "2.6", reason="Dynamo cannot trace the masks and caches of transformers 5"
)


class Net(nn.Module):
    """forward(self, *inputs) over the given layers and parameters."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if isinstance(part, torch.Tensor) else part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def explained(model, *inputs, **keywords):
    with contextlib.redirect_stdout(io.StringIO()):
        return xpufuse.explain(model, *inputs, **keywords)


def refusals(model):
    """Why some of an optimized model's code is in no graph, a line for each reason."""
    captures = region_of(model).optimized.captures.values()
    return "\n".join(dict.fromkeys(line for each in captures for line in each.refusals))


def kernels_of(calls):
    return {call.operator for call in calls if call.implementation != "reference"}


def results(model, inputs, dtype=torch.float32):
    """The outputs, every gradient and every buffer, by name."""
    inputs = [
        x.detach().to(dtype, copy=True).requires_grad_() if x.is_floating_point() else x
        for x in inputs
    ]
    model.zero_grad()
    torch.manual_seed(1)
    outputs = tree_leaves(model(*[x.clone() for x in inputs]))
    generator = torch.Generator().manual_seed(2)
    losses = [
        (out * torch.randn(out.shape, generator=generator).to(out)).sum()
        for out in outputs
        if out.requires_grad
    ]
    if losses:
        sum(losses).backward()
    return {
        **{f"output {index}": out for index, out in enumerate(outputs)},
        **{f"input {index}.grad": x.grad for index, x in enumerate(inputs)},
        **{f"{name}.grad": parameter.grad for name, parameter in model.named_parameters()},
        **{name: buffer.clone() for name, buffer in model.named_buffers()},
    }


def strides_of(tensor):
    """Those that lead to an element."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def floor_for(model):
    """Only a 3×3 convolution may be Winograd's."""
    filters = (each.kernel_size for each in model.modules() if isinstance(each, nn.Conv2d))
    return WINOGRAD_FLOOR if (3, 3) in filters else FP32_FLOOR


def on_each_route(model, check):
    """Calls check() as a user's model would run, and then with the kernels forced.

    Each run starts from the same state, and all share one capture. Returns the last one's calls.
    """
    tensors = [*model.parameters(), *model.buffers()]
    state = [(each, each.detach().clone()) for each in tensors if type(each.data) is torch.Tensor]
    # The second time, the operators remember what they have declined.
    for _ in range(2):
        with xpufuse.force_kernels(False):
            check()
        for tensor, before in state:
            tensor.detach().copy_(before)
    with xpufuse.force_kernels(), xpufuse.record() as calls:
        check()
    return calls


def assert_same_results(ours, stock, exact, floor=FP32_FLOOR):
    assert ours.keys() == stock.keys()
    for name, expected in stock.items():
        if expected is None:
            assert ours[name] is None, name
        elif expected.is_floating_point():
            require_accurate(name, ours[name], expected, exact[name], floor)
        else:
            assert torch.equal(ours[name], expected), name


def judge(model, *inputs, **options):
    """Optimizes the model. Returns its Explanation, and the operators whose kernels ran."""
    model.to(DEVICE)
    inputs = [x.to(DEVICE) for x in inputs]
    stock = results(copy.deepcopy(model), inputs)
    exact = results(copy.deepcopy(model).double(), inputs, torch.float64)
    xpufuse.optimize(model, **options)

    def check():
        ours = results(model, inputs)
        assert_same_results(ours, stock, exact, floor_for(model))
        for name in (each for each in ours if each.startswith("output")):
            assert strides_of(ours[name]) == strides_of(stock[name]), name

    calls = on_each_route(model, check)
    alike = [x.clone().requires_grad_(x.is_floating_point()).clone() for x in inputs]
    return explained(model, *alike), kernels_of(calls)


def fused(explanation):
    return [entry.pattern for entry in explanation.fused]
