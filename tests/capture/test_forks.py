"""A residual block's output has two readers, and its backward pass adds their gradients."""

import copy

import pytest
import torch
from judging import DEVICE, Net, assert_same_results, judge
from torch import nn

import xpufuse


def two_blocks(between=lambda h: ()):
    def forward(m, x):
        h = (m.first(x) + x).relu()
        kept = between(h)
        return (m.second(m.conv(h)) + h).relu(), *kept

    norms = {name: nn.BatchNorm2d(8) for name in ("first", "second")}
    return Net(forward, conv=nn.Conv2d(8, 8, 1, bias=False), **norms)


def count_forks(graphs):
    names = (getattr(node.target, "__name__", "") for each in graphs for node in each.graph.nodes)
    return sum(name == "forked_batch_norm" for name in names)


@pytest.mark.parametrize("training", [True, False])
def test_a_block_with_two_readers_is_forked(graphs, training):
    _, kernels = judge(two_blocks().train(training), torch.randn(4, 8, 5, 5), fold_batch_norm=False)
    assert "batch_norm_backward" in kernels
    assert count_forks(graphs)


def test_a_block_whose_output_is_returned_keeps_one_gradient(graphs):
    model = xpufuse.optimize(two_blocks(lambda h: (h,)).to(DEVICE))
    out, h = model(torch.randn(4, 8, 5, 5, device=DEVICE))
    assert torch.autograd.grad(out.sum(), h)[0].any()
    assert not count_forks(graphs)


def test_second_derivatives_pass_through_both_readers():
    def penalized(model, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x)[0].sin().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return {"x": x.grad, **{name: each.grad for name, each in model.named_parameters()}}

    model, x = two_blocks().to(DEVICE), torch.randn(4, 8, 5, 5, device=DEVICE)
    stock = penalized(copy.deepcopy(model), x)
    exact = penalized(copy.deepcopy(model).double(), x.double())
    assert_same_results(penalized(xpufuse.optimize(model), x), stock, exact)
