"""report() and captured_flops() under replay, whose calls no profiler sees."""

import comparing
import torch
from torch import nn

import xpufuse
from xpufuse.testing import captured_flops


def test_replayed_calls_are_counted_and_stay_replayed():
    layers = [each for _ in range(4) for each in (nn.Linear(16, 16), nn.GELU())]
    model = xpufuse.optimize(nn.Sequential(*layers).to(comparing.DEVICE))
    x = torch.randn(8, 16, device=comparing.DEVICE)

    def step():
        model.zero_grad()
        model(x).sum().backward()

    for _ in range(6):
        step()
    report = xpufuse.report(model)
    assert (report.captured_share, report.fused) == (1, {"linear + gelu": 24})
    assert report.replays > 0
    with captured_flops() as flops:
        step()
    assert (flops.share, flops.total) == (1, 4 * 2 * 8 * 16 * 16)
    assert xpufuse.report(model).replays == report.replays + 1
