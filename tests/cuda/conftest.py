"""These tests need an NVIDIA GPU. `make test-cuda` runs them."""

import pytest
import torch

import xpufuse
from xpufuse.testing.conformance import Target

if not torch.cuda.is_available():
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def target():
    """The kernels take all that they can, and PyTorch computes in true fp32."""
    exact = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    with xpufuse.force_kernels(), exact:
        yield Target("cuda", "cuda")


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the split product needs a Hopper GPU")
