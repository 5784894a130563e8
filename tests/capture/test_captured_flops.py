"""The measure of how much work is captured, against PyTorch's own count of FLOPs."""

import copy
import random
from functools import partial

import pytest
import torch
from judging import Net, kernels_of
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import xpufuse
from xpufuse.testing import captured_flops


class Mixed(nn.Module):
    """Every kind of product."""

    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(4, 16, 3, stride=2, padding=1, groups=2)
        self.up = nn.ConvTranspose2d(16, 16, 2, stride=2)
        self.query, self.key, self.gate, self.lift = (nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        x = self.up(self.down(x).relu()).flatten(2).mT[:, None]
        x = F.scaled_dot_product_attention(self.query(x), self.key(x), x)
        x = F.silu(self.gate(x)) * self.lift(x)
        return torch.einsum("bhtd,bhte->bde", x, x) @ x[0, 0].t()


def pytorchs_count(function, *args):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as mode:
        function(*args)
    return mode.get_total_flops()


def test_stock_reads_0_and_a_captured_model_1_for_the_same_flops():
    stock, x = Mixed(), torch.randn(2, 4, 8, 8)
    ours, expected = xpufuse.optimize(copy.deepcopy(stock)), pytorchs_count(stock, x)
    # The first call traces, and the second runs plans.
    for model, share in (stock, 0), (ours, 1), (ours, 1):
        with captured_flops() as flops:
            model(x).sum().backward()
        assert (flops.share, flops.total) == (share, expected)


@pytest.mark.parametrize("seed", range(8))
def test_convolutions_count_as_in_pytorch(seed):
    draw = random.Random(seed)
    rank, groups = draw.randint(1, 3), draw.randint(1, 2)
    options = {name: draw.randint(1, 2) for name in ("stride", "padding", "dilation")}
    x = torch.randn(2, 4, *(draw.randint(5, 9) for _ in range(rank)))
    weight = torch.randn(6, 4 // groups, *(draw.randint(1, 3) for _ in range(rank)))
    theirs, ours = (getattr(each, f"conv{rank}d") for each in (F, xpufuse.functional))
    expected = pytorchs_count(lambda: theirs(x, weight, groups=groups, **options))
    with captured_flops() as flops:
        theirs(x, weight, groups=groups, **options)
        ours(x, weight, groups=groups, **options)
    assert (flops.captured, flops.total) == (expected, 2 * expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("trains", [False, True])
def test_our_operators_count_once_outside_a_graph(dtype, trains):
    x, weight = torch.randn(8, 16, dtype=dtype), torch.randn(24, 16, dtype=dtype)
    labels = torch.randint(24, (8,))
    weight.requires_grad_(trains)
    xpufuse.functional.linear(x, weight)  # Its plan is older than the count.
    with captured_flops() as flops:
        xpufuse.functional.linear(x, weight)
        xpufuse.functional.linear_cross_entropy(x, weight, labels)
        F.linear(x, weight)
    assert (flops.captured, flops.total) == (2 * 2 * 8 * 16 * 24, 3 * 2 * 8 * 16 * 24)


@pytest.mark.parametrize(
    "product",
    [nn.Linear(8, 8), nn.Conv2d(8, 4, 3), lambda x: x @ x.mT],
    ids=["linear", "conv", "matmul"],
)
def test_a_product_counts_with_steps_in_its_epilogue(product):
    stock = Net(lambda m, x: m.product(x).relu() * 0.3 + 1, product=product)
    ours, x = xpufuse.optimize(copy.deepcopy(stock)), torch.randn(2, 8, 8, 8)
    for _ in range(3):
        with captured_flops() as flops, xpufuse.record() as calls:
            ours(x)
        assert len(kernels_of(calls)) == 1
        assert flops.captured == flops.total == pytorchs_count(stock, x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_counts_and_backward_does_not(reentrant):
    layers = nn.Sequential(nn.Linear(16, 24), nn.Tanh())
    with captured_flops() as flops:
        x = torch.randn(8, 16, requires_grad=True)
        checkpoint(layers, x, use_reentrant=reentrant).sum().backward()
    assert flops.total == 2 * 2 * 8 * 16 * 24


@pytest.mark.parametrize("is_captured", [False, True])
def test_a_recomputation_that_stops_inside_an_operator(is_captured):
    layer, x = nn.Linear(16, 16), torch.randn(8, 16, requires_grad=True)
    ours = partial(xpufuse.functional.linear, weight=layer.weight)
    ours = xpufuse.optimize(layer) if is_captured else ours
    with captured_flops() as flops:
        for _ in range(3):
            checkpoint(ours, x, use_reentrant=False).sum().backward()
            F.linear(x, layer.weight)
    assert flops.total - flops.captured == 3 * 2 * 8 * 16 * 16 <= flops.captured
