"""These tests need the environment that `make test-sycl` sets up."""

import os

import pytest

from xpufuse.testing.conformance import Target

if os.environ.get("XPUFUSE_BACKEND") != "sycl":
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session")
def target():
    return Target("cpu", "sycl")
