import pytest

import myops_xpu
from xpufuse.testing.conformance import problems
from xpufuse.testing.conformance.harness import verify

LINEAR = problems.linear((37, 45), 35, activation="gelu")


def test_linear_gelu(cpu):
    def call(tensors):
        return myops_xpu.linear_gelu(x=tensors["x"], w=tensors["weight"], b=tensors["bias"])

    verify(cpu, LINEAR.without("residual"), ours=call)


def test_linear_gelu_residual(cpu):
    verify(cpu, LINEAR, ours=lambda tensors: myops_xpu.linear_gelu_residual(**tensors))


@pytest.mark.parametrize(
    "options", [{}, {"stride": [2, 1], "padding": [1, 2], "dilation": [1, 2], "groups": 3}]
)
def test_conv2d_silu(cpu, options):
    problem = problems.conv2d((2, 6, 9, 11), 21, activation="silu", **options).without("residual")
    verify(cpu, problem, ours=lambda tensors: myops_xpu.conv2d_silu(**tensors, **options))
