"""A region in which nothing would gain stops entering Dynamo, and every other one goes on."""

import copy

import pytest
import torch
from torch import nn

import xpufuse
from xpufuse.capture.capture import Capture
from xpufuse.capture.idle_regions import FIRST_VERDICT, VERDICT_PERIOD


class HandWrittenSilu(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(x)


@pytest.fixture
def captured(kernels, monkeypatch):
    """Calls a model some times, and says how many of the calls went through Dynamo."""
    entries, run = [], Capture.run
    monkeypatch.setattr(Capture, "run", lambda *args: entries.append(None) or run(*args))

    def count(model, x, times):
        entries.clear()
        for _ in range(times):
            model(x)
        return len(entries)

    with xpufuse.force_kernels(False):
        yield count


def small(activation=nn.ReLU):
    return nn.Sequential(nn.Linear(128, 128), activation(), nn.Dropout(), nn.Linear(128, 4))


def test_a_small_model_trains_as_pytorchs_before_and_after_the_verdict(captured):
    stock, x = small(), torch.randn(4, 128)
    ours = xpufuse.optimize(copy.deepcopy(stock))
    for model in (ours, stock):
        torch.manual_seed(0)
        for _ in range(FIRST_VERDICT + 2):
            model(x).square().sum().backward()
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        assert torch.equal(mine.grad, theirs.grad)
    assert captured(ours, x, VERDICT_PERIOD) == 1


def test_a_declined_convolution_is_no_gain_by_itself(captured):
    model = xpufuse.optimize(nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU()))
    assert captured(model, torch.randn(2, 2, 8, 8), FIRST_VERDICT + 2) == FIRST_VERDICT


def test_the_verdict_is_for_one_signature_and_hides_nothing(captured):
    model, x = xpufuse.optimize(small()), torch.randn(4, 128)
    assert captured(model, x, FIRST_VERDICT + 2) == FIRST_VERDICT
    with xpufuse.force_kernels():
        assert captured(model, x, 1) == 1
    with xpufuse.record() as calls:
        model(x)
    assert [call.backend for call in calls if call.operator == "linear"] == ["torch"] * 2
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda each: each):
        assert captured(model, x, 1) == 1
    assert captured(model, torch.randn(4096, 128), FIRST_VERDICT + 2) == FIRST_VERDICT + 2


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: small(HandWrittenSilu), (4, 128)),
        (lambda: nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4)).eval(), (1, 2, 8, 8)),
    ],
    ids=["formula", "convolution"],
)
def test_a_graph_that_gains_without_kernels_is_kept(captured, make, shape):
    times = FIRST_VERDICT + 2
    assert captured(xpufuse.optimize(make()), torch.randn(shape), times) == times
