"""Attention on the plain matrix tiles.

The device takes seconds to compile each kernel, so a sampled run keeps to the forward pass.
"""

import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend

import xpufuse
from xpufuse.runtime import torch_internals
from xpufuse.testing.conformance import attention_problems, checks
from xpufuse.testing.conformance.attention_sequences import verify_paged
from xpufuse.testing.conformance.tolerance import require_accurate

IN_16_BITS = [each for each in checks() if each.name.startswith("attention_in_16_bits")]
in_full_runs = pytest.mark.skipif(
    os.environ.get("SYCL_EVERY_NTH_CHECK", "1") != "1", reason="its kernels are slow to compile"
)


@pytest.fixture
def on_tiles():
    with xpufuse.portable_kernels(), xpufuse.record() as calls:
        yield
    assert {call.implementation for call in calls if "attention" in call.operator} == {
        "matrix_tiles"
    }


def test_decoding_beside_prefill(target, on_tiles):
    problem = attention_problems.paged([(1, 300), (30, 70), (2, 0)], (6, 2), 24, 7, window=200)
    verify_paged(target, problem.but(dtype=torch.bfloat16))


@in_full_runs
@pytest.mark.parametrize("check", IN_16_BITS, ids=lambda check: check.name)
def test_hard_cases(target, on_tiles, check):
    check.run(target)


class Attends(nn.Module):
    def forward(self, x, mask):
        return F.scaled_dot_product_attention(*x.unbind(), mask)


@in_full_runs
def test_an_optimized_model_trains_masked_attention_as_on_an_xpu(on_tiles, monkeypatch):
    torch.manual_seed(0)
    x, grad = torch.randn(3, 2, 2, 40, 16).bfloat16(), torch.randn(2, 2, 40, 16).bfloat16()
    mask = torch.rand(2, 1, 40, 40) < 0.7

    def train(model, dtype):
        leaf = x.to(dtype, copy=True).requires_grad_()
        out = model(leaf, mask)
        return out, *torch.autograd.grad(out, leaf, grad.to(dtype))

    stock, exact = (train(Attends(), each) for each in (torch.bfloat16, torch.float64))
    monkeypatch.setattr(torch.Tensor, "is_xpu", property(lambda _: True))
    monkeypatch.setattr(torch_internals, "sdpa_backend", lambda *_, **__: SDPBackend.MATH.value)
    ours = train(xpufuse.optimize(Attends()), torch.bfloat16)
    for each in zip(("out", "grad"), ours, stock, exact, strict=True):
        require_accurate(*each)
