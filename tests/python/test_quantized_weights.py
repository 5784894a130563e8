"""QuantizedWeight as a tensor and as a parameter, and the quantizers."""

import copy
import io
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import xpufuse
from xpufuse import ArgumentError
from xpufuse.llm.quantizers import quantize
from xpufuse.llm.weights import QuantizedWeight
from xpufuse.ops.quantized.matrix import NF4_LEVELS
from xpufuse.testing.conformance.harness import verify
from xpufuse.testing.conformance.quantized_problems import Layer, quantized

seeded = settings(max_examples=25, derandomize=True, database=None, deadline=None)
KINDS = ("int8", "int4", "nf4")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@st.composite
def layers(draw):
    kind = draw(st.sampled_from(KINDS))
    shape = draw(st.integers(8, 70)), draw(st.integers(8, 300))
    size = draw(st.sampled_from([32, 64, 128] if kind == "nf4" else [7, 16, 32, 96, 128, 1000]))
    return Layer(kind, *shape, size, draw(st.booleans()), draw(st.booleans()))


def layer_of(weight):
    layer = nn.Linear(weight.shape[1], weight.shape[0])
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def test_random_products(target):
    @seeded
    @given(layer=layers(), rows=st.integers(1, 20), rank=st.sampled_from([None, 8, 11]))
    def check(layer, rows, rank):
        verify(target, quantized((rows,), layer, rank))

    check()


@seeded
@given(layer=layers())
def test_parts_give_the_same_weight_again(layer):
    weight, values = layer.on("cpu")
    if layer.kind == "nf4":
        again = QuantizedWeight.from_nf4(*weight.nf4(), group_size=layer.group_size)
    else:
        *parts, g_idx = weight.integers()
        again = QuantizedWeight.from_integers(
            *parts, bits=int(layer.kind[3]), group_size=layer.group_size, g_idx=g_idx
        )
    rows = torch.randint(layer.rows, (2, 3))
    assert weight.dequantize().equal(values)
    assert again.dequantize().equal(values)
    assert F.embedding(rows, weight).equal(values[rows])


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("group_size", [32, 128, -1])
def test_integers_fit_gptq_and_beat_plain_rounding(kind, symmetric, group_size):
    values = torch.randn(40, 576) * torch.logspace(-2, 1, 40)[:, None]
    values[1], values[2], values[3] = 0, values[2].abs(), -values[3].abs()
    weight = quantize(values, kind, group_size, symmetric)
    _, scales, zeros, g_idx = weight.integers()
    assert scales.dtype == torch.float16
    assert zeros.min() >= 1
    assert weight.symmetric == symmetric
    assert not weight.dequantize()[1].any()

    top = 255 if kind == "int8" else 15
    for group in g_idx.unique():
        own = values[:, g_idx == group]
        low, high = own.amin(1).clamp(max=0), own.amax(1).clamp(min=0)
        steps = (2 * own.abs().amax(1) if symmetric else high - low) / (top - 1)
        errors = (weight.dequantize() - values)[:, g_idx == group]
        assert (errors.square().mean(1).sqrt() <= steps / 2).all()
        assert errors.norm() <= 1.1 * steps.norm() * math.sqrt(own.shape[1] / 12)


def test_nf4_takes_the_nearest_level_of_each_block():
    values = torch.randn(9, 100)
    codes, absmax = quantize(values, "nf4").nf4()
    blocks = F.pad(values.flatten(), (0, 60)).view(-1, 64)
    assert absmax.equal(blocks.abs().amax(1))
    distances = (blocks / absmax[:, None]).flatten()[:900, None] - torch.tensor(NF4_LEVELS)
    assert codes.flatten().long().equal(distances.abs().argmin(1))


@pytest.mark.parametrize(("kind", "bits"), [("int8", 8.25), ("int4", 4.375), ("nf4", 4.5)])
def test_size(kind, bits):
    assert quantize(torch.randn(64, 576), kind).stored_bytes == 64 * 576 * bits / 8


def through_a_file(layer):
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    other = layer_of(quantize(torch.randn(layer.weight.shape), layer.weight.kind))
    other.load_state_dict(torch.load(file, weights_only=True))
    return other


def assigned(layer):
    other = nn.Linear(*reversed(layer.weight.shape))
    other.load_state_dict(layer.state_dict(), assign=True)
    return other


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "carry",
    [
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        lambda layer: layer.half().to("cpu", torch.float32),
        through_a_file,
        assigned,
    ],
)
def test_a_layer_keeps_its_weight(kind, carry):
    layer, x = layer_of(quantize(torch.randn(24, 96), kind)), torch.randn(3, 96)
    layer.bias.data = layer.bias.data.half().float()
    expected = layer(x)
    other = carry(layer)
    assert type(other.weight) is QuantizedWeight
    assert isinstance(other.weight, nn.Parameter)
    assert other(x).equal(expected)


