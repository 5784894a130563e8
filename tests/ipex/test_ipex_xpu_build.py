"""What IPEX 2.8.10 for Intel GPUs computes, spelled out by index, and run on CPU tensors."""

import os
from itertools import product

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close

import xpufuse
from xpufuse import ipex
from xpufuse.ipex import allocations
from xpufuse.ipex.llm import xpu_build

functional, modules = ipex.llm.functional, ipex.llm.modules
paged = modules.PagedAttention
BLOCKS, HEADS, FEATURES, TOKENS = 3, 2, 8, 11
TABLE = torch.tensor([[2, 0, 1, 1, 1, 1]], dtype=torch.int32)
LENGTH = torch.tensor([TOKENS], dtype=torch.int32)


@pytest.fixture(autouse=True)
def _as_on_an_intel_gpu(monkeypatch):
    monkeypatch.setattr(xpu_build, "serves", lambda tensor: True)


def _rotated(x, sin, cos, width, half):
    out = x.double()
    for i in range(width):
        partner = (i + width // 2) % width if half else i ^ 1
        sign, column = (-1 if i < partner else 1), i % sin.shape[-1]
        turned = sign * x[..., partner].double() * sin[..., column]
        out[..., i] = x[..., i].double() * cos[..., column] + turned
    return out.to(x.dtype)


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("columns", [8, 4])
@pytest.mark.parametrize(
    ("rows", "table"), [((2, 3), (2, 3, 1)), ((2, 3), (3, 1)), ((3,), (3, 1)), ((3,), (1,))]
)
def test_rotary_tables_broadcast_and_position_ids_is_not_read(rows, table, columns, half):
    query, key = torch.randn(*rows, 6, 12).split([4, 2], -2)
    sin, cos = torch.randn(2, *table, columns)
    expected = [_rotated(x, sin, cos, 8, half) for x in (query, key)]
    with xpufuse.record() as calls:
        got = functional.rotary_embedding(query, key, sin, cos, 8, half, torch.tensor([2, 0, 1]))
    assert [call.backend for call in calls] == ["cpu", "cpu"]
    assert_close([query, key], expected)
    assert got[0] is query and got[1] is key


def test_rotary_tables_that_do_not_fit_change_nothing():
    query, key, table = torch.ones(3, 4, 8), torch.ones(3, 2, 8), torch.randn(4, 8)
    with pytest.raises(xpufuse.ArgumentError, match=r"(?s)broadcast.*position_ids is not read"):
        functional.rotary_embedding(query, key, table, table, 8, True, torch.arange(3))
    assert query.eq(1).all()


def _slots(block_size):
    tokens = torch.arange(TOKENS)
    return TABLE[0, tokens // block_size] * block_size + tokens % block_size


def _stored(new, shape, offset):
    """`offset(block, token in it, head, feature)` is where a value lies in memory."""
    cache = torch.zeros(shape)
    block_size = cache.numel() // (BLOCKS * HEADS * FEATURES)
    for token, slot in enumerate(_slots(block_size).tolist()):
        for h, f in product(range(HEADS), range(FEATURES)):
            cache.view(-1)[offset(*divmod(slot, block_size), h, f)] = new[token, h, f]
    return cache


def _plain_caches(key, value, size, x):
    def offset(x):
        return lambda b, t, h, f: ((b * HEADS + h) * FEATURES + f - f % x) * size + t * x + f % x

    keys = _stored(key, (BLOCKS, HEADS, FEATURES // x, size, x), offset(x))
    return keys, _stored(value, (BLOCKS, HEADS, FEATURES, size), offset(1))


def _attended(query, key, value, earlier=TOKENS, slopes=None, softcap=None):
    """Causal, and in fp64. ALiBi goes by the key's position, as in that build."""
    key, value = (each.double().repeat_interleave(2, 1) for each in (key, value))
    scores = torch.einsum("qhf,khf->hqk", query.double(), key) * 0.3
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    positions = torch.arange(TOKENS)
    if slopes is not None:
        scores += slopes[:, None, None] * positions
    distance = positions[-len(query) :, None] - positions
    weights = scores.masked_fill((distance < 0) | (distance > earlier), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khf->qhf", weights, value).float()


@pytest.mark.parametrize("x", [1, 4])
def test_reshape_and_cache_puts_the_tokens_last(x):
    key, value = torch.randn(2, TOKENS, HEADS, FEATURES)
    expected = _plain_caches(key, value, 6, x)
    caches = [torch.zeros_like(each) for each in expected]
    returned = paged.reshape_and_cache(key, value, *caches, _slots(6))
    assert_close(caches, list(expected), rtol=0, atol=0)
    assert returned[0] is caches[0] and returned[1] is caches[1]


# With a block size of FEATURES, the shapes cannot tell the two builds' layouts apart.
@pytest.mark.parametrize("size", [6, FEATURES])
def test_a_single_query(size):
    query, (key, value) = torch.randn(1, 4, FEATURES), torch.randn(2, TOKENS, HEADS, FEATURES)
    keys, values = _plain_caches(key, value, size, 1)
    out, slopes = torch.empty_like(query), torch.rand(4)

    def attend(keys, *options, **named):
        common = torch.tensor([0, 0, 1, 1]), 0.3, TABLE, LENGTH, size, TOKENS
        return paged.single_query_cached_kv_attention(
            out, query, keys, values, *common, *options, **named
        )

    with xpufuse.record() as calls:
        assert attend(keys.view_as(values), slopes, "auto", -1, 1.0, 1.0, 2.0) is out
    assert calls[0].backend == "cpu"
    assert_close(out, _attended(query, key, value, slopes=slopes, softcap=2.0))
    with pytest.warns(UserWarning, match="ignores window_size"):
        assert_close(attend(keys, None, window_size=3), _attended(query, key, value))
    with pytest.raises(xpufuse.ArgumentError, match=r"must be \[blocks, heads, 8, block_size\]"):
        attend(_plain_caches(key, value, size, 4)[0], None)


@pytest.mark.parametrize("size", [6, FEATURES])
def test_the_flash_caches_have_tokens_before_heads(size):
    query, new = torch.randn(5, 4, FEATURES), torch.randn(2, TOKENS, HEADS, FEATURES)
    shape = BLOCKS, size, HEADS, FEATURES
    expected = [
        _stored(each, shape, lambda b, t, h, f: ((b * size + t) * HEADS + h) * FEATURES + f)
        for each in new
    ]
    caches, out, slopes = [*torch.zeros(2, *shape)], torch.empty_like(query), torch.rand(4)
    returned = paged.reshape_and_cache_flash(*new, *caches, _slots(size))
    assert_close(caches, expected, rtol=0, atol=0)
    assert returned[0] is caches[0] and returned[1] is caches[1]

    starts = torch.tensor([[0, 5], [0, TOKENS]], dtype=torch.int32)
    common = out, query, *caches, *starts, 5, TOKENS, 0.3
    with xpufuse.record() as calls:
        assert paged.flash_attn_varlen_func(*common, True, TABLE, slopes, 4, 0) is out
    assert calls[0].backend == "cpu"
    assert_close(out, _attended(query, *new, 4, slopes))
    with pytest.warns(UserWarning, match="without is_causal the results differ"):
        paged.flash_attn_varlen_func(*common, False, TABLE, slopes)


def test_caches_in_the_cpu_layout_are_refused():
    new, caches = torch.randn(2, TOKENS, HEADS, FEATURES), torch.zeros(2, 3, HEADS, 6, FEATURES)
    with pytest.raises(xpufuse.ArgumentError, match="on an Intel GPU they must be"):
        paged.reshape_and_cache(*new, *caches, _slots(6))
    with pytest.raises(xpufuse.ArgumentError, match=r"must be \[blocks, block_size, 2, 8\]"):
        paged.reshape_and_cache_flash(*new, *caches, _slots(6))


def test_varlen_attention_warns_where_alibi_differs():
    query, new = torch.randn(TOKENS, 4, FEATURES), torch.randn(2, TOKENS, HEADS, FEATURES)
    starts, slopes = torch.tensor([0, TOKENS], dtype=torch.int32), torch.rand(4)
    common = query, *new, torch.empty_like(query), starts, starts, slopes, TOKENS, TOKENS, 0.0, 0.3
    out = functional.varlen_attention(*common, False, True, False, None)
    assert_close(out, _attended(query, *new, slopes=slopes))
    with pytest.warns(UserWarning, match="without is_causal the results differ"):
        functional.varlen_attention(*common, False, False, False, None)


def test_linear_gelu_is_the_tanh_form():
    layer, x = nn.Linear(16, 16), 4 * torch.randn(8, 16)
    assert_close(modules.LinearGelu(layer)(x), F.gelu(layer(x), approximate="tanh"))


def test_the_dtypes_of_mixed_operands():
    x, y = torch.randn(2, 4, 16)
    assert_close(functional.silu_mul(x.half(), y), (F.silu(x.half()) * y).half(), rtol=2e-3, atol=0)
    weight, bias = torch.randn(2, 16).bfloat16()
    expected = F.layer_norm(x, (16,), weight.float(), bias.float(), 0.1)
    assert_close(functional.fast_layer_norm(x, (16,), weight, bias, 0.1), expected)
    with torch.autocast("cpu"):
        assert_close(functional.fast_layer_norm(x, (16,), weight, bias, 0.1), expected.bfloat16())


@pytest.fixture
def meta_for_xpu(monkeypatch):
    to = nn.Module.to
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    monkeypatch.setattr(nn.Module, "to", lambda self, x: to(self, "meta" if x == "xpu" else x))


@pytest.fixture
def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config).bfloat16().eval()


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float32),
        ({"dtype": torch.bfloat16}, torch.bfloat16),
        ({"quantization_config": "int8"}, torch.float16),
    ],
)
def test_optimize_moves_and_converts_a_copy(llama, meta_for_xpu, options, dtype):
    model = ipex.llm.optimize(llama, device="xpu", **options)
    assert {(each.device.type, each.dtype) for each in model.parameters()} == {("meta", dtype)}
    assert (llama.device.type, llama.dtype) == ("cpu", torch.bfloat16)


def test_optimize_moves_any_model_but_only_to_an_intel_gpu(llama, net, meta_for_xpu):
    assert ipex.llm.optimize(net.eval(), device="xpu").head.weight.is_meta
    model = ipex.llm.optimize(llama)
    assert (model.device.type, model.dtype) == ("cpu", torch.bfloat16)


def test_optimize_without_an_intel_gpu_changes_nothing(llama, monkeypatch):
    monkeypatch.setattr(torch.xpu, "is_available", lambda: False)
    with pytest.raises(xpufuse.ArgumentError, match="sees no Intel GPU"):
        ipex.llm.optimize(llama, inplace=True, device="xpu")
    assert llama.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("build", "before", "after"),
    [("20250101", None, "1"), ("20250101", "0", "0"), (None, None, None)],
)
def test_the_limit_on_allocations(monkeypatch, build, before, after):
    monkeypatch.setattr(os, "environ", {allocations.SWITCH: before} if before else {})
    monkeypatch.setattr(torch, "__version__", "2.8.0")
    monkeypatch.setattr(torch.version, "xpu", build, raising=False)
    allocations.lift_limit()
    assert os.environ.get(allocations.SWITCH) == after
