import pytest

from xpufuse.testing.conformance import checks


def each_check(wanted):
    chosen = [check for check in checks() if wanted(check)]
    return pytest.mark.parametrize("check", chosen, ids=lambda check: check.name)


@each_check(lambda check: not check.slow and not check.large)
def test_quick(target, check):
    check.run(target)


@pytest.mark.slow
@each_check(lambda check: check.slow)
def test_slow(target, check):
    check.run(target)


@pytest.mark.large
@each_check(lambda check: check.large)
def test_large(target, check):
    check.run(target)
