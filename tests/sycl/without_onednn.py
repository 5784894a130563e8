"""Checks each user of the products against fp64, in a process where oneDNN does not work."""

import copy
import sys

import torch
from torch import nn

import xpufuse
from xpufuse.testing.conformance import Target
from xpufuse.testing.random_cases import run_case

USERS = (
    *("linear", "linear_chain", "matmul", "conv2d", "conv2d_chain", "gated", "multi_linear"),
    *("linear_cross_entropy", "linear_log_probs", "quantized_linear", "attention"),
)


def step_in_backward():
    model = nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 8))
    exact, x = copy.deepcopy(model).double(), torch.randn(4, 24)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, exact)]
    xpufuse.optim.in_backward.enable(model, optimizers[0])
    for _ in range(4):
        for each, optimizer in zip((model, exact), optimizers, strict=True):
            optimizer.zero_grad()
            each(x.to(each[0].weight.dtype)).square().mean().backward()
            optimizer.step()
    for ours, wanted in zip(model.parameters(), exact.parameters(), strict=True):
        torch.testing.assert_close(ours, wanted.float())


def main(seeds):
    torch.manual_seed(0)
    with xpufuse.force_kernels(), xpufuse.record() as calls:
        step_in_backward()
        for family in USERS:
            for seed in range(seeds):
                run_case(family, seed, Target("cpu", "sycl"))
    ran = {call.implementation for call in calls if call.backend == "sycl"}
    assert "onednn" not in ran
    assert {"vendor+epilogue", "vendor+loss"} <= ran, ran
    print(*{why for call in calls for why in call.declined.values()}, sep="\n")


if __name__ == "__main__":
    main(int(sys.argv[1]))
