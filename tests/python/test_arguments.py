"""Refusals. Those of mismatched tensors are in the conformance suite."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import ones

import xpufuse
from xpufuse import ArgumentError, _cpu
from xpufuse.functional import conv1d, conv2d, conv3d, group_norm, linear, matmul, pointwise
from xpufuse.ops.arguments import broadcast

IMAGES, FILTERS = ones(2, 4, 5, 5), ones(6, 4, 3, 3)
REFUSALS = {
    "linear: x has 3 features but weight expects 5 (x is [2, 3], weight is [4, 5])": (
        lambda: linear(ones(2, 3), ones(4, 5))
    ),
    "linear: x needs at least one dimension and weight two": lambda: linear(ones(()), ones(4, 5)),
    "linear: activation is 'tanh' but must be None, 'relu', 'silu', 'gelu', 'gelu_tanh'": (
        lambda: linear(ones(2, 3), ones(4, 3), activation="tanh")
    ),
    "conv2d: activation is ReLU()": lambda: conv2d(IMAGES, FILTERS, activation=torch.nn.ReLU()),
    "conv2d: x needs three or four dimensions": lambda: conv2d(ones(5, 5), FILTERS),
    "conv2d: x has 4 channels but weight expects 8": lambda: conv2d(IMAGES, FILTERS, groups=2),
    "conv2d: 6 filters do not divide into 4 groups": lambda: conv2d(IMAGES, FILTERS, groups=4),
    "conv2d: 6 filters do not divide into 0 groups": lambda: conv2d(IMAGES, FILTERS, groups=0),
    "conv2d: the filter is larger": lambda: conv2d(IMAGES, FILTERS, dilation=3),
    "conv2d: stride is 0": lambda: conv2d(IMAGES, FILTERS, stride=0),
    "conv2d: stride is 1.5": lambda: conv2d(IMAGES, FILTERS, stride=1.5),
    "conv2d: padding is (1, -1)": lambda: conv2d(IMAGES, FILTERS, padding=(1, -1)),
    "conv2d: dilation is (1, 1, 1)": lambda: conv2d(IMAGES, FILTERS, dilation=(1, 1, 1)),
    "conv2d: padding is 'full'": lambda: conv2d(IMAGES, FILTERS, padding="full"),
    "padding is 'same' with stride (2, 2)": lambda: conv2d(IMAGES, FILTERS, None, 2, "same"),
    "with C a multiple of num_groups (3)": lambda: group_norm(IMAGES, 3),
    "with C a multiple of num_groups (0)": lambda: group_norm(IMAGES, 0),
    "group_norm: x is [4] but must be [N, C, ...]": lambda: group_norm(ones(4), 2),
    "group_norm: shift is [4] but must be [2, 4]": lambda: group_norm(IMAGES, 2, shift=ones(4)),
    "conv1d: x needs two or three dimensions": lambda: conv1d(IMAGES, FILTERS),
    "conv1d: stride is (1, 1) but must be an integer": (
        lambda: conv1d(IMAGES[0], FILTERS[0], stride=(1, 1))
    ),
    "conv3d: x has 2 channels but weight expects 6": lambda: conv3d(IMAGES, FILTERS[None]),
    "matmul: a has 5 columns but b has 3 rows": lambda: matmul(IMAGES, FILTERS),
    "matmul: the batches do not broadcast": lambda: matmul(IMAGES, IMAGES[:, :3]),
    "matmul: b is float16 [5, 5] on cpu but a is": lambda: matmul(IMAGES, ones(5, 5).half()),
    "pointwise: the steps are a str": lambda: pointwise(IMAGES, "relu"),
    "conv2d: step 0 is 'relu' but must be a tuple": lambda: conv2d(IMAGES, FILTERS, then=["relu"]),
    "step 1 is 'swish' but must be one of": lambda: pointwise(IMAGES, [("abs",), ("swish",)]),
    "step 0 has 0 arguments but must be ('elu', alpha)": lambda: pointwise(IMAGES, [("elu",)]),
    "(pow) has a Tensor as exponent, but needs a number": (
        lambda: pointwise(IMAGES, [("pow", IMAGES)])
    ),
    "(add) has a NoneType as other": lambda: pointwise(IMAGES, [("add", None)]),
    "(lt) is a comparison, which must be the last": (
        lambda: pointwise(IMAGES, [("lt", 0), ("abs",)])
    ),
    "(dropout) has p = 1.5": lambda: pointwise(IMAGES, [("dropout", 1.5)]),
    "(hardtanh) has low = 2": lambda: pointwise(IMAGES, [("hardtanh", 2, 1)]),
    "linear: the operand of mul is [3] but the output is [2, 4]": (
        lambda: linear(ones(2, 3), ones(4, 3), then=[("mul", ones(3))])
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_an_error_names_its_cause(message):
    with pytest.raises(ArgumentError, match=re.escape(message)):
        REFUSALS[message]()


def test_the_native_library_checks_for_itself():
    stream = xpufuse.runtime.backends.backend_for("cpu").stream(IMAGES)
    with pytest.raises(ValueError, match=r"linear: out is float32 \[2, 2\] but must be \[2, 4\]"):
        _cpu.linear_forward(stream, ones(2, 3), ones(4, 3), out=ones(2, 2))


SHAPES = st.lists(st.integers(0, 3), max_size=4)


@settings(deadline=None, derandomize=True, database=None)
@given(SHAPES, SHAPES)
def test_shapes_broadcast_as_in_pytorch(first, second):
    try:
        expected = (ones(first) + ones(second)).shape
    except RuntimeError:
        expected = None
    assert broadcast(first, second) == expected
