"""The quantized kernel that all GPUs share. `make test-cuda` also sanitizes test_small."""

from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import xpufuse
from xpufuse.ops.quantized import slices
from xpufuse.ops.quantized.adapter import Factors
from xpufuse.runtime.backends import backend_for
from xpufuse.testing.conformance import checks
from xpufuse.testing.conformance.harness import verify
from xpufuse.testing.conformance.quantized_problems import Layer, quantized
from xpufuse.testing.conformance.tolerance import in_fp64, require_accurate

KINDS = pytest.mark.parametrize("kind", ["int4", "int8", "nf4"])
CHECKS = [each for each in checks() if each.name.startswith("quantized/")]


@pytest.fixture(autouse=True)
def portable():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the tiles need sm_80")
    with xpufuse.portable_kernels():
        yield


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)
def test_conformance(target, check):
    check.run(target)


@pytest.mark.parametrize(("rows", "dequantizes"), [(1, False), (128, False), (129, True)])
def test_hopper_takes_them_for_a_backward_pass_of_few_rows(target, hopper, rows, dequantizes):
    problem = quantized((rows,), Layer("int4", 4096, 4096), None, dtype=torch.bfloat16)
    watched = mock.patch.object(slices, "dequantize", wraps=slices.dequantize)
    with xpufuse.portable_kernels(False), watched as dequantize:
        verify(target, problem.but(activation=None))
    assert dequantize.called == dequantizes


@KINDS
@settings(
    max_examples=15,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_random_layers(target, kind, data):
    rows = data.draw(st.integers(13, 70) | st.integers(71, 1300))
    channels, columns = (data.draw(st.integers(8, 1500)) for _ in range(2))
    group_size = 32 * data.draw(st.integers(1, 9))
    dtype, scale_dtype = (
        data.draw(st.sampled_from([torch.half, torch.bfloat16])) for _ in range(2)
    )
    layer = Layer(kind, channels, columns, group_size, rows % 2 == 0, scale_dtype=scale_dtype)
    problem = quantized((rows,), layer, data.draw(st.none() | st.integers(1, 140)), dtype=dtype)
    # record() gives a backward pass its forward's name, so the other route is closed too.
    with mock.patch.object(slices, "dequantize") as other, xpufuse.record() as calls:
        verify(target, problem)
    assert {call.implementation for call in calls} == {"tiles"}
    other.assert_not_called()


@KINDS
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "terms", "rank"), [(13, 2093, 3), (131, 328, 136)])
def test_small(kind, backward, dtype, rows, terms, rank):
    """Without cuBLAS, on some of whose 16-bit products racecheck crashes."""
    outputs = 133
    if kind == "nf4":  # Other widths would be stored in another order.
        outputs, terms = (160, terms) if backward else (outputs, terms // 32 * 32)
    layer = Layer(kind, *((terms, outputs) if backward else (outputs, terms)), 96)
    matrix, values = layer.on("cuda")[0].fields(), layer.on("cpu")[1]
    generator = torch.Generator().manual_seed(0)
    shapes = (rows, terms), (rows, rank), (outputs, rank)
    x, hidden, up = (torch.randn(each, generator=generator).to(dtype) for each in shapes)
    out = torch.full((rows, outputs), torch.nan, dtype=dtype, device="cuda")

    backend, operands = backend_for("cuda"), (x.cuda(), matrix, Factors(hidden.cuda(), up.cuda()))
    sizes = rows, matrix.columns, matrix.rows
    assert backend.plan("quantized_linear", out, dtype, kind, *sizes, backward) == ("tiles", None)
    if backward:
        backend.on(out).quantized_linear_backward(*operands, out)
    else:
        backend.on(out).quantized_linear_forward(*operands, {}, out)
    left, right = torch.cat([x, hidden], 1), torch.cat([values.t() if backward else values, up], 1)
    stock = (left.float() @ right.to(dtype).float().t()).to(dtype)
    require_accurate("out", out.cpu(), stock, in_fp64(left) @ in_fp64(right).t())
