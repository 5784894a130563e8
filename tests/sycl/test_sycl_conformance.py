"""The whole suite. Each check fails if PyTorch or another back end did a kernel's work."""

import os

import pytest

import xpufuse
from xpufuse.testing.conformance import checks

# At this size the product is PyTorch's own, which on a CPU takes minutes or 38 GB.
NOT_OUR_PRODUCTS = ("large/operators/linear", "large/operators/conv2d")
STRIDE = int(os.environ.get("SYCL_EVERY_NTH_CHECK", "1"))
CHECKS = [each for each in checks()[::STRIDE] if STRIDE == 1 or not (each.slow or each.large)]


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.name)
def test_check(target, check):
    if check.name in NOT_OUR_PRODUCTS:
        pytest.skip("a product of over 2^31 elements goes to PyTorch")
    check.run(target)


@pytest.mark.parametrize("check", CHECKS[:: min(STRIDE, 2)], ids=lambda check: check.name)
def test_check_on_plain_tiles(target, check):
    if check.large:
        pytest.skip("the plain tiles would take hours")
    with xpufuse.portable_kernels():
        check.run(target)
