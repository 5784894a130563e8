"""A slice of the random cases on every build. `make stress` runs 10,000."""

import pytest

from xpufuse.testing import inject_fault
from xpufuse.testing.random_cases import FAMILIES, case_for, run_case, run_family


@pytest.mark.parametrize("family", FAMILIES)
def test_family(target, family):
    run_family(family, target, 3)


@pytest.mark.parametrize("seed", [4694, 5119, 9420])
def test_roundings_cancel_in_the_gradients_of_attention_over_few_keys(target, seed):
    assert run_case(seed, target).way == "kernels"


def test_a_case_follows_from_its_seed():
    assert str(case_for(4)) == str(case_for(4)) != str(case_for(4 + len(FAMILIES)))


def test_a_failure_says_how_to_run_it_again(cpu):
    with inject_fault("linear"), pytest.raises(AssertionError) as failure:
        run_case(0, cpu)
    assert failure.value.__notes__[-1].endswith("random_cases --device cpu --first 0 --count 1")


def test_pooling_does_not_hide_one_wrong_element_in_one_draw(cpu, monkeypatch):
    case = case_for(0)
    compare = type(case).compare

    def spoiled(self, target, draw, watch):
        results = compare(self, target, draw, watch)
        out = results["out"][0]
        out[(0,) * out.dim()] += draw == 0
        return results

    monkeypatch.setattr(type(case), "compare", spoiled)
    with pytest.raises(AssertionError, match=r"^out"):
        run_case(0, cpu)
