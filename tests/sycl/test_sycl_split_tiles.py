"""The split product on the plain tiles, which differ from XMX's only in multiplying."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import xpufuse
from xpufuse import functional
from xpufuse.testing import split_products
from xpufuse.testing.conformance import problems
from xpufuse.testing.conformance.harness import verify

assert_each_is_right = partial(
    split_products.require_each_right, "cpu", functional.linear, F.linear
)
# Rows, inputs and outputs: whole vectors and not, several tiles each way, and sums in slices.
SIZES = [(70, 64, 132), (33, 130, 21), (5, 700, 12)]


@pytest.fixture(autouse=True, scope="module")
def _on_tiles():
    with xpufuse.portable_kernels():
        yield


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_with_an_epilogue(target, sizes):
    with xpufuse.record() as calls:
        verify(target, problems.linear(sizes[:2], sizes[2]))
    assert [call.implementation for call in calls] == ["split_tiles"] * 2


@settings(max_examples=12, derandomize=True, database=None, deadline=None)
@given(
    sizes=st.sampled_from(SIZES),
    exponents=st.tuples(*[st.sampled_from([0, 2, 5, 8])] * 3),
    density=st.sampled_from([1, 0.5, 0.02]),
    seed=st.integers(0, 1000),
)
def test_opposite_scales_along_every_sum(sizes, exponents, density, seed):
    torch.manual_seed(seed)
    assert_each_is_right(split_products.with_opposite_scales(sizes, exponents, density))


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("value", [-torch.inf, torch.nan, 2e37])
def test_an_extreme_value_reaches_only_its_own_products(operand, value):
    torch.manual_seed(0)
    operands = [each * (torch.rand_like(each) < 0.7) for each in split_products.matrices(*SIZES[1])]
    operands[operand][17, 20] = value
    assert_each_is_right(operands)


def test_small_integers_are_exact():
    torch.manual_seed(0)
    operands = [(each * 4).round() for each in split_products.matrices(*SIZES[1])]
    ours, stock = (split_products.three_passes(f, *operands) for f in (functional.linear, F.linear))
    assert all(map(torch.equal, ours, stock))


@pytest.mark.parametrize("terms", [5, 32])
def test_short_sums_are_not_split(terms):
    torch.manual_seed(0)
    split_products.require_short_sums_unsplit("cpu", functional.linear, terms)


@settings(max_examples=12, derandomize=True, database=None, deadline=None)
@given(rows=st.integers(8, 200), terms=st.integers(1, 32), outputs=st.integers(8, 600))
def test_short_sums_with_an_epilogue(target, rows, terms, outputs):
    verify(target, problems.linear((rows, terms), outputs))


def test_the_switches_choose_the_product():
    x, weight, _ = split_products.matrices(*SIZES[0])
    with xpufuse.record() as calls:
        with xpufuse.portable_kernels(False):
            functional.linear(x, weight)
        with xpufuse.split_fp32(False):
            assert torch.equal(functional.linear(x, weight), F.linear(x, weight))
    assert calls[0].implementation == "onednn"
    assert calls[1].declined["fused"] == "split_fp32 is off"
