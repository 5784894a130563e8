"""Attention that hides keys with a fill is found however it is written, and keeps its results."""

import copy
import math
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from judging import DEVICE, Net, assert_same_results, fused, judge, kernels_of, results

import xpufuse
from xpufuse.ops.attention.written_out import adjusted_attention

ATTENTION = "scaled_dot_product_attention"
SOFTMAX = "scale + fill + softmax"
TOKENS, WIDTH = 12, 16
INF, LOWEST = math.inf, torch.finfo(torch.float32).min


def product(q, k):
    return q @ k.transpose(-2, -1)


def nanogpt(m, q, k, v, real):
    tokens = q.size(2)
    att = product(q, k) * (1.0 / math.sqrt(k.size(-1)))
    att = att.masked_fill(m.lower[:, :, :tokens, :tokens] == 0, float("-inf"))
    return F.dropout(F.softmax(att, dim=-1), m.dropout) @ v


def in_place_then_scaled(m, q, k, v, real):
    scores = q @ k.transpose(2, 3)
    scores.masked_fill_(~real, -torch.inf)
    return torch.softmax(scores / k.shape[-1] ** 0.5, dim=-1) @ v


def by_where(m, q, k, v, real):
    scores = torch.matmul(q, k.permute(0, 1, 3, 2)) / 4
    return torch.where(real, scores, torch.full_like(scores, -1e4)).softmax(-1) @ v


def two_fills(m, q, k, v, real):
    scores = torch.where(m.lower == 0, -1e9, q @ k.mT * 0.25).where(real, torch.tensor(-1e9))
    return scores.softmax(3) @ v


def with_a_bias(m, q, k, v, real):
    scores = product(q, k) * 0.25 + m.lower.cumsum(-1).to(q.dtype)
    return scores.masked_fill(~real, LOWEST).softmax(-1) @ v


def by_einsum(m, q, k, v, real):
    q, k, v = (each.transpose(1, 2).contiguous() for each in (q, k, v))
    energy = torch.einsum("nqhd,nkhd->nhqk", [q, k]).masked_fill(real == 0, -1e20)
    return torch.einsum("nhql, nlhd -> nqhd", (energy / 4).softmax(3), v).flatten(2)


def by_ellipses(m, q, k, v, real):
    scores = torch.einsum("...jd,...id->...ij", k, q) * 0.25
    weights = scores.masked_fill(~real, -torch.finfo(torch.float32).max).softmax(-1)
    return torch.einsum("...ij,...jd->...id", weights, v)


def one_head(m, q, k, v, real):
    scores = torch.bmm(q[:, 0], k[:, 0].transpose(1, 2)) / torch.sqrt(torch.tensor(16.0))
    return torch.bmm(scores.masked_fill(~real[:, 0], -1e9).softmax(-1), v[:, 0])


def scale_on_the_query(m, q, k, v, real):
    return product(q * 0.25, k).masked_fill(~real, -INF).softmax(-1) @ v


def weights_of(q, k, real, fill=-INF, dim=-1):
    return (product(q, k) / 4).masked_fill(~real, fill).softmax(dim)


def scores_returned(m, q, k, v, real):
    scores = (product(q, k) / 4).masked_fill(~real, -9.0)
    return scores.softmax(-1) @ v, scores


def different_fills(m, q, k, v, real):
    scores = product(q, k).masked_fill(m.lower == 0, -1e4) / 4
    return scores.masked_fill(~real, -1e9).softmax(-1) @ v


# What each is fused into on the CPU, and on a GPU.
WAYS = {
    "nanogpt": (nanogpt, ATTENTION, SOFTMAX),
    "in place, then scaled": (in_place_then_scaled, ATTENTION, "fill + scale + softmax"),
    "where": (by_where, ATTENTION, SOFTMAX),
    "two fills": (two_fills, ATTENTION, SOFTMAX),
    "with a bias": (with_a_bias, ATTENTION, "scale + mask + fill + softmax"),
    "einsum": (by_einsum, ATTENTION, "fill + scale + softmax"),
    "einsum with ellipses": (by_ellipses, ATTENTION, SOFTMAX),
    "one head": (one_head, ATTENTION, SOFTMAX),
    "scale on the query": (scale_on_the_query, ATTENTION, None),
    "weights returned": (
        lambda m, q, k, v, real: ((w := weights_of(q, k, real)) @ v, w),
        SOFTMAX,
        SOFTMAX,
    ),
    "weights transposed": (
        lambda m, q, k, v, real: torch.einsum("bhji,bhjd->bhid", weights_of(q, k, real), v),
        SOFTMAX,
        SOFTMAX,
    ),
    "different fills": (different_fills, SOFTMAX, SOFTMAX),
    "scores returned": (scores_returned, None, None),
    "over the queries": (lambda m, q, k, v, real: weights_of(q, k, real, -9.0, 2) @ v, None, None),
    "a learned fill": (
        lambda m, q, k, v, real: (product(q, k) / 4).where(real, v.mean()).softmax(-1) @ v,
        None,
        None,
    ),
}


