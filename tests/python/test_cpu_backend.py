"""The choice of instruction set, and what is particular to the CPU's kernels."""

import pytest
import torch

import xpufuse
from xpufuse import _cpu
from xpufuse.functional import linear


def test_the_best_instruction_set_is_the_default(unloaded):
    assert xpufuse.backend_info("cpu") == ("cpu", True, _cpu.instruction_sets()[0])
    assert _cpu.instruction_sets()[-1] == "baseline"
    if torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        assert "avx2" in _cpu.instruction_sets()


@pytest.mark.parametrize("name", _cpu.instruction_sets())
def test_the_environment_forces_an_instruction_set(unloaded, monkeypatch, name):
    monkeypatch.setenv("XPUFUSE_CPU_ISA", f"{name.upper()} ")
    assert xpufuse.backend_info("cpu").detail == name


def test_an_instruction_set_that_cannot_run_is_refused(unloaded, monkeypatch):
    monkeypatch.setenv("XPUFUSE_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match=r"XPUFUSE_CPU_ISA is 'mmx', but .* runs .*baseline"):
        linear(torch.ones(2, 2), torch.ones(2, 2))


@pytest.mark.usefixtures("target")
@pytest.mark.parametrize(("activation", "end"), [("gelu", -10.0), ("gelu_tanh", -8.05)])
def test_gelus_tail_is_accurate_until_it_ends_far_above_the_subnormals(activation, end):
    bias = torch.linspace(-15, -3, 1000, requires_grad=True)
    with xpufuse.record() as calls:
        out = linear(torch.zeros(8, 8), torch.zeros(1000, 8), bias, activation=activation)[0]
        (slope,) = torch.autograd.grad(out.sum(), bias)
    assert [call.implementation for call in calls] == ["packed"] * 2

    x = bias.detach().double().requires_grad_()
    if activation == "gelu":
        exact = x * torch.erfc(-x / 2**0.5) / 2
    else:
        exact = x * torch.sigmoid((8 / torch.pi) ** 0.5 * (x + 0.044715 * x**3))
    (exact_slope,) = torch.autograd.grad(exact.sum(), x)
    kept, cut = x > end + 0.02, x < end - 0.02
    for ours, expected in ((out, exact), (slope, exact_slope)):
        torch.testing.assert_close(ours[kept].double(), expected[kept], rtol=2e-5, atol=0)
        assert not ours[cut].any()
        assert expected[cut].abs().max() < 1e-19
