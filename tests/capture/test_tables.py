"""A table of positions or frequencies is PyTorch's to the last bit."""

import math

import pytest
import torch
from judging import DEVICE, Net, explained, fused

import xpufuse


def sinusoids(x):
    exponents = -math.log(10000) * torch.arange(128.0, device=x.device) / 127
    return (x[:, None] * exponents.exp()).sin()


def buckets(x):
    """As T5's relative positions."""
    distances = torch.arange(8, 8 + len(x), device=x.device).float()
    return torch.cat([(torch.log(distances / 8) / math.log(n) * 8).long() for n in (4, 8, 16, 32)])


@pytest.mark.parametrize("table", [sinusoids, buckets])
def test_it_keeps_its_rounding(table):
    x = torch.arange(1000.0, device=DEVICE)
    model = xpufuse.optimize(Net(lambda _, x: table(x)))
    assert torch.equal(model(x), table(x))
    assert not fused(explained(model, x))


def test_a_chain_that_only_reads_one_is_fused():
    model = Net(lambda _, x: (torch.arange(8.0, device=x.device).exp() * x).tanh())
    assert fused(explained(model, torch.randn(8, device=DEVICE))) == ["pointwise + mul + tanh"]