def attending(function, dropout=0.0, tokens=TOKENS):
    model = Net(function)
    model.register_buffer("lower", torch.ones(1, 1, tokens, tokens).tril())
    model.dropout = dropout
    return model.to(DEVICE)


def padded_inputs(tokens=TOKENS):
    """The second sequence ends in padding."""
    real = torch.arange(tokens) < torch.tensor([tokens, tokens // 2]).view(2, 1, 1, 1)
    return [each.to(DEVICE) for each in (*torch.randn(3, 2, 3, tokens, WIDTH), real)]


@pytest.mark.parametrize("name", WAYS)
def test_ways_to_write_it(name):
    function, pattern = WAYS[name][0], WAYS[name][1 if DEVICE == "cpu" else 2]
    explanation, kernels = judge(attending(function), *padded_inputs())
    found = [each for each in fused(explanation) if "softmax" in each or ATTENTION in each]
    assert found == [pattern] * bool(pattern)
    assert not pattern or f"{pattern.split()[-1]}_backward" in kernels


def assert_like_stock(model, stock, inputs):
    """With NaN and the infinities in the same places. Returns the operators whose kernels ran."""
    expected, next_numbers = results(stock, inputs), torch.rand(4, device=DEVICE)
    with xpufuse.record() as calls:
        ours = results(model, inputs)
    assert torch.equal(torch.rand(4, device=DEVICE), next_numbers)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
    return kernels_of(calls)


def test_sequences_of_any_length_drop_what_stock_drops(graphs):
    stock = attending(nanogpt, dropout=0.3, tokens=80)
    model = xpufuse.optimize(copy.deepcopy(stock))
    for tokens in (12, 72, 40):
        kernels = assert_like_stock(model, stock, padded_inputs(tokens))
        assert (ATTENTION if DEVICE == "cpu" else "softmax") in kernels
    assert len(graphs) == 2


def test_a_scale_may_be_computed_from_a_size_that_varies():
    stock = attending(in_place_then_scaled)
    model = copy.deepcopy(stock)
    model.compile(backend="xpufuse", dynamic=True)
    for width in (WIDTH, 8):
        *tensors, real = padded_inputs()
        kernels = assert_like_stock(model, stock, [*(x[..., :width] for x in tensors), real])
        assert (ATTENTION if DEVICE == "cpu" else "softmax") in kernels


@pytest.mark.parametrize("fill", [-INF, -1e4, LOWEST, 0.0, None])
def test_hard_values_give_stocks_results(fill):
    """Without a fill, the mask is added."""

    def function(m, q, k, v, shown):
        if fill is None:
            return (product(q, k) / 4 + shown.to(q.dtype).log()).softmax(-1) @ v
        return weights_of(q, k, shown, fill) @ v

    stock, generator = attending(function), random.Random(0)
    model = xpufuse.optimize(copy.deepcopy(stock))
    is_fused = DEVICE == "cpu" and fill != 0

    def check(change):
        *tensors, real = padded_inputs(40)
        shown = real & (torch.rand(40, 40, device=DEVICE) < 0.7)
        shown[..., 0] = True
        change(*tensors, shown)
        return ATTENTION in assert_like_stock(model, stock, [*tensors, shown])

    assert check(lambda *_: None) == is_fused
    # A query that sees no key has NaN for its weights, or with a finite fill equal ones.
    is_uniform = fill not in (None, -INF)
    assert check(lambda q, k, v, shown: shown[1, :, 5:9].zero_()) == (is_fused and is_uniform)
    for _ in range(9):
        at, bad = generator.randrange(3), generator.choice([math.nan, INF, -INF])
        place = 1, generator.randrange(3), generator.choice([3, 39]), generator.randrange(WIDTH)
        check(lambda *tensors, at=at, place=place, bad=bad: tensors[at][place].fill_(bad))

    # One query's scores are all -2^14, and so below a fill of -1e4.
    q, k, v, shown = padded_inputs(40)
    q[0, 0, 2], k[0, 0, :, 0] = 0, 1
    q[0, 0, 2, 0] = -(2.0**16)
    shown = shown & torch.ones(40, 40, dtype=torch.bool, device=DEVICE).tril()
    ours, expected = (results(each, [q, k, v, shown])["output 0"] for each in (model, stock))
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize("autocast", [False, True])
def test_a_softmax_in_fp32_between_16_bit_products(autocast):
    def function(m, q, k, v, real):
        scores = (product(q, k) / 4).masked_fill(~real, -1e4)
        return scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32)).type_as(v) @ v

    model, dtype = attending(function), torch.float32 if autocast else torch.bfloat16
    inputs = [x.bfloat16() if x.is_floating_point() else x for x in padded_inputs(40)]
    exact = results(model, inputs, torch.float64)
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        stock = results(model, inputs, dtype)
        with xpufuse.record() as calls:
            ours = results(xpufuse.optimize(model), inputs, dtype)
    assert (ATTENTION if DEVICE == "cpu" else "softmax") in kernels_of(calls)
    assert_same_results(ours, stock, exact)


