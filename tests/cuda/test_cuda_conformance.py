import pytest

from xpufuse.testing.conformance import Target, checks


@pytest.mark.parametrize("check", checks(), ids=lambda check: check.name)
def test_conformance(check):
    check.run(Target("cuda", "cuda"))


@pytest.mark.parametrize("check", checks(), ids=lambda check: check.name)
def test_conformance_on_tiles(tiles, check):
    check.run(Target("cuda", "cuda"))
