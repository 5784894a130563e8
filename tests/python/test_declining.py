"""Kernels leave to PyTorch what it does faster."""

import pytest
import torch

import xpufuse
from xpufuse import recording
from xpufuse.testing.conformance.cases import OPERATORS
from xpufuse.testing.conformance.chains import GATED, PRODUCERS
from xpufuse.testing.conformance.harness import evaluate
from xpufuse.testing.conformance.problems import ALL_IMAGES, conv2d, group_norm, linear

pytestmark = pytest.mark.usefixtures("unloaded")

SMALL = {
    "linear": linear((5, 20), 30),
    "conv2d": conv2d((1, 3, 8, 8), 4, channels_last=ALL_IMAGES),
    "conv2d_same_padding": conv2d((1, 3, 8, 8), 4, padding="same"),
    "conv2d_lists": conv2d((1, 3, 8, 8), 4, stride=[2, 1], padding=[1, 0]),
    "group_norm": group_norm((2, 6, 8, 8), 3),
}
LARGE = {
    "packed": linear((16, 2048), 2048),
    "winograd": conv2d((2, 64, 32, 32), 64, padding=1, channels_last=ALL_IMAGES),
    "unfolded": conv2d((8, 128, 2, 2), 128, padding=1),
    "depthwise": conv2d((2, 64, 32, 32), 64, (5, 5), groups=64, channels_last=ALL_IMAGES),
    "fused": group_norm((4, 96, 32, 32), 8, channels_last=ALL_IMAGES),
    "vendor+epilogue": conv2d((8, 3, 129, 129), 64, stride=2),
}


@pytest.fixture
def choices(monkeypatch):
    """The implementations that ran."""
    made = []
    monkeypatch.setitem(recording.listeners, "test", lambda call: made.append(call.implementation))
    return made


@pytest.mark.parametrize("kernel", LARGE)
def test_large_problems_are_taken_every_time(choices, kernel):
    tensors = LARGE[kernel].sample("cpu")
    for _ in range(2):
        LARGE[kernel].fused(tensors)
    assert choices == [kernel] * 2


@pytest.mark.parametrize("mixed", [False, True], ids=["fp32", "autocast"])
@pytest.mark.parametrize("name", SMALL)
def test_a_small_problem_is_declined_and_gives_pytorchs_bits(choices, name, mixed):
    problem = SMALL[name]
    tensors = problem.sample("cpu")
    cast = torch.autocast("cpu", enabled=mixed)
    expected = evaluate(cast(problem.stock), tensors)
    for _ in range(3):
        torch.testing.assert_close(evaluate(cast(problem.fused), tensors), expected, rtol=0, atol=0)
    assert set(choices) == {"reference"}


@pytest.mark.parametrize("name", OPERATORS)
def test_a_remembered_problem_is_still_checked_recorded_and_forced(choices, name):
    problem = OPERATORS[name].with_batch(1)
    tensors = problem.sample("cpu")
    problem.fused(tensors)
    with pytest.raises(xpufuse.ArgumentError, match=r"bias is \[2\]"):
        problem.fused({**tensors, "bias": torch.ones(2)})
    with xpufuse.record() as calls:
        problem.fused(tensors)
    assert calls[0].implementation == "reference"
    assert calls[0].declined["fused"]
    with xpufuse.force_kernels():
        problem.fused(tensors)
    assert choices[-1] != "reference"


@pytest.mark.parametrize("name", ["pointwise", "linear", "matmul", "conv1d", "conv3d"])
def test_a_small_chain_is_declined_and_gives_pytorchs_bits(choices, name):
    problem = PRODUCERS[name].followed_by(*GATED)
    tensors = problem.sample("cpu")
    expected = evaluate(problem.stock, tensors)
    for _ in range(3):
        torch.testing.assert_close(evaluate(problem.fused, tensors), expected, rtol=0, atol=0)
    assert set(choices) == {"reference"}


def test_a_declined_matmul_is_pytorchs_one_call():
    a, b = torch.randn(5, 20, requires_grad=True), torch.randn(20, 30, requires_grad=True)
    for _ in range(2):
        out = xpufuse.functional.matmul(a, b)
        assert torch.equal(out, a @ b)
        assert out.grad_fn.next_functions[1][0].variable is b


def test_a_large_chain_is_taken_but_not_a_single_step():
    x = torch.ones(2048, 1024)
    with xpufuse.record() as calls:
        xpufuse.functional.pointwise(x, [("mul", x), ("add", 1), ("relu",)])
        xpufuse.functional.pointwise(x, [("relu",)])
    assert [call.implementation for call in calls] == ["fused", "reference"]


def test_a_retirement_is_not_remembered(choices):
    problem = LARGE["fused"]
    tensors = problem.sample("cpu")
    with xpufuse.testing.inject_fault("group_norm"), xpufuse.check_finite():
        with pytest.warns(xpufuse.FallbackWarning):
            problem.fused(tensors)
        problem.fused(tensors)
    problem.fused(tensors)
    assert choices == ["fused", "reference", "fused"]
