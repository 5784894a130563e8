"""These tests need an NVIDIA GPU. `make test-cuda` runs them."""

import pytest
import torch

import xpufuse
from xpufuse.testing.conformance import Target
from xpufuse.testing.conformance.check import exact_cudnn

if not torch.cuda.is_available():
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def target():
    """The kernels take all that they can, and PyTorch computes in true fp32."""
    with xpufuse.force_kernels(), exact_cudnn():
        yield Target("cuda", "cuda")


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these kernels need a Hopper GPU")
    with xpufuse.portable_kernels(False):
        yield


@pytest.fixture
def tiles():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("matrix tiles need sm_80")
    with xpufuse.portable_kernels():
        yield


@pytest.fixture(params=["hopper", "tiles"])
def either_split(request):
    request.getfixturevalue(request.param)
