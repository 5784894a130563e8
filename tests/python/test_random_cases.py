"""A slice of the random cases on every build, and their rule. `make stress` runs 10,000."""

from contextlib import nullcontext

import pytest
import torch

from xpufuse.testing import faults, inject_fault
from xpufuse.testing.conformance import chains, problems
from xpufuse.testing.conformance.tolerance import FP32_FLOOR
from xpufuse.testing.random_cases import FAMILIES, case_for, families, run_case, run_family
from xpufuse.testing.random_cases.case import OperatorCase
from xpufuse.testing.random_cases.judging import judge
from xpufuse.testing.random_cases.running import run


def case_of(problem, layout_seed=0):
    return OperatorCase(problem, problem.inputs, layout_seed, (), False, {})


def steep_in_fp32():
    """The product's rounding is magnified by 0.5 / ((mish(z) · b)² + 0.5)."""
    steps = ("mish",), ("mul", "b"), ("square",), ("add", 0.5), ("rdiv", 0.5)
    return case_of(chains.product("linear", (9, 64), (19, 64)).followed_by(*steps), 2170353872)


def steep_in_bf16():
    """The layouts split the chain, so 2.4 is rounded before a subtraction leaves 0.03."""
    steps = ("rsub", "a"), ("mish",), ("sub", "c"), ("max", "d"), ("square",), ("add", 0.5)
    problem = chains.product("linear", (112, 1), (242, 1), dtype=torch.bfloat16)
    problem = problem.but(shapes={**problem.shapes, "residual": (112, 242)})
    return case_of(problem.followed_by(*steps, ("log",), a=(242,)), 1921032587)


def plain(rows, outputs, dtype):
    return case_of(
        problems.linear((rows, 40), outputs, activation=None, dtype=dtype).without("residual")
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_family(target, family):
    run_family(family, target, 3)


@pytest.mark.parametrize(
    ("family", "seed"), [("attention", 4694), ("attention", 5119), ("varlen_attention", 9420)]
)
def test_roundings_cancel_in_the_gradients_of_attention_over_few_keys(target, family, seed):
    assert run_case(family, seed, target).way == "kernels"


@pytest.mark.parametrize("case", [steep_in_fp32, steep_in_bf16])
def test_a_steep_chain(target, case):
    assert run(case(), target).way != "reference"


def test_a_case_follows_from_its_family_and_seed(monkeypatch):
    before = str(case_for("softmax", 4))
    monkeypatch.setattr(families, "FAMILIES", {"new": FAMILIES["linear"], **FAMILIES})
    assert before == str(case_for("softmax", 4)) != str(case_for("softmax", 5))


def test_a_failure_says_how_to_run_it_again(cpu):
    with inject_fault("linear"), pytest.raises(AssertionError) as failure:
        run_case("linear", 0, cpu)
    assert failure.value.__notes__[-1].endswith("--device cpu --family linear --first 0 --count 1")


@pytest.mark.parametrize(("outputs", "pooled"), [(1, True), (300, False)])
def test_sizes_alone_decide_what_is_pooled(cpu, outputs, pooled):
    assert run(plain(30, outputs, torch.float32), cpu).pooled == pooled


@pytest.mark.parametrize("kernel", ["linear", "linear_backward"])
@pytest.mark.parametrize("fault", [faults.one_wrong_element, faults.last_bit_lost])
@pytest.mark.parametrize(("rows", "outputs"), [(1, 1), (3, 5), (300, 200)])
def test_a_planted_fault_is_caught(cpu, kernel, fault, rows, outputs):
    case = plain(rows, outputs, torch.bfloat16)
    run(case, cpu)
    with inject_fault(kernel, fault=fault), pytest.raises(AssertionError, match=r"^(out|grad)"):
        run(case, cpu)


def test_pooling_does_not_hide_one_wrong_element_in_one_draw(cpu):
    draws = [plain(3, 5, torch.float16).compare(cpu, draw, nullcontext()) for draw in range(32)]
    judge(draws, {}, FP32_FLOOR)
    draws[0]["out"][0][0, 0] += 0.008
    with pytest.raises(AssertionError, match=r"^out\[0, 0\]"):
        judge(draws, {}, FP32_FLOOR)


@pytest.mark.parametrize("make", [steep_in_fp32, steep_in_bf16])
def test_the_steepest_element_has_a_limit_too(cpu, make):
    case = make()
    nearby = case.nearby_errors(cpu)
    for name, errors in nearby.items():
        results = case.compare(cpu, 0, nullcontext())
        ours, stock, exact = results[name]
        index = torch.unravel_index(errors.argmax(), errors.shape)
        usual = 20 * max((stock - exact).norm() / exact.norm(), FP32_FLOOR)
        ours[index] += (5 * errors[index] + usual * (exact[index].abs() + exact.std())).to(ours)
        with pytest.raises(AssertionError, match=f"^{name}"):
            judge([results], nearby, FP32_FLOOR)
