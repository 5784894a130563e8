"""Random problems, held to the accuracy rule on every build."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from xpufuse.testing.conformance import problems
from xpufuse.testing.conformance.harness import verify
from xpufuse.testing.conformance.training import Recipe, verify_training

seeded = settings(
    max_examples=30,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
# The error of a result with a handful of elements is luck, for PyTorch as for us, so every result
# here has at least eight. The conformance suite has the sizes of one.
widths = st.integers(8, 70)
layouts = st.sets(st.sampled_from(problems.ALL_IMAGES))


@st.composite
def with_any_epilogue(draw, shapes):
    absent = draw(st.sets(st.sampled_from(["bias", "shift", "residual"])))
    activation = draw(st.sampled_from([*problems.STOCK_ACTIVATIONS]))
    return draw(shapes).without(*absent).but(activation=activation)


@st.composite
def linears(draw):
    batch = draw(st.lists(st.integers(1, 13), max_size=2))
    return problems.linear((*batch, draw(st.integers(8, 600))), draw(widths))


@st.composite
def convolutions(draw):
    x = (
        draw(st.integers(1, 3)),
        draw(st.integers(1, 40)),
        *draw(st.tuples(*[st.integers(3, 19)] * 2)),
    )
    size, padding = draw(
        st.just(((1, 1), 0)) | st.tuples(st.just((3, 3)), st.tuples(*[st.integers(0, 3)] * 2))
    )
    return problems.conv2d(x, draw(widths), size, padding=padding, channels_last=draw(layouts))


@st.composite
def norms(draw):
    groups, each = draw(st.integers(1, 9)), draw(st.integers(8, 20))
    positions = draw(st.lists(st.integers(1, 11), max_size=3))
    x = (draw(st.integers(1, 4)), groups * each, *positions)
    return problems.group_norm(x, groups, channels_last=draw(layouts))


@st.composite
def recipes(draw):
    name = draw(st.sampled_from(["SGD", "Adam", "AdamW"]))
    options = {
        "lr": draw(st.floats(0.05, 0.5)),
        "weight_decay": draw(st.just(0) | st.floats(0.01, 0.5)),
        "maximize": draw(st.booleans()),
    }
    if name == "SGD":
        options["momentum"] = draw(st.just(0) | st.floats(0.1, 0.99))
        options["nesterov"] = options["momentum"] > 0 and draw(st.booleans())
        options["dampening"] = 0 if options["nesterov"] else draw(st.floats(0, 0.5))
    else:
        options["betas"] = (draw(st.floats(0, 0.95)), draw(st.floats(0.5, 0.9999)))
        options["eps"] = draw(st.floats(0.01, 0.1))
        options["amsgrad"] = draw(st.booleans())
    return Recipe(name, options)


@seeded
@given(problem=with_any_epilogue(linears()))
def test_linear(target, problem):
    verify(target, problem)


@seeded
@given(problem=with_any_epilogue(convolutions()))
def test_conv2d(target, problem):
    verify(target, problem)


@seeded
@given(problem=with_any_epilogue(norms()))
def test_group_norm(target, problem):
    verify(target, problem)


@settings(seeded, max_examples=15)
@given(
    problem=with_any_epilogue(linears() | convolutions() | norms()),
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_half_precision(target, problem, dtype):
    verify(target, problem.but(dtype=dtype))


@settings(seeded, max_examples=15)
@given(recipe=recipes())
def test_optimizers(target, recipe):
    verify_training(target, recipe, lambda run: run.train(run.optimizer(), 3))
