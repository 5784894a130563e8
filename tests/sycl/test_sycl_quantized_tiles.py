"""Quantized products on the plain tiles, which stand in for XMX."""

import os
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import xpufuse
from xpufuse.ops.quantized import slices
from xpufuse.testing.conformance import checks
from xpufuse.testing.conformance.harness import verify
from xpufuse.testing.conformance.quantized_problems import Layer, quantized

# The device takes seconds to compile a kernel, so CI's share needs only three of them.
NAMES = ["shared_input/many_rows/bf16", "shared_input_with_long_sums"]
if os.environ.get("SYCL_EVERY_NTH_CHECK", "1") == "1":
    NAMES += [
        *(f"many_narrow_rows/{each}" for each in ("nf4/float16", "int8/bfloat16", "int4/float16")),
        *(f"in_place_of_the_residual/{features}" for features in (100, 2100)),
        "non_finite_stays_in_its_row/nf4/fp16",
    ]


@pytest.fixture(autouse=True)
def only_tiles():
    # record() gives a backward pass its forward's name, so the other route is closed too.
    closed = mock.patch.object(slices, "dequantize", side_effect=AssertionError)
    with xpufuse.portable_kernels(), closed, xpufuse.record() as calls:
        yield
    assert {call.implementation for call in calls} == {"tiles"}


@pytest.mark.parametrize("name", NAMES)
def test_check(target, name):
    (check,) = (each for each in checks() if each.name == f"quantized/{name}")
    check.run(target)


@settings(
    max_examples=6,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    sizes=st.tuples(st.integers(13, 64), st.integers(8, 280), st.integers(8, 400)),
    group_size=st.sampled_from([32, 64, 96, 160, 416]),
    symmetric=st.booleans(),
    scale_dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    rank=st.none() | st.integers(1, 20),
)
def test_random_layers(target, sizes, group_size, symmetric, scale_dtype, rank):
    layer = Layer("int4", *sizes[1:], group_size, symmetric, scale_dtype=scale_dtype)
    verify(target, quantized(sizes[:1], layer, rank, dtype=torch.bfloat16))