def test_it_has_second_derivatives():
    stock = attending(two_fills)
    *tensors, real = padded_inputs()
    real[1] = False

    def penalty_gradients(model):
        leaves = [each.clone().requires_grad_() for each in tensors]
        grads = torch.autograd.grad(model(*leaves, real).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in grads), leaves)

    found = penalty_gradients(xpufuse.optimize(copy.deepcopy(stock)))
    torch.testing.assert_close(found, penalty_gradients(stock), rtol=1e-4, atol=1e-3)


def step_by_step(q, k, v, adjustments, dropout_p):
    scores = product(q, k)
    for name, *operands in adjustments:
        scores = getattr(scores, name)(*operands)
    return F.dropout(scores.softmax(-1), dropout_p) @ v


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU runs the formula")
def test_random_masks_and_adjustments_give_the_formulas_results():
    generator = random.Random(0)

    def condition(shape):
        kept = [generator.choice((1, size)) for size in shape]
        return torch.rand(kept[generator.randrange(len(kept)) :]) < generator.choice((0.1, 0.6))

    def outcome(attend, tensors, seed):
        leaves = [each.clone().requires_grad_() for each in tensors]
        torch.manual_seed(seed)
        out = attend(*leaves)
        return out, torch.autograd.grad(out, leaves, torch.ones_like(out).cumsum(-1) / WIDTH)

    fused_runs = 0
    for seed in range(60):
        batch = [generator.randint(1, 3) for _ in range(generator.randint(1, 3))]
        queries, keys = generator.randint(1, 40), generator.randint(1, 40)
        shape, fill = (*batch, queries, keys), generator.choice((-INF, -1e4, -1e9, LOWEST, -50.0))
        bias = [("add", torch.randn(condition(shape).shape))] * generator.randint(0, 1)
        fills = [(name, condition(shape), fill) for name in ("masked_fill", "where")]
        steps = [("mul", 0.5), *bias, *generator.sample(fills, generator.randint(0, 2)), ("div", 2)]
        options = {"adjustments": steps, "dropout_p": generator.choice((0.0, 0.2))}
        tensors = [torch.randn(*batch, tokens, WIDTH) for tokens in (queries, keys, keys)]
        with xpufuse.record() as calls:
            ours = outcome(
                partial(adjusted_attention, **options, dtype=torch.float32), tensors, seed
            )
        expected = outcome(
            partial(step_by_step, **options), [each.double() for each in tensors], seed
        )
        torch.testing.assert_close(
            ours, expected, rtol=1e-4, atol=2e-5, equal_nan=True, check_dtype=False
        )
        fused_runs += ATTENTION in kernels_of(calls)
    assert fused_runs > 30
