"""The tensor cores' kernels. racecheck crashes on some of cuBLAS's 16-bit products in these."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import xpufuse
from xpufuse.testing.conformance.harness import verify
from xpufuse.testing.conformance.quantized_problems import Layer, quantized

sixteen_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def verify_quantized(target, problem, kernel):
    with xpufuse.record() as calls:
        verify(target, problem)
    assert [call.implementation for call in calls if call.operator == "quantized_linear"] == [
        kernel
    ]


@sixteen_bits
@settings(
    max_examples=12,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(
    rows=st.integers(1, 24),
    channels=st.integers(8, 300),
    words=st.integers(1, 700),
    group_size=st.sampled_from([32, 64, 128, 512, None]),
    symmetric=st.booleans(),
)
def test_random_int4_decoding(target, hopper, dtype, rows, channels, words, group_size, symmetric):
    layer = Layer("int4", channels, 8 * words, group_size or 8 * words, symmetric)
    problem = quantized((rows,), layer, None, dtype=dtype)
    verify_quantized(target, problem, "decode" if rows == 1 else "tensor_cores")


@sixteen_bits
@pytest.mark.parametrize("kind", ["int4", "int8", "nf4"])
@pytest.mark.parametrize(
    ("rows", "columns", "channels", "rank"),
    [(33, 4128, 130, None), (140, 229, 77, 67), (500, 128, 8570, 8), (1300, 672, 3400, None)],
    ids=["in_slices", "unaligned", "tall_tiles", "more_tiles_than_multiprocessors"],
)
def test_quantized_tiles(target, hopper, dtype, kind, rows, columns, channels, rank):
    problem = quantized((rows,), Layer(kind, channels, columns, 32), rank, dtype=dtype)
    verify_quantized(target, problem, "tensor_cores")
