"""The split product against SGEMM, both judged by fp64."""

import math

import pytest
import torch
import torch.nn.functional as F

import xpufuse
from xpufuse import functional
from xpufuse.testing.conformance.problems import STOCK_ACTIVATIONS
from xpufuse.testing.split_products import split_kernel, three_passes

pytestmark = pytest.mark.usefixtures("target", "either_split")

LENGTHS = [64, 128, 256, 1024, 4096, 16384, 65536]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def normal(*shape):
    return torch.randn(shape, device="cuda")


def split_products(*operands):
    with xpufuse.record() as calls:
        results = three_passes(functional.linear, *operands)
    assert [call.implementation for call in calls] == [split_kernel()] * 2
    return results


def exact_products(*operands):
    return three_passes(F.linear, *(each.double() for each in operands))


def assert_as_good_as_sgemm(*operands, across=(None, None, None)):
    """`across` gives, for a result, a dimension whose small slices count as much as large ones."""
    results = split_products(*operands), three_passes(F.linear, *operands)
    for ours, sgemm, exact, dim in zip(*results, exact_products(*operands), across, strict=True):
        size = exact.norm(dim=None if dim is None else 1 - dim, keepdim=True)
        assert ((ours - exact) / size).norm() <= 1.5 * ((sgemm - exact) / size).norm()


def shapes_that_sum_over(length):
    """The smallest that the split takes unforced. With few outputs SGEMM sums in slices, which is
    when it is most accurate."""
    side = math.ceil(math.sqrt(4e8 / length) / 8) * 8
    return [(side, length, side), (side, side, length), (length, side, side)]


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("prepare", [torch.clone, torch.abs], ids=["normal", "positive"])
def test_random_data(length, prepare):
    for rows, inputs, outputs in shapes_that_sum_over(length):
        operands = normal(rows, inputs), normal(outputs, inputs), normal(rows, outputs)
        with xpufuse.force_kernels(False):
            assert_as_good_as_sgemm(*map(prepare, operands))


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("activation", ["gelu", "relu"])
def test_activations_and_gradients_of_a_network_in_training(length, activation):
    act = STOCK_ACTIVATIONS[activation]
    for rows, inputs, outputs in shapes_that_sum_over(length):
        sizes = (32, inputs), (inputs, outputs), (outputs, 10)
        first, middle, last = layers = [torch.nn.Linear(*each, device="cuda") for each in sizes]
        optimizer = torch.optim.Adam(torch.nn.ModuleList(layers).parameters(), 1e-3)
        data = normal(rows, 32)
        for _ in range(5):
            optimizer.zero_grad()
            x = act(first(data))
            z = middle(x)
            z.retain_grad()
            F.cross_entropy(last(act(z)), data[:, :10].argmax(1), label_smoothing=0.1).backward()
            optimizer.step()
        with xpufuse.force_kernels(False):
            assert_as_good_as_sgemm(x, middle.weight, z.grad)


def spread(tensor, dim, exponent=10):
    scales = torch.logspace(-exponent, exponent, tensor.shape[dim], device="cuda")
    return tensor * scales[torch.randperm(len(scales))].unsqueeze(1 - dim)


@pytest.mark.parametrize(
    ("operand", "dim", "across"),
    [
        (0, 0, (0, None, None)),
        (0, 1, (None, None, 1)),
        (1, 0, (1, None, None)),
        (1, 1, (None, 1, None)),
        (2, 0, (None, 0, None)),
        (2, 1, (None, None, 0)),
    ],
)
def test_rows_or_columns_that_differ_by_1e20(operand, dim, across):
    operands = [normal(512, 640), normal(768, 640), normal(512, 768)]
    operands[operand] = spread(operands[operand], dim)
    assert_as_good_as_sgemm(*operands, across=across)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_extreme_gradients(scale):
    assert_as_good_as_sgemm(normal(200, 300), normal(260, 300), normal(200, 260) * scale)


def test_zero_rows_stay_zero():
    x, weight, grad = normal(200, 300), normal(260, 300), normal(200, 260)
    x[3] = weight[5] = grad[7] = 0
    assert_as_good_as_sgemm(x, weight, grad)
    out, grad_x, _ = split_products(x, weight, grad)
    assert not out[3].any() and not out[:, 5].any() and not grad_x[7].any()


def test_small_integers_are_exact():
    operands = [(normal(*shape) * 4).round() for shape in ((200, 300), (260, 300), (200, 260))]
    for ours, exact in zip(split_products(*operands), exact_products(*operands), strict=True):
        assert torch.equal(ours.double(), exact)


def test_the_switch_gives_plain_fp32():
    x, weight = normal(192, 256), normal(160, 256)
    with xpufuse.split_fp32(False), xpufuse.record() as calls:
        out = functional.linear(x, weight)
    assert calls[0].declined["fused"] == "split_fp32 is off"
    assert torch.equal(out, F.linear(x, weight))
