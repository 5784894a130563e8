"""The parts of a transformer are found however they are written, and near misses are left alone."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from judging import DEVICE, Net, fused, judge, kernels_of, results
from torch import nn

import xpufuse

WIDTH = 16


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


def centred_norm(m, x):
    x = x.float()
    mean = x.mean(-1, keepdim=True)
    return (x - mean) * torch.rsqrt((x - mean).pow(2).mean(-1, keepdim=True) + 1e-5) * m.w + m.b


def by_variance(m, x):
    spread = x.var(dim=-1, keepdim=True, unbiased=False)
    return m.w * ((x - x.mean(dim=-1, keepdim=True)) / torch.sqrt(spread + 1e-5)) + m.b


def pre_norm(m, x, y):
    total = x + y
    return total + m.norm(total).sin()


def summed_in_place(m, x, y):
    x = x.sin()
    x += y
    return m.norm(x) * x


def overwritten_on_the_way(m, x):
    squares = x.pow(2)
    squares[..., 0] = 1
    return x * torch.rsqrt(squares.mean(-1, keepdim=True) + 1e-6)


def sum_read_first(m, x, y):
    total = x + y
    return total.sin() * m.norm(total)


NORMS = {
    "called": (lambda m, x: m.norm(x), "layer_norm"),
    "rms called": (lambda m, x: F.rms_norm(x, (WIDTH,), m.w), "rms_norm"),
    "weight first": (lambda m, x: m.w * rms(x).to(x.dtype), "rms_norm"),
    "weight plus one": (lambda m, x: (rms(x) * (1 + m.w)).type_as(x), "rms_norm"),
    "divided": (lambda m, x: x / ((x * x).mean(-1, keepdim=True) + 1e-6).sqrt(), "rms_norm"),
    "transposed": (
        lambda m, x: (rms(x.transpose(0, 1)) * m.w).transpose(0, 1).view(-1),
        "rms_norm",
    ),
    "centred": (centred_norm, "layer_norm"),
    "by variance": (by_variance, "layer_norm"),
    "after a sum": (lambda m, x, y: m.norm(x + y), "add + layer_norm"),
    "sum used again": (pre_norm, "add + layer_norm"),
    "summed in place": (summed_in_place, "add + layer_norm"),
    "sum returned": (lambda m, x, y: (total := x + y, m.norm(total)), "layer_norm"),
    "sum read first": (sum_read_first, "layer_norm"),
    "sum that broadcasts": (lambda m, x, y: m.norm(x + y[0]), "layer_norm"),
    "another dimension": (lambda m, x: x * (x.pow(2).mean(1, keepdim=True) + 1e-6).rsqrt(), None),
    "another tensor": (lambda m, x, y: y * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(), None),
    "unbiased": (
        lambda m, x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(),
        None,
    ),
    "overwritten on the way": (overwritten_on_the_way, None),
}


def inputs_of(function, *shape):
    return [torch.randn(shape) for _ in range(function.__code__.co_argcount - 1)]


def assert_found(model, inputs, family, pattern, operator=None):
    explanation, kernels = judge(model, *inputs)
    assert [each for each in fused(explanation) if family in each] == [pattern] * bool(pattern)
    if pattern:
        assert (operator or pattern.split()[-1]) in kernels


@pytest.mark.parametrize("name", NORMS)
def test_norm(name):
    function, pattern = NORMS[name]
    model = Net(function, norm=nn.LayerNorm(WIDTH), w=torch.randn(WIDTH), b=torch.randn(WIDTH))
    assert_found(model, inputs_of(function, 3, 5, WIDTH), "_norm", pattern)


def skip_without_gradients(m, x):
    with torch.no_grad():
        normed = m.norm(x)
    return x + normed


@pytest.mark.parametrize(
    ("function", "is_passed_on"),
    [
        (lambda m, x: x + m.norm(x).sin(), True),
        (lambda m, x: (x + x.sin(), m.norm(x)), False),
        (skip_without_gradients, False),
    ],
)
def test_a_skip_around_a_norm_gets_its_gradient_in_the_same_pass(function, is_passed_on, graphs):
    judge(Net(function, norm=nn.LayerNorm(WIDTH)), torch.randn(3, 5, WIDTH))
    assert any("return_sum" in node.kwargs for node in graphs[0].graph.nodes) == is_passed_on


def turned(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def by_chunks(m, x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat([-second, first], -1) * m.sin + m.cos * x


def interleaved(m, x):
    return x * m.cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * m.sin


def partial(m, x):
    head, rest = x[..., :8], x[..., 8:]
    return torch.cat((head * m.cos[:, :8] + turned(head) * m.sin[:, :8], rest), dim=-1)


def half_tables(m, x):
    first, second, cos, sin = x[..., :8], x[..., 8:], m.cos[:, :8], m.sin[:, :8]
    return torch.cat((first * cos - second * sin, first * sin + second * cos), -1)


def interleaved_half_tables(m, x):
    even, odd, cos, sin = x[..., 0::2], x[..., 1::2], m.cos[:, :8], m.sin[:, :8]
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).reshape(x.shape)


def halves_of_one_table(m, x):
    (first, second), (cos, sin) = x.chunk(2, -1), m.cos.chunk(2, -1)
    return torch.cat((cos * first - sin * second, sin * first + cos * second), -1)


def other_way_round(m, x):
    return x * m.cos + torch.cat((-x[..., :8], x[..., 8:]), -1) * m.sin


def halves_into_pairs(m, x):
    return x * m.cos + torch.stack((-x[..., 8:], x[..., :8]), -1).flatten(-2) * m.sin


ROTATIONS = [
    by_chunks,
    interleaved,
    partial,
    half_tables,
    interleaved_half_tables,
    halves_of_one_table,
]


@pytest.mark.parametrize("function", [*ROTATIONS, other_way_round, halves_into_pairs])
def test_rotary_embedding(function):
    model = Net(lambda m, x: function(m, x.transpose(1, 2)))
    for name in ("cos", "sin"):
        model.register_buffer(name, torch.randn(5, WIDTH))
    pattern = "rotary_embedding" if function in ROTATIONS else None
    assert_found(model, [torch.randn(2, 5, 3, WIDTH)], "rotary", pattern)


def as_complex(x):
    return torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))


def as_llama(x, table):
    numbers = as_complex(x)
    table = table.view(1, numbers.shape[1], 1, numbers.shape[-1])
    return torch.view_as_real(numbers * table).flatten(3).type_as(x)


def backwards_by_unflatten(x, table):
    numbers = torch.view_as_complex(x.to(torch.float32).contiguous().unflatten(3, (-1, 2)))
    return torch.view_as_real(table.conj()[:, None] * numbers).flatten(-2, -1).type_as(x)


def widened_in_pairs(x, table):
    x = x.transpose(1, 2)
    numbers = torch.view_as_complex(x.view(*x.shape[:-1], WIDTH // 2, 2).float())
    return torch.view_as_real(numbers * table).reshape(x.shape).to(x.dtype)


def first_features(x, table):
    head = torch.view_as_real(as_complex(x[..., :8]) * table[:, None, :4]).flatten(3)
    return torch.cat((head.type_as(x), x[..., 8:]), -1)


def in_fp64(x, table):
    numbers = torch.view_as_complex(x.double().unflatten(3, (-1, 2)))
    return torch.view_as_real(numbers * table[:, None]).flatten(3).type_as(x)


def product_kept(x, table):
    product = as_complex(x) * table[:, None]
    return torch.view_as_real(product).flatten(3) + product.abs().sum(-1, keepdim=True)


COMPLEX_ROTATIONS = [as_llama, backwards_by_unflatten, widened_in_pairs, first_features]
COMPLEX_NEAR_MISSES = [
    in_fp64,
    product_kept,
    lambda x, table: torch.view_as_real(as_complex(x) / table[:, None]).flatten(3),
    lambda x, table: torch.view_as_real(as_complex(x) * table[:, None, :1]).flatten(3),
    lambda x, table: torch.view_as_real(as_complex(x) * table[:, None]).mT.flatten(3),
]


def rotating(function, learned=False):
    def rotate(m, x):
        angles = m.angles[: x.shape[1]].float()
        return function(x, torch.polar(torch.ones_like(angles), angles))

    model = Net(rotate, angles=torch.randn(9, WIDTH // 2))
    return model.requires_grad_(learned)


@pytest.mark.parametrize("function", [*COMPLEX_ROTATIONS, *COMPLEX_NEAR_MISSES])
def test_rotary_embedding_with_complex_numbers(function):
    pattern = "rotary_embedding" if function in COMPLEX_ROTATIONS else None
    assert_found(rotating(function), [torch.randn(2, 5, 3, WIDTH)], "rotary", pattern)


def test_a_complex_table_that_is_learned_keeps_its_gradient():
    assert_found(rotating(as_llama, learned=True), [torch.randn(2, 5, 3, WIDTH)], "rotary", None)


def test_complex_rotation_of_16_bit_sequences_of_any_length():
    stock = rotating(as_llama).to(DEVICE)
    model = xpufuse.optimize(copy.deepcopy(stock))
    for tokens in (5, 7, 9):
        inputs = [torch.randn(2, tokens, 3, WIDTH, device=DEVICE).bfloat16()]
        with xpufuse.record() as calls:
            ours = results(model, inputs, torch.bfloat16)
        assert kernels_of(calls) == {"rotary_embedding", "rotary_embedding_backward"}
        torch.testing.assert_close(ours, results(stock, inputs, torch.bfloat16))


SOFTMAXES = {
    "scale + softmax": lambda m, x: F.softmax(x / 3, dim=-1),
    "mask + softmax": lambda m, x: (m.mask + x).view(-1, 5, 5).softmax(-1),
    "scale + mask + softmax": lambda m, x: torch.softmax(x * 0.3 + m.mask, 3),
    None: lambda m, x: torch.softmax(x * 0.3 + m.mask, 2),
}


@pytest.mark.parametrize("pattern", SOFTMAXES)
def test_softmax(pattern):
    model = Net(SOFTMAXES[pattern], mask=torch.randn(2, 1, 5, 5))
    assert_found(model, [torch.randn(2, 3, 5, 5)], "softmax", pattern)


def repeated(x, times=2):
    batch, heads, tokens, features = x.shape
    x = x[:, :, None, :, :].expand(batch, heads, times, tokens, features)
    return x.reshape(batch, heads * times, tokens, features)


def weights_of(m, q, k):
    return F.softmax(q @ k.transpose(-2, -1) / math.sqrt(WIDTH) + m.mask, dim=-1)


ATTENTION = "scaled_dot_product_attention"
ATTENTIONS = {
    "called": (lambda m, q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), ""),
    "repeated heads": (
        lambda m, q, k, v: F.scaled_dot_product_attention(
            q, repeated(k[:, :2]), v[:, :2].repeat_interleave(2, dim=1), m.mask
        ),
        "repeat + ",
    ),
    "tiled heads": (
        lambda m, q, k, v: F.scaled_dot_product_attention(
            q, k[:, :2].repeat(1, 2, 1, 1), repeated(v[:, :2])
        ),
        "",
    ),
    "written out": (lambda m, q, k, v: weights_of(m, q, k) @ v, ""),
    "weights returned": (lambda m, q, k, v: ((w := weights_of(m, q, k)) @ v, w), None),
}


@pytest.mark.skipif(torch.cuda.is_available(), reason="attention is PyTorch's on CUDA")
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name):
    function, prefix = ATTENTIONS[name]
    model = Net(function)
    model.register_buffer("mask", torch.randn(6, 6))
    pattern = None if prefix is None else prefix + ATTENTION
    assert_found(model, inputs_of(function, 2, 4, 6, WIDTH), ATTENTION, pattern)


def from_one_layer(m, x):
    up, gate = m.both(x).chunk(2, dim=-1)
    return up * F.gelu(gate)


def gate_returned(m, x):
    gate = m.gate(x)
    return F.silu(gate) * m.up(x), gate


def written_between(m, x):
    x = x.clone()
    first = m.gate(x).detach()
    x.mul_(2)
    return first, m.up(x)


def key_for_a_cache(m, x):
    x = rms(x)
    query, key = m.gate(x), m.up(x)
    return query @ key.mT, key


def layers(function):
    sizes = {"gate": (WIDTH, 24), "up": (WIDTH, 24), "both": (WIDTH, 48), "down": (24, WIDTH)}
    return Net(function, **{name: nn.Linear(*each) for name, each in sizes.items()})


@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (lambda m, x: m.up(x) * F.silu(m.gate(x)), "gated_linear + silu"),
        (lambda m, x: x + m.down(F.silu(m.gate(x)) * m.up(x)), "gated_mlp + silu + add"),
        (from_one_layer, "gated_linear + gelu"),
        (gate_returned, None),
        (lambda m, x: m.up(x.sin()) * F.silu(m.gate(x)), None),
    ],
)
def test_gate(function, pattern):
    operator = pattern and pattern.split()[0]
    assert_found(layers(function), [torch.randn(3, 5, WIDTH)], "gated", pattern, operator)


@pytest.mark.parametrize(
    ("function", "pattern"),
    [
        (lambda m, x: torch.cat((m.gate(x), m.up(x).sin(), m.both(x)), -1), "multi_linear of 3"),
        (key_for_a_cache, "multi_linear of 2"),
        (lambda m, x: (m.gate(x), m.up(x)), None),
        (written_between, None),
    ],
)
def test_layers_that_share_their_input(function, pattern):
    assert_found(layers(function), [torch.randn(3, 5, WIDTH)], "multi", pattern, "multi_linear")


def shifted_loss(m, x, labels):
    logits = m.up(x)[:, :-1].contiguous()
    return F.cross_entropy(
        logits.view(-1, logits.size(-1)), labels[:, 1:].flatten(), reduction="sum"
    )


def loss_and_logits(m, x, labels):
    logits = m.up(x)
    return nn.CrossEntropyLoss(label_smoothing=0.1)(logits.flatten(0, 1), labels.view(-1)), logits


@pytest.mark.parametrize(
    ("function", "pattern", "operator"),
    [
        (shifted_loss, "linear + cross_entropy", "linear_cross_entropy"),
        (loss_and_logits, "cross_entropy", "cross_entropy"),
    ],
)
def test_loss(function, pattern, operator):
    labels = torch.randint(24, (3, 5))
    labels[0, 2] = -100
    inputs = [torch.randn(3, 5, WIDTH), labels]
    assert_found(layers(function), inputs, "entropy", pattern, operator)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the pool is the CPU's")
@pytest.mark.parametrize(("options", "pattern"), [({}, "embedding"), ({"max_norm": 1.0}, None)])
def test_a_large_embedding(monkeypatch, options, pattern):
    monkeypatch.setattr("xpufuse.graph.passes.embeddings.SMALLEST_BYTES", 0)
    model = Net(lambda m, x: m.table(x), table=nn.Embedding(9, WIDTH, padding_idx=-2, **options))
    assert_found(model, [torch.randint(9, (3, 8))], "embedding", pattern)