def test_moving_keeps_a_tie():
    model = nn.Sequential(nn.Embedding(24, 64), layer_of(quantize(torch.randn(24, 64), "int8")))
    model[0].weight = model[1].weight
    model.to("meta", torch.bfloat16)
    assert model[0].weight is model[1].weight
    assert model[0].weight.codes.is_meta
    assert model(torch.zeros(5, dtype=torch.long, device="meta")).dtype == torch.bfloat16


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_pytorchs_products_run_the_kernel(mode):
    weight, x, bias = quantize(torch.randn(24, 64), "int4"), torch.randn(3, 64), torch.randn(24)
    with mode(), xpufuse.record() as calls:
        outs = F.linear(x, weight, bias), torch.addmm(bias, x, weight.t()), x @ weight.T + bias
        assert weight[3].equal(weight.dequantize()[3])
    assert [call.implementation for call in calls] == ["decode"] * 3
    for out in outs:
        torch.testing.assert_close(out, F.linear(x, weight.dequantize(), bias))


def test_backward_keeps_no_input():
    x = torch.randn(50, 64, requires_grad=True)
    out = F.linear(x, quantize(torch.randn(24, 64), "nf4"))
    assert out.grad_fn.saved_tensors[0].untyped_storage().nbytes() == 4


def test_a_new_weight_is_seen():
    layer, x = layer_of(quantize(torch.randn(24, 64), "int4")), torch.randn(1, 64)
    for change in (layer.weight.data.copy_, lambda new: setattr(layer.weight, "data", new)):
        change(new := quantize(torch.randn(24, 64), "int4"))
        assert layer(x).equal(F.linear(x, new, layer.bias))


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.add_(1),
        lambda weight: weight.data.__setitem__(0, 1.0),
        lambda weight: weight.copy_(torch.ones(24, 64)),
        lambda weight: weight.copy_(quantize(torch.ones(24, 64), "nf4")),
        lambda weight: setattr(weight, "data", torch.ones(24, 64)),
        lambda weight: torch.ones(24, 64, out=weight),
    ],
)
def test_writes_are_refused(write):
    weight = quantize(torch.randn(24, 64), "int4")
    before = weight.dequantize()
    with pytest.raises(ArgumentError, match="QuantizedWeight"):
        write(weight)
    assert weight.dequantize().equal(before)


def test_the_weight_is_shared_and_not_its_storage():
    weight = quantize(torch.randn(24, 64), "int4")
    before = weight.dequantize()
    with pytest.raises(ArgumentError, match=r"use weight\.share_memory_"):
        weight.untyped_storage().share_memory_()
    assert weight.share_memory_().is_shared()
    assert weight.dequantize().equal(before)


