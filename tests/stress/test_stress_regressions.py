"""What the random cases found, as a user would meet it."""

import copy

import pytest
import torch
from torch import nn

import xpufuse


@pytest.mark.parametrize("channels", [4, 12])
def test_a_strided_1x1_convolution_of_few_channels_trains(set_threads, channels):
    """Channels-last, oneDNN would overrun its workspace: with under 8 on AVX2, or 16 on AVX-512."""
    set_threads(2)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, channels, 3), nn.ReLU(), nn.Conv2d(channels, 8, 1, 2))
    x, exact = torch.randn(32, 3, 34, 34), copy.deepcopy(model).double()
    exact(x.double()).square().mean().backward()
    xpufuse.optimize(model)
    for _ in range(2):  # The second time, what was declined is remembered.
        model.zero_grad()
        with xpufuse.force_kernels(False):
            model(x).square().mean().backward()
        torch.testing.assert_close(model[2].weight.grad, exact[2].weight.grad.float())
