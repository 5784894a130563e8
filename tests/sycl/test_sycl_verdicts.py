"""Trials on SYCL's CPU device, which counts as hardware that we have not measured."""

import pytest
import torch

import xpufuse
from xpufuse.runtime.backends import loaded
from xpufuse.runtime.verdicts import ledger
from xpufuse.testing import faults, trials


@pytest.fixture(autouse=True)
def measuring(tmp_path):
    with trials.new_process(tmp_path):
        yield


def test_it_holds_trials_by_default():
    with xpufuse.measure_kernels(None):
        assert ledger.is_measuring(loaded["cpu"], torch.ones(1))


@pytest.mark.parametrize("family", ["linear", "layer_norm"])
def test_healthy_kernels_are_not_judged_wrong(target, family):
    trials.check_healthy(target, family, range(1))
    assert trials.verdicts()


@pytest.mark.parametrize(
    ("fault", "outcome"), [(faults.slowed, "slower"), (faults.one_wrong_element, "wrong")]
)
def test_a_spoiled_kernel_is_declined(target, fault, outcome):
    trials.check_spoiled(target, "linear", fault, outcome)


def test_the_split_product_has_its_arithmetic_probed():
    x = torch.zeros(64, 64)
    with xpufuse.portable_kernels(), trials.all_tied(), xpufuse.record() as calls:
        xpufuse.functional.linear(x, x)
    assert calls[0].implementation == "split_tiles"
    assert trials.verdicts()["split_tiles: its arithmetic, portable"].outcome == "ours"