VIEWS = {
    "whole": lambda w: w,
    "data": lambda w: w.data,
    "transposed": lambda w: w.detach().T,
    "rows": lambda w: w.data[:8],
    "columns": lambda w: w.T[3:5].detach(),
    "row": lambda w: w[2][None],
    "view": lambda w: w.view(-1, 8),
    "reshape": lambda w: w.reshape(48, 32).data,
    "chunk": lambda w: w.chunk(2)[1].contiguous().float(),
    "unsafe_chunk": lambda w: w.unsafe_chunk(2)[1],
    "iteration": lambda w: next(iter(w)).view(8, 8),
    "diagonal": lambda w: w.diagonal().unsqueeze(0),
    "as_strided": lambda w: w.as_strided((2, 2), (64, 1)),
}
WRITES = [
    torch.Tensor.zero_,
    nn.init.normal_,
    nn.init.orthogonal_,
    nn.init.eye_,
    lambda view: view.__iadd__(1),
    lambda view: view.__setitem__(0, 1.0),
    lambda view: view.__setitem__(view > 0, 1.0),
    lambda view: view.copy_(torch.ones(view.shape)),
    lambda view: torch.neg(torch.ones(view.shape), out=view),
    lambda view: torch._foreach_mul_([view], 2),
    lambda view: F.relu(view, inplace=True),
    lambda view: view.apply_(abs),
    lambda view: torch.empty(0).set_(view).zero_(),
    lambda view: torch.from_dlpack(view).zero_(),
    lambda view: view.map_(torch.ones(view.shape), max),
    lambda view: setattr(view, "data", torch.ones(view.shape)),
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_view_can_be_read_but_not_written(view, mode):
    weight = layer_of(quantize(torch.randn(24, 64), "int4")).weight
    values = weight.dequantize()
    with mode():
        for write in WRITES:
            with pytest.raises(ArgumentError, match="QuantizedWeight"):
                write(view(weight))
        assert (view(weight) * 2).add_(1).equal(view(values) * 2 + 1)
    assert weight.dequantize().equal(values)


def test_a_slice_is_read_as_any_tensor_and_its_copies_are_plain():
    weight, x = quantize(torch.randn(24, 64), "int4"), torch.randn(3, 64, requires_grad=True)
    rows, values = weight[:8], weight.dequantize()[:8]
    for each in (rows.clone(), copy.deepcopy(rows), pickle.loads(pickle.dumps(rows))):
        assert type(each) is torch.Tensor
        assert each.neg_().equal(-values)
    assert rows.tolist() == rows.numpy().tolist() == values.tolist()
    assert (repr(rows), f"{rows[1, 2]:.3f}") == (repr(values), f"{values[1, 2]:.3f}")
    with pytest.raises(ValueError, match="read-only"):
        rows.numpy()[0] = 0
    torch.testing.assert_close(
        *(torch.autograd.grad(F.linear(x, each).sum(), x) for each in (rows, values))
    )


@seeded
@given(layer=layers(), rows=st.slices(70))
def test_a_slice_of_rows_dequantizes_only_those(layer, rows):
    weight, values = layer.on("cpu")
    rows = slice(rows.start, rows.stop, abs(rows.step or 1))
    with pytest.MonkeyPatch.context() as patch:
        if len(values[rows]):
            patch.setattr(QuantizedWeight, "dequantize", None)
        found = weight[rows]
    assert found.equal(values[rows])


@pytest.mark.slow
def test_compiled_code_reads_a_slice_but_cannot_write_to_it():
    weight, x = quantize(torch.randn(24, 64), "int4"), torch.randn(3, 64)
    product = torch.compile(lambda: x @ weight[:8].T, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(product(), x @ weight.dequantize()[:8].T)
    with pytest.raises(RuntimeError, match="QuantizedWeight"):
        torch.compile(lambda: weight.data[:8].zero_(), backend="aot_eager")()


@pytest.mark.parametrize("row", [-1, 24])
def test_a_row_outside_is_refused(row):
    with pytest.raises(IndexError):
        F.embedding(torch.tensor([row]), quantize(torch.randn(24, 64), "int4"))


def test_a_kernel_refuses_codes_that_were_cut():
    weight = quantize(torch.randn(24, 64), "int4")
    weight.codes = weight.codes[:1]
    with pytest.raises(ValueError, match="codes has 512 bytes"):
        F.linear(torch.randn(1, 64), weight)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"codes": torch.full((4, 64), 16)}, "codes has 16"),
        ({"codes": torch.ones(4, 64)}, "must hold integers"),
        ({"scales": torch.ones(4, 3)}, r"scales is float32 \[4, 3\] on cpu but must be \[4, 2\]"),
        ({"zeros": torch.full((4, 2), -1)}, "zeros has -1"),
        ({"g_idx": torch.full((64,), 2)}, "g_idx has 2"),
        ({"g_idx": torch.zeros(63, dtype=torch.int32)}, "g_idx is int32"),
        ({"bits": 3}, "bits is 3"),
        ({"group_size": 0}, "group_size is 0"),
    ],
)
def test_bad_parts_are_named(changes, words):
    parts = {"codes": torch.zeros(4, 64, dtype=torch.uint8), "scales": torch.ones(4, 2)}
    with pytest.raises(ArgumentError, match=words):
        QuantizedWeight.from_integers(**{**parts, "bits": 4, "group_size": 32, **changes})


@pytest.mark.parametrize(
    ("values", "options", "words"),
    [
        (torch.ones(4, 64), ("int3",), "kind is 'int3'"),
        (torch.ones(64), ("int4",), "must be a matrix"),
        (torch.ones(4, 64), ("nf4", 48), "group_size is 48"),
        (torch.ones(4, 64), ("nf4", 64, False), "symmetric"),
        (torch.full((4, 64), 1e9), ("int4",), "1e\\+09"),
        *[(torch.full((4, 64), math.nan), (kind,), "nan") for kind in KINDS],
    ],
)
def test_quantize_names_what_it_refuses(values, options, words):
    with pytest.raises(ArgumentError, match=words):
        quantize(values, *options)
