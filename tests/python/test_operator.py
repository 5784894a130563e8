"""What an operator gets from its reference alone, and what the operators' code must not know."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import xpufuse
from xpufuse import functional as X
from xpufuse.llm import quantize
from xpufuse.runtime.backends import backend_for
from xpufuse.runtime.dispatch import register, route
from xpufuse.runtime.operator import Operator

PACKAGE = Path(xpufuse.__file__).parent


class SpreadArgs(NamedTuple):
    x: Tensor
    weight: Tensor | None
    dim: int


class Spread(Operator[SpreadArgs]):
    name = "spread"
    arguments = SpreadArgs
    outputs = 2

    def reference(self, args):
        x = args.x if args.weight is None else args.x * args.weight
        return x.var(args.dim), x.sin()

    def plan(self, backend, args):
        return backend.plan("spread", args.x)


SPREAD = register(Spread())


def test_a_back_end_declines_a_kernel_that_it_lacks(cpu):
    x = torch.randn(3, 5)
    with xpufuse.record() as calls:
        found = route(SPREAD, SpreadArgs(x, None, 1))
    assert [call.declined for call in calls] == [{"fused": "there is no kernel"}]
    torch.testing.assert_close(found, (x.var(1), x.sin()))


def stepped(optimizer):
    def call(x, weight):
        parameter = torch.nn.Parameter(weight.clone())
        parameter.grad, made = x, optimizer([parameter], lr=0.1)
        made.step(), made.step()
        return parameter

    return call


def cached(x, _):
    keys, values = torch.zeros(2, 2, 1, 16, 32)
    X.write_paged_cache(x[:, None], -x[:, None], keys, values, torch.arange(32))
    return (keys - values).view(32, 32)


# A call of ours, and PyTorch's.
UNPLANNED = {
    "sgd_step": (stepped(xpufuse.optim.SGD), stepped(torch.optim.SGD)),
    "adam_step": (stepped(xpufuse.optim.Adam), stepped(torch.optim.Adam)),
    "write_paged_cache": (cached, lambda x, _: 2 * x),
    "gate_forward": (
        lambda x, w: X.gated_linear(x, w, w, activation="silu"),
        lambda x, w: F.silu(x @ w.T) * (x @ w.T),
    ),
    "dequantize": (
        lambda x, w: X.quantized_linear(x, quantize(w, "int8")),
        lambda x, w: x @ quantize(w, "int8").dequantize().T,
    ),
}


@pytest.mark.parametrize("kernel", UNPLANNED)
def test_a_back_end_may_lack_a_kernel_that_has_no_plan(kernel, cpu, monkeypatch):
    backend, (x, weight) = backend_for("cpu"), torch.linspace(-1, 1, 2048).view(2, 32, 32)
    assert backend.kernels.has_kernel(backend.stream(x), kernel)
    assert not backend.kernels.has_kernel(backend.stream(x), "spread")
    monkeypatch.setattr(backend.kernels, "has_kernel", lambda _, name: name != kernel)
    ours, stock = UNPLANNED[kernel]
    with xpufuse.record() as calls:
        torch.testing.assert_close(ours(x, weight), stock(x, weight))
    assert {call.declined["fused"] for call in calls} == {f"the back end has no {kernel} kernel"}


def test_the_registered_operator_has_the_references_derivatives(cpu):
    def registered(x, weight):
        return torch.ops.xpufuse.spread(x, weight, 0, True)

    generator = torch.Generator().manual_seed(0)
    leaves = [
        torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=True)
        for shape in ((3, 2), (2,))
    ]
    assert torch.autograd.gradcheck(registered, leaves)
    assert torch.autograd.gradgradcheck(registered, leaves)


def test_the_registered_operator_has_the_references_shapes(cpu):
    outputs = torch.ops.xpufuse.spread(torch.empty(3, 5, device="meta"), None, 1, False)
    assert [each.shape for each in outputs] == [(3,), (3, 5)]


def test_the_operators_name_no_back_end():
    names = re.compile(r"\.is_(cuda|xpu)\b|backend\.name\b|backends\.(cpu|cuda|sycl)\b")
    paths = [*(PACKAGE / "ops").rglob("*.py")]
    assert paths
    assert [path for path in paths if names.search(path.read_text("utf-8"))] == []
