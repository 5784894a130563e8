"""The whole suite. Each check fails if PyTorch or another back end did a kernel's work."""

import pytest

from xpufuse.testing.conformance import checks


@pytest.mark.parametrize("check", checks(), ids=lambda check: check.name)
def test_check(target, check):
    check.run(target)
