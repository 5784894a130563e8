"""Every kernel, briefly enough to run under compute-sanitizer as well."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import xpufuse
from xpufuse.testing.conformance import attention_problems, checks, problems
from xpufuse.testing.conformance.attention_sequences import verify_paged
from xpufuse.testing.conformance.harness import FORWARD, verify
from xpufuse.testing.conformance.problems import ALL_IMAGES
from xpufuse.testing.conformance.quantized_problems import Layer, quantized
from xpufuse.testing.conformance.row_norm import norm
from xpufuse.testing.conformance.training import Recipe, verify_training
from xpufuse.testing.split_products import require_short_sums_unsplit, split_kernel

seeded = settings(
    max_examples=12,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
every_layout = pytest.mark.parametrize("layout", [(), ALL_IMAGES])


def verify_split(target, problem):
    with xpufuse.record() as calls:
        verify(target, problem)
    assert [call.implementation for call in calls] == [split_kernel()] * 2


@pytest.mark.parametrize("width", [64, 96, 128])
def test_every_tile_width_in_every_order(target, either_split, width):
    verify_split(target, problems.linear((width, 320), 260))
    verify_split(target, problems.linear((260, 320), width))


def test_more_tiles_than_multiprocessors(target, either_split):
    verify_split(target, problems.linear((1500, 130), 1540))


def test_a_sum_in_slices(target, either_split):
    verify_split(target, problems.linear((30, 2500), 37))


@pytest.mark.parametrize("terms", [5, 16, 17, 32])
def test_short_sums_are_not_split(target, tiles, terms):
    torch.manual_seed(0)
    require_short_sums_unsplit("cuda", xpufuse.functional.linear, terms)
    verify_split(target, problems.linear((130, terms), 300))


@pytest.mark.parametrize("rows", [1, 64, 65, 256, 257])
@pytest.mark.parametrize("features", [132, 67], ids=["vectors", "scalars"])
def test_the_bias_gradient_in_one_launch_and_in_two(target, hopper, rows, features):
    verify_split(target, problems.linear((rows, 96), features))


@seeded
@given(sizes=st.tuples(st.integers(1, 300), st.integers(8, 300), st.integers(8, 300)))
def test_random_linear(target, either_split, sizes):
    verify_split(target, problems.linear(sizes[:2], sizes[2]))


@seeded
@given(
    x=st.tuples(st.integers(1, 3), st.integers(1, 70), st.integers(9, 20), st.integers(9, 20)),
    filters=st.integers(8, 140),
    size=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    padding=st.tuples(st.integers(0, 4), st.integers(0, 4)),
    dilation=st.tuples(st.integers(1, 2), st.integers(1, 2)),
    stride=st.just((1, 1)) | st.tuples(st.integers(1, 4), st.integers(1, 4)),
    layout=st.sets(st.sampled_from(ALL_IMAGES)),
)
def test_random_convolution(target, hopper, x, filters, size, padding, dilation, stride, layout):
    options = {"padding": padding, "dilation": dilation, "stride": stride, "channels_last": layout}
    verify_split(target, problems.conv2d(x, filters, size, **options))


@every_layout
@pytest.mark.parametrize("channels", [3, 40])
@pytest.mark.parametrize(
    ("size", "stride", "padding", "dilation"),
    [(7, 2, 3, 1), (3, 2, 0, 1), (1, 2, 0, 1), (4, 4, 0, 1), (3, (3, 2), (1, 2), 2), (3, 1, 1, 1)],
)
def test_strides_and_few_channels(
    target, hopper, channels, size, stride, padding, dilation, layout
):
    options = {"padding": padding, "dilation": dilation, "stride": stride, "channels_last": layout}
    verify_split(target, problems.conv2d((3, channels, 21, 24), 72, (size, size), **options))


@every_dtype
@every_layout
@pytest.mark.parametrize("shape", [(3, 24, 20, 22), (3, 21, 19, 21)], ids=["vectors", "scalars"])
def test_norm_and_epilogue(target, shape, layout, dtype):
    fields = {"channels_last": layout, "dtype": dtype}
    verify(target, problems.group_norm(shape, 3, **fields))
    verify(target, problems.conv2d(shape, shape[1], padding=1, vendor=True, **fields))


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe("SGD", {"lr": 0.1, "momentum": 0.9}),
        Recipe("AdamW", {"lr": 0.1, "eps": 0.01, "amsgrad": True}),
    ],
    ids=["sgd", "adam"],
)
def test_optimizers(target, recipe):
    verify_training(target, recipe, lambda run: run.train(run.optimizer(), 2))


@every_dtype
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("shape", [(600, 1028), (140, 4100), (5, 8192), (3, 8196)])
def test_norms_of_rows_that_fill_the_registers(target, name, shape, dtype):
    verify(target, norm(name, shape).but(dtype=dtype))


@pytest.mark.parametrize("kind", ["int4", "int8", "nf4"])
@pytest.mark.parametrize(
    ("rows", "columns", "channels"), [(9, 4104, 130), (33, 4128, 130), (500, 384, 8570)]
)
def test_quantized_products_without_the_vendors(target, hopper, kind, rows, columns, channels):
    problem = quantized((rows,), Layer(kind, channels, columns), None, dtype=torch.float16)

    def stock(tensors):
        return problem.stock({n: each.cpu() for n, each in tensors.items()}).to(tensors["x"].device)

    verify(target, problem, stock=stock, needs=(), passes=[FORWARD])


@pytest.fixture
def attention_on_tiles():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the matrix tiles need sm_80")
    with xpufuse.record() as calls:
        yield
    assert {each.implementation for each in calls if "attention" in each.operator} == {
        "matrix_tiles"
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("features", [20, 128])
def test_attention_on_tiles(target, attention_on_tiles, features, dtype):
    triangle = torch.ones(70, 150, dtype=torch.bool).tril(60)
    dense = attention_problems.dense((1, 4, 70, features), 150, 2, mask=lambda: triangle)
    verify(target, dense.but(dtype=dtype))
    paged = attention_problems.paged([(1, 300), (40, 170), (2, 0)], (4, 2), features, 7)
    verify_paged(target, paged.but(dtype=dtype))


@seeded
@given(
    lengths=st.lists(st.tuples(st.integers(1, 150), st.integers(9, 700)), min_size=2, max_size=3),
    group=st.integers(1, 5),
    features=st.integers(8, 128),
    window=st.none() | st.tuples(st.integers(8, 600), st.integers(0, 40)),
)
def test_random_attention_on_tiles(target, attention_on_tiles, lengths, group, features, window):
    problem = attention_problems.varlen(lengths, (group, 1), features, window=window)
    verify(target, problem.but(dtype=torch.bfloat16))


SECTIONS = ("row_norm", "softmax", "rotary", "losses", "projections", "attention", "quantized")
QUICK = [
    each for each in checks() if each.name.startswith(SECTIONS) and not (each.slow or each.large)
]


@pytest.mark.parametrize("check", QUICK[::13], ids=lambda check: check.name)
def test_a_sample_of_the_transformer_kernels(target, check):
    check.run(target)
