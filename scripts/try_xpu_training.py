"""Trains with the installed wheel on SYCL's CPU device, beside the same model in fp64.

The arguments are the version of Intel's runtime, and what should run the convolution.
"""

import copy
import importlib.metadata
import shutil
import sys
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn

import xpufuse


def train(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, labels: Tensor) -> Tensor:
    losses = []
    for _ in range(5):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


def main(runtime: str, products: str) -> None:
    assert not any(map(shutil.which, ("icpx", "c++", "g++", "cc", "ocloc")))
    assert importlib.metadata.version("torch").endswith("+xpu"), "pip replaced torch"
    assert importlib.metadata.version("intel-sycl-rt") == runtime, "pip replaced torch's runtime"
    torch.version.xpu = "{}{:0>2}{:0>2}".format(*runtime.split("."))

    torch.manual_seed(0)
    images = nn.Conv2d(3, 16, 3), nn.SiLU(), nn.GroupNorm(4, 16), nn.Flatten()
    model = nn.Sequential(*images, nn.Linear(576, 64), nn.GELU(), nn.Linear(64, 10))
    exact = copy.deepcopy(model).double()
    x, labels = torch.randn(32, 3, 8, 8), torch.randint(10, (32,))
    wanted = train(exact, torch.optim.SGD(exact.parameters(), 0.1, 0.9), x.double(), labels)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    with xpufuse.force_kernels(), xpufuse.record() as calls:
        found = train(*xpufuse.optimize(model, optimizer=optimizer), x, labels)
    assert found[-1] < found[0]
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=0)

    assert {call.backend for call in calls} == {"sycl"}, calls
    ran = {call.operator: call.implementation for call in calls}
    assert ran["conv2d"] == ran["conv2d_backward"] == products, ran
    assert {"linear_backward", "group_norm_backward", "sgd"} <= set(ran), ran
    for path in (Path(each.path) for each in psutil.Process().memory_maps()):
        if path.name.startswith(("libxpufuse", "libsycl", "libdnnl", "libtbb")):
            assert path.is_relative_to(Path(sys.prefix).resolve()), path
    print(f"The losses match fp64, with {ran}")


if __name__ == "__main__":
    main(*sys.argv[1:])
