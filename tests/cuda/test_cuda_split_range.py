"""Each element of a split product, beside the products that feed it, over fp32's whole range."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import xpufuse
from xpufuse import functional
from xpufuse.optim import in_backward
from xpufuse.optim.early_steps import TRIAL_STEPS
from xpufuse.testing import split_products
from xpufuse.testing.split_products import SHARE_OF_PRODUCTS, matrices, three_passes

pytestmark = pytest.mark.usefixtures("target")

# Rows, inputs and outputs: each tile width, either operand split beforehand, and sums in slices.
SIZES = [(200, 300, 260), (300, 130, 90), (60, 2500, 37), (2500, 70, 64)]
GEOMETRIES = {
    "3x3": ((2, 40, 13, 11), (50, 40, 3, 3), {"padding": 1}),
    "strided": ((2, 40, 13, 14), (50, 40, 3, 3), {"padding": 1, "stride": 2}),
    "dilated": ((2, 33, 15, 14), (20, 33, 3, 2), {"dilation": 2, "stride": (3, 1)}),
    "few_channels": ((2, 3, 20, 21), (70, 3, 5, 5), {"padding": 2, "stride": 2}),
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


assert_each_is_right = partial(split_products.require_each_right, "cuda")
for_linear = pytest.mark.usefixtures("either_split")
for_hopper = pytest.mark.usefixtures("hopper")


def images(name):
    x, weight, options = GEOMETRIES[name]
    x, weight = torch.randn(x), torch.randn(weight)
    operands = [x, weight, torch.randn_like(F.conv2d(x, weight, **options))]
    return partial(functional.conv2d, **options), partial(F.conv2d, **options), operands


@pytest.mark.parametrize("exponent", [2, 4, 5, 6, 7, 9, 12, 18])
@for_linear
def test_large_features_with_small_weights(exponent):
    x, weight, grad = matrices(4096, 256, 1024)
    x[:, ::64] *= 10.0**exponent
    weight[:, ::64] /= 10.0**exponent
    assert_each_is_right(functional.linear, F.linear, [x, weight, grad])


@settings(
    max_examples=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    sizes=st.sampled_from(SIZES),
    exponents=st.tuples(*[st.sampled_from([0, 2, 5, 8])] * 3),
    density=st.sampled_from([1, 0.5, 0.02]),
    seed=st.integers(0, 1000),
)
@for_linear
def test_opposite_scales_along_every_sum(sizes, exponents, density, seed):
    torch.manual_seed(seed)
    operands = split_products.with_opposite_scales(sizes, exponents, density)
    assert_each_is_right(functional.linear, F.linear, operands)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan, 1e30, 2e37])
@for_linear
def test_an_extreme_value_reaches_only_its_own_products(sizes, operand, value):
    operands = [each * (torch.rand_like(each) < 0.7) for each in matrices(*sizes)]
    operands[operand][17, 30] = value
    assert_each_is_right(functional.linear, F.linear, operands)


@pytest.mark.parametrize("operand", range(3))
@for_linear
def test_values_near_the_subnormals(operand):
    operands = [each * 1e8 for each in matrices(*SIZES[0])]
    operands[operand] *= 1e-44
    assert_each_is_right(functional.linear, F.linear, operands)


@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@for_hopper
def test_convolutions_with_opposite_scales(name, layout):
    ours, stock, (x, weight, grad) = images(name)
    x[:, ::7] *= 1e9
    weight[:, ::7] /= 1e9
    weight[::9] *= 1e9
    grad[:, ::9] /= 1e9
    x[0, :, 5, 5] *= 1e9
    grad[0, :, :8, :8] /= 1e9
    operands = [each.contiguous(memory_format=layout) for each in (x, weight, grad)]
    assert_each_is_right(ours, stock, operands)


@pytest.mark.parametrize("name", GEOMETRIES)
@pytest.mark.parametrize("operand", [0, 2])
@pytest.mark.parametrize("value", [torch.inf, torch.nan, 1e30])
@for_hopper
def test_an_extreme_pixel_reaches_only_its_own_windows(name, operand, value):
    ours, stock, operands = images(name)
    operands[operand][1, 2, 3, 4] = value
    assert_each_is_right(ours, stock, operands)


@for_linear
def test_a_sum_that_is_made_again_gets_its_epilogue():
    x, weight, grad = (each.cuda() for each in matrices(*SIZES[0]))
    x[:, ::64] *= 1e12
    weight[:, ::64] /= 1e12
    x[::50] *= 1e-12
    grad[::50] *= 1e12
    bias, residual = torch.randn_like(grad[0]), torch.randn_like(grad)

    def stock(x, weight):
        return F.silu(F.linear(x, weight / 16, bias.double())) + residual

    def ours(x, weight):
        return functional.linear(x, weight / 16, bias, activation="silu", residual=residual)

    with xpufuse.record() as calls:
        results = three_passes(ours, x, weight, grad)
    assert [call.implementation for call in calls] == [split_products.split_kernel()] * 2
    exact = three_passes(stock, x.double(), weight.double(), grad.double())
    for result, expected, dim in zip(results, exact, (1, 1, 0), strict=True):
        assert ((result - expected).norm(dim=dim) <= 2e-6 * expected.norm(dim=dim)).all()


@for_hopper
def test_a_step_inside_the_product():
    x, weight, grad = (each.cuda() for each in matrices(128, 512, 1024))
    x[::64] *= 1e12
    grad[::64] /= 1e12
    layer = nn.Linear(512, 1024, bias=False, device="cuda")
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    in_backward.enable(layer, optimizer)
    for _ in range(TRIAL_STEPS + 1):
        layer.weight.data.copy_(weight)
        optimizer.zero_grad()
        with xpufuse.record() as calls:
            in_backward.linear(x, layer.weight).backward(grad)
            optimizer.step()
    assert "from factors" in [call.implementation for call in calls]
    x, grad = x.double(), grad.double()
    error = layer.weight - (weight - grad.T @ x)
    assert (error.abs() <= SHARE_OF_PRODUCTS * grad.abs().T @ x.abs()).all()
