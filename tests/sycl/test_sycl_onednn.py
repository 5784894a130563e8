"""What oneDNN is asked to do, as its own log tells, and whether the answers are right."""

import ctypes
import math
from contextlib import contextmanager

import pytest
import torch

import xpufuse
from xpufuse.runtime.backends.sycl_library import chosen_build
from xpufuse.testing.conformance.accuracy import VENDOR_IMAGES
from xpufuse.testing.conformance.cases import ACTIVATIONS, DTYPES, OPERATORS, PRODUCTS
from xpufuse.testing.conformance.harness import FORWARD, evaluate, verify
from xpufuse.testing.conformance.problems import ALL_IMAGES, conv2d

FUSED = {name: each for name, each in PRODUCTS.items() if not each.vendor}
POST_OPS = {"gelu": "eltwise_gelu_erf", "gelu_tanh": "eltwise_gelu_tanh", "silu": "eltwise_swish"}


def each(name, axis):
    return pytest.mark.parametrize(name, axis.values(), ids=axis.keys())


@pytest.fixture
def primitives(capfd):
    """Collects the log line of each matmul and convolution that runs in a block."""
    assert xpufuse.backend_info().name == "sycl"
    onednn = ctypes.CDLL(str(chosen_build().folder / "libxpufuse_onednn.so"))

    @contextmanager
    def collect():
        lines = []
        onednn.dnnl_set_verbose(1)
        try:
            yield lines
        finally:
            onednn.dnnl_set_verbose(0)
        log = capfd.readouterr().out.splitlines()
        lines += [line for line in log if ",exec," in line and ",reorder," not in line]

    return collect


def of_the_warm_call(lines):
    """verify() prepares the call first, with the same primitives. A line ends with its time."""
    untimed, half = [line.rpartition(",")[0] for line in lines], len(lines) // 2
    assert untimed[:half] == untimed[half:]
    return untimed[half:]


@each("problem", FUSED)
@pytest.mark.parametrize("activation", POST_OPS)
def test_inference_is_one_primitive(target, primitives, problem, activation):
    if problem is FUSED["conv2d_contiguous"]:
        # oneDNN's CPU engine adds a residual only to channels-last images.
        problem = problem.without("residual")
    with primitives() as lines:
        verify(target, problem.but(activation=activation), needs=(), passes=(FORWARD,))
    (line,) = of_the_warm_call(lines)
    assert POST_OPS[activation] in line
    assert ("binary_add" in line) == ("residual" in problem.shapes)
    assert "attr-scratchpad:user" in line


@each("problem", FUSED)
@each("dtype", DTYPES)
def test_training_takes_three_optimized_primitives(target, primitives, problem, dtype):
    with primitives() as lines:
        verify(target, problem.but(dtype=dtype))
    assert len(of_the_warm_call(lines)) == 3
    assert not any("post-ops" in line or ",ref:" in line for line in lines)


@each("problem", FUSED)
@each("activation", ACTIVATIONS)
@each("dtype", DTYPES)
def test_inference_is_accurate(target, problem, activation, dtype):
    problem = problem.but(activation=activation, dtype=dtype)
    for variant in (problem, problem.without("residual"), problem.without("bias")):
        verify(target, variant, needs=(), passes=(FORWARD,))


@each("problem", FUSED)
@each("activation", ACTIVATIONS)
def test_inference_on_extreme_values(problem, activation):
    problem = problem.but(activation=activation).without("residual")
    tensors = problem.sample("cpu")
    tensors["weight"].zero_()
    tensors["bias"][:9] = torch.tensor([math.nan, 1e30, -1e30, 1e4, -1e4, 100, -100, 0, 1e-30])
    exact = problem.stock({name: tensor.double() for name, tensor in tensors.items()})
    with xpufuse.record() as calls:
        torch.testing.assert_close(problem.fused(tensors), exact.float(), equal_nan=True)
    assert [call.implementation for call in calls] == ["onednn"]


GEOMETRIES = {
    **VENDOR_IMAGES,
    "one_channel": conv2d((3, 1, 9, 10), 5),
    "one_filter": conv2d((3, 5, 9, 10), 1),
    "channel_multiplier": conv2d((2, 4, 9, 10), 12, groups=4),
    "stride_that_skips_input": conv2d((2, 5, 12, 12), 7, (2, 2), stride=4),
    "padding_beyond_the_filter": conv2d((2, 5, 4, 4), 7, padding=4, stride=2),
}


@each("problem", GEOMETRIES)
@each("layout", {"contiguous": (), "channels_last": ALL_IMAGES, "x": ("x",), "weight": ("weight",)})
def test_takes_every_geometry(target, problem, layout):
    with xpufuse.record() as calls:
        for dtype in DTYPES.values():
            verify(target, problem.but(channels_last=layout, dtype=dtype))
    # On the CPU device, oneDNN's weight gradient of this one would overrun its workspace.
    declined = target.device_type == "cpu" and problem is GEOMETRIES["strided_1x1_few_channels"]
    assert {call.implementation for call in calls} == {"vendor+epilogue" if declined else "onednn"}


@pytest.mark.parametrize("operator", ["linear", "conv2d"])
def test_follows_pytorchs_switch_for_determinism(primitives, monkeypatch, operator):
    problem = OPERATORS[operator]
    for deterministic in (False, True, False):
        monkeypatch.setattr(torch.backends.mkldnn, "deterministic", deterministic)
        with primitives() as lines:
            evaluate(problem.fused, problem.sample("cpu"))
        assert ["attr-deterministic" in line for line in lines] == [deterministic] * 3
