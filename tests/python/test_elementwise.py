"""Random problems with uneven values, each element judged against its own products."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from xpufuse.testing.conformance import problems
from xpufuse.testing.conformance.elementwise import bare, verify_elements
from xpufuse.testing.conformance.harness import (
    evaluate_exactly,
    require_same_results,
    run,
    verify,
)
from xpufuse.testing.conformance.quantized_problems import Layer, quantized

seeded = settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
dtypes = st.sampled_from([torch.float32, torch.float32, torch.bfloat16])


@st.composite
def distortions(draw):
    """Which tensor, the dimensions along which a factor varies, and how it is drawn."""
    name = draw(st.sampled_from(["x", "weight", "grad"]))
    dims = draw(st.sets(st.integers(0, 3), min_size=1))
    share = draw(st.sampled_from([0.01, 0.1, 0.5, 0.9, 0.99]))
    factor = draw(st.sampled_from([0, 0, 1e-6, 1e-2, 30, 1e3, 1e6]))
    return name, dims, share, factor, draw(st.booleans())


def distorted(target, problem, changes):
    tensors = problem.sample(target.device)
    generator = torch.Generator().manual_seed(0)
    for name, dims, share, factor, positive in changes:
        tensor = tensors.get(name, tensors["x"])
        shape = [size if dim in dims else 1 for dim, size in enumerate(tensor.shape)]
        tensor *= torch.where(torch.rand(shape, generator=generator) < share, factor, 1)
        if positive:
            tensor.abs_()
    return tensors


@st.composite
def convolutions(draw):
    sides = draw(st.tuples(st.integers(3, 21), st.integers(3, 37)))
    x = (draw(st.integers(1, 3)), draw(st.integers(1, 70)), *sides)
    return problems.conv2d(
        x,
        draw(st.integers(1, 50)),
        padding=draw(st.tuples(*[st.integers(0, 3)] * 2)),
        channels_last=draw(st.sets(st.sampled_from(problems.ALL_IMAGES))),
        dtype=draw(dtypes),
    )


@st.composite
def quantized_products(draw):
    size = draw(st.sampled_from([32, 64, 128]))
    kind = draw(st.sampled_from(["int4", "int4", "int8", "nf4"]))
    columns = draw(st.integers(8, 400))
    zero = tuple(draw(st.sets(st.integers(0, columns - 1), max_size=8)))
    layer = Layer(kind, draw(st.integers(1, 40)), columns, size, zero_columns=zero)
    return quantized((draw(st.integers(1, 9)),), layer, None, dtype=draw(dtypes))


@seeded
@given(problem=convolutions().map(bare), changes=st.lists(distortions(), max_size=4))
def test_conv2d(target, problem, changes):
    verify_elements(target, problem, distorted(target, problem, changes))


@seeded
@given(problem=quantized_products().map(bare), changes=st.lists(distortions(), max_size=3))
def test_quantized_linear(target, problem, changes):
    verify_elements(target, problem, distorted(target, problem, changes))


@pytest.mark.parametrize("threads", [1, 3, 7])
@pytest.mark.parametrize("zeros", [0.5, 0.9])
def test_mended_results_repeat_on_any_team(target, set_threads, threads, zeros):
    set_threads(threads)
    problem = bare(problems.conv2d((5, 40, 23, 22), 21, padding=1))
    changes = [("x", {0, 1, 2, 3}, zeros, 0, False), ("grad", {0, 2, 3}, 0.99, 0, False)]
    tensors = distorted(target, problem, changes)
    results = verify_elements(target, problem, tensors)
    require_same_results(run(target, problem, tensors), results, "when run again")


def test_mended_outputs_take_the_epilogue(target):
    problem = problems.conv2d((2, 19, 9, 12), 21, padding=1, channels_last=problems.ALL_IMAGES)
    for dtype in (torch.float32, torch.float16):
        tensors = problem.but(dtype=dtype).sample(target.device)
        tensors["x"][..., 2:7, 3:8] = 0
        verify(target, problem.but(dtype=dtype), tensors)
        tensors["weight"][..., 2, :] = 0
        verify(target, problem.but(dtype=dtype), tensors)


@pytest.mark.slow
def test_whole_numbers_in_an_image_too_large_to_unfold_at_once(target):
    problem = bare(problems.conv2d((2, 16, 330, 331), 2, padding=1))
    tensors = {name: each.round() for name, each in problem.sample(target.device).items()}
    exact = evaluate_exactly(problem.stock, tensors, ["weight"])["grad_weight"]
    assert torch.equal(run(target, problem, tensors)["grad_weight"], exact.float())
