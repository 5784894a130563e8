"""Attention under optimize(): its dropout's draws, and what an Intel GPU leaves to PyTorch."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
import transformers
from judging import DEVICE, Net, kernels_of, traces_transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import xpufuse

ATTENTION = "scaled_dot_product_attention"


def step(model, loss_of):
    torch.manual_seed(5)
    loss = loss_of(model)
    loss.backward()
    grads = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {"loss": loss, **grads}, torch.rand(8, device=DEVICE)


def assert_draws_like_stock(model, loss_of):
    model.to(DEVICE).train()
    expected, next_numbers = step(copy.deepcopy(model), loss_of)
    with xpufuse.record() as calls:
        found, our_next_numbers = step(xpufuse.optimize(model), loss_of)
    assert DEVICE != "cpu" or f"{ATTENTION}_backward" in kernels_of(calls)
    assert torch.equal(our_next_numbers, next_numbers)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def bert(**options):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=2, **sizes, **options)
    return transformers.BertForMaskedLM(config)


def gpt2(**options):
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2, **options)
    return transformers.GPT2LMHeadModel(config)


@traces_transformers
@pytest.mark.parametrize(("make", "attention"), [(bert, "eager"), (gpt2, "sdpa")])
def test_language_models_with_dropout(make, attention):
    tokens = torch.randint(50, (2, 37), device=DEVICE)
    mask = (torch.arange(37) < torch.tensor([[37], [20]])).to(DEVICE)
    assert_draws_like_stock(
        make(attn_implementation=attention),
        lambda model: model(tokens, attention_mask=mask, labels=tokens).loss,
    )


def test_multihead_attention_with_dropout():
    x = torch.randn(19, 3, 16, device=DEVICE)
    net = Net(
        lambda m, x: F.dropout(m.attend(x, x, x, need_weights=False)[0]),
        attend=nn.MultiheadAttention(16, 2, dropout=0.3),
    )
    assert_draws_like_stock(net, lambda model: model(x).square().mean())


def written_out(m, x, p=0.3):
    query, key, value = m.project(x).chunk(3, -1)
    weights = F.dropout((query @ key.transpose(-1, -2) * 0.3).softmax(-1), p)
    return F.dropout(weights @ value, p)


@pytest.mark.parametrize("shape", [(3, 19, 8), (2, 3, 19, 8)], ids=str)
def test_written_out_attention_with_dropout(shape):
    x = torch.randn(shape, device=DEVICE)
    net = Net(written_out, project=nn.Linear(8, 24))
    assert_draws_like_stock(net, lambda model: model(x).square().mean())


@pytest.mark.parametrize("written", [False, True], ids=["called", "written_out"])
def test_the_caller_may_overwrite_what_stock_does_not_keep(written):
    def attend(m, x, bias):
        query, key, value = m.project(x).chunk(3, -1)
        if written:
            return (query @ key.transpose(-1, -2) + bias).softmax(-1) @ value
        return F.scaled_dot_product_attention(query, key, value, bias, dropout_p=0.3)

    def loss_of(model):
        x, bias = torch.randn(2, 3, 19, 8, device=DEVICE), torch.randn(19, 19, device=DEVICE)
        with nullcontext() if written else sdpa_kernel(SDPBackend.MATH):
            out = model(x, bias)
        bias.zero_()
        return out.mul_(2).square().mean()

    assert_draws_like_stock(Net(attend, project=nn.Linear(8, 24)), loss_of)


@pytest.mark.parametrize("forced", [False, True])
def test_written_out_products_stay_pytorchs_on_an_intel_gpu(monkeypatch, forced):
    monkeypatch.setattr(torch.Tensor, "is_xpu", True)
    net = xpufuse.optimize(Net(lambda m, x: written_out(m, x, 0.0), project=nn.Linear(32, 96)))
    with xpufuse.force_kernels(forced), xpufuse.record() as calls:
        net(torch.randn(2, 4, 128, 32))
    assert (ATTENTION in kernels_of(calls)) == forced
