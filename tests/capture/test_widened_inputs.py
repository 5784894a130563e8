"""Casts to fp32 that autocast undoes, as PEFT makes for the adapters of a 16-bit model."""

import copy

import pytest
import torch
from judging import DEVICE, Net
from torch import nn

import xpufuse
from xpufuse.graph.matching import is_cast


def private(net, x):
    return net.layer(x.flip(0).float())


def an_input(net, x):
    return net.layer(x.float())


def overwritten_later(net, x):
    out = net.layer((hidden := x.flip(0)).float())
    return out + hidden.mul_(2)


def read_twice(net, x):
    return net.layer(wide := x.flip(0).float()) + wide


def cut_from_its_history(net, x):
    hidden = x.flip(0)
    with torch.no_grad():
        wide = hidden.float()
    return net.layer(wide) + x


@pytest.mark.parametrize(
    "forward", [private, an_input, overwritten_later, read_twice, cut_from_its_history]
)
def test_a_cast_goes_only_where_nobody_could_tell(graphs, forward):
    stock = Net(forward, layer=nn.Linear(8, 8, bias=False)).to(DEVICE)
    # Small whole numbers, whose products and sums are exact.
    stock.layer.weight.data.random_(-2, 3)
    leaf = torch.randint(-2, 3, (4, 8), device=DEVICE).bfloat16().requires_grad_()
    results = []
    for model in (xpufuse.optimize(copy.deepcopy(stock)), stock):
        with torch.autocast(DEVICE, torch.bfloat16):
            out = model(x := leaf.clone())
        x.detach().zero_()
        results.append([out, *torch.autograd.grad(out.sum(), [leaf, model.layer.weight])])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert any(map(is_cast, graphs[0].graph.nodes)) == (forward is not private)
