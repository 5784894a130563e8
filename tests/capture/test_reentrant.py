"""A reentrant checkpoint is in the graph as what it is, or else runs as Python."""

import copy
from functools import partial

import pytest
import torch
from judging import DEVICE, Net, judge
from torch import nn
from torch.utils.checkpoint import checkpoint

import xpufuse

reentrant = partial(checkpoint, use_reentrant=True)


def net(function):
    def forward(m, x):
        for _ in range(2):  # No graph can end inside a loop.
            x = function(m, x)
        return (x * 2).tanh()

    block = nn.Sequential(nn.Linear(32, 32), nn.GELU())
    return Net(forward, block=block, other=nn.Linear(32, 32), unread=torch.ones(1))


def with_two_results(m, x):
    y, order, nothing = reentrant(lambda x: (m.block(x), x[:, 0].argsort(), None), x)
    return y + order[:, None] * (nothing is None)


def with_a_closure(m, x):
    y = m.other(x.detach())
    return reentrant(lambda x: m.block(x) * y, x)


def with_no_grad_inside(m, x):
    def scaled(x):
        with torch.no_grad():
            scale = m.other(x)
        return m.block(x) * scale

    return reentrant(scaled, x)


IN_THE_GRAPH = {
    "plain": lambda m, x: reentrant(m.block, x),
    "nested": lambda m, x: reentrant(lambda y: m.other(reentrant(m.block, y)), x),
    "two results": with_two_results,
    "a closure": with_a_closure,
    "no_grad inside": with_no_grad_inside,
    "an overwritten input": lambda m, x: reentrant(m.block, x.mul_(2)),
    "an unread argument": lambda m, x: reentrant(lambda y, _: m.block(y), x.detach(), m.unread),
}
AS_PYTHON = {
    "no argument": lambda m, x: x + reentrant(m.block, x.detach()),
    "asks whether": lambda m, x: reentrant(lambda y: m.block(y) * (1 + torch.is_grad_enabled()), x),
    "it has gradients": lambda m, x: reentrant(lambda y: m.block(y) * (1 + (-y).requires_grad), x),
    "container": lambda m, x: x + reentrant(lambda y: [m.block(y)], x)[0],
    "constant result": lambda m, x: sum(reentrant(lambda y: (m.block(y), y.detach() * 2), x)),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("case", IN_THE_GRAPH)
def test_the_code_around_it_is_fused_too(case):
    _, kernels = judge(net(IN_THE_GRAPH[case]), torch.randn(24, 32))
    assert {"linear_backward", "pointwise_backward"} <= kernels


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reason", AS_PYTHON)
def test_what_one_trace_cannot_follow(reason):
    explanation, kernels = judge(net(AS_PYTHON[reason]), torch.randn(24, 32))
    assert "linear" in kernels
    assert any(reason in note for note in explanation.notes)


def test_it_is_still_reentrant():
    x = torch.randn(24, 32, device=DEVICE, requires_grad=True)
    model = xpufuse.optimize(net(IN_THE_GRAPH["plain"]).to(DEVICE))
    with pytest.raises(RuntimeError, match=r"use_reentrant=True|not compatible"):
        torch.autograd.grad(model(x).sum(), x)
    model = xpufuse.optimize(net(lambda m, x: reentrant(m.other, input=x)).to(DEVICE))
    with pytest.raises(ValueError, match="Unexpected keyword"):
        model(x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_frozen_convolution_whose_result_is_made_to_need_a_gradient(mode):
    def forward(m, x):
        patches = m.embed(x).requires_grad_()
        return patches, m.head(m.mix(patches))

    layers = {name: nn.Conv2d(8, 8, 2) for name in ("embed", "mix", "head")}
    stock = Net(forward, **layers).to(DEVICE)
    stock.embed.requires_grad_(False)
    x, results = torch.randn(2, 8, 6, 6, device=DEVICE), []
    for model in stock, xpufuse.optimize(copy.deepcopy(stock)):
        with mode(), xpufuse.record() as calls:
            patches, out = model(x)
        if out.requires_grad:
            out.square().sum().backward()
        results.append((out, patches, patches.grad, patches.is_leaf, patches.stride()))
    torch.testing.assert_close(*results)
    assert [call.operator for call in calls].count("conv2d") == 3
