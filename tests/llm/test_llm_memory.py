"""Weights may move, caches are ordinary, and an interrupt or a deletion leaves nothing behind."""

import copy
import gc
import io
import itertools
import os
import pickle
import signal
import sys
import weakref
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
import transformers
from tiny_models import (
    DEVICE,
    assert_generate_alike,
    generate,
    objections,
    prompt,
    stock_and_optimized,
    tiny,
)
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from xpufuse import llm
from xpufuse.llm.decoding import cache as growing
from xpufuse.llm.decoding import recording, segments, tracing
from xpufuse.switches import switches


def stored(model):
    for each in model.parameters():
        yield from each.stored_tensors() if isinstance(each, llm.QuantizedWeight) else [each]


def _each(move):
    return lambda model: [move(each) for each in stored(model)]


def _offload_and_reload(tensor):
    values, storage = tensor.clone(), tensor.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    taken = torch.empty_like(values)  # So that the old place is not free.
    storage.resize_(size)
    tensor.copy_(values)
    return taken


def _swap(model):
    for each in model.parameters():
        torch.utils.swap_tensors(each, nn.Parameter(each.clone(), each.requires_grad))


MOVES = {
    "queue": lambda model: pickle.loads(ForkingPickler.dumps(model.state_dict())),
    "share_memory": nn.Module.share_memory,
    "shared storage": _each(torch.Tensor.share_memory_),
    "larger storage": _each(lambda each: each.untyped_storage().resize_(each.nbytes * 2)),
    "offloading": _each(_offload_and_reload),
    "set_": _each(lambda each: each.set_(each.clone())),
    "data": _each(lambda each: setattr(each, "data", each.clone())),
    "swap_tensors": _swap,
}


@pytest.mark.parametrize(("kind", "weights"), [("llama", None), ("llama", "int4"), ("gpt2", "nf4")])
@pytest.mark.parametrize("name", MOVES)
@torch.no_grad()
def test_a_weight_is_read_where_it_lies_now(name, kind, weights):
    if name == "queue" and DEVICE != "cpu":
        pytest.skip("a GPU's memory is shared where it is, and only with another process")
    model = llm.optimize(tiny(kind, num_hidden_layers=1), weights=weights)
    generate(model, length=1, new=2)
    _kept = MOVES[name](model)
    for each in stored(model):  # What is left at an old address is now wrong.
        if each.is_floating_point():
            each.mul_(1.25)
    assert_generate_alike(model, copy.deepcopy(model), length=1, new=2)
    assert not objections(model)


@torch.no_grad()
def test_a_freed_weight_is_not_read():
    _, model = stock_and_optimized(num_hidden_layers=1)
    generate(model)
    model.model.layers[0].mlp.up_proj.weight.untyped_storage().resize_(0)
    model.model.layers[0].forward.previous = lambda x, **_: x
    generate(model)
    assert objections(model) == {"a weight's storage is too small for it"}


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("options", [{}, {"batch": 2}, {"num_beams": 2}])
def test_a_caches_tensors_are_ordinary(options):
    caches = [generate(each, **options).past_key_values for each in stock_and_optimized()]
    for theirs, ours in zip(*(each.layers for each in caches), strict=True):
        for found, expected in (ours.keys, theirs.keys), (ours.values, theirs.values):
            torch.testing.assert_close(found.view(-1), expected.view(-1), rtol=1e-4, atol=1e-4)
            assert found.untyped_storage().nbytes() == found.nbytes
            assert len(saved(found)) == len(saved(expected))
            assert safetensors.torch.load(safetensors.torch.save({"x": found}))["x"].equal(
                found.cpu()
            )
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())


@pytest.mark.parametrize("carry", [copy.deepcopy, lambda each: pickle.loads(saved_plainly(each))])
@torch.no_grad()
def test_a_copied_cache_and_its_original_go_on_apart(carry):
    results = []
    for model in stock_and_optimized():
        cache, token = generate(model).past_key_values, prompt()["input_ids"][:, :1]
        twin = carry(cache)
        cache.crop(-2)
        steps = enumerate([cache, twin, cache, twin])
        results.append([model(token + step, past_key_values=each).logits for step, each in steps])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def saved_plainly(cache):
    data = pickle.dumps(cache)
    assert b"xpufuse" not in data
    return data


@pytest.mark.parametrize(
    "options", [{"batch": 2}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 1}]
)
def test_generation_copies_a_cache_only_when_its_room_is_full(options, monkeypatch):
    _, model = stock_and_optimized()
    capacities, move = [], growing._move
    monkeypatch.setattr(growing, "_move", lambda *x: capacities.append(x[3]) or move(*x))
    generate(model, length=250, new=12, **options)
    assert capacities == [256, 512]


def modes():
    return (
        torch._C._len_torch_dispatch_stack(),
        torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE),
        torch._C._len_torch_function_stack(),
        repr(torch._C._dispatch_tls_local_include_set()),
        repr(torch._C._dispatch_tls_local_exclude_set()),
        torch.utils._python_dispatch.is_in_torch_dispatch_mode(),
        torch.is_grad_enabled(),
        switches.force_kernels,
        gc.isenabled(),
        sys.getprofile(),
    )


@pytest.mark.parametrize("is_signal", [True, False])
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (tracing.FakeTensorMode, "__enter__"),
        (tracing.Tracer, "_bind"),
        (segments, "function_of"),
    ],
)
def test_ctrl_c_in_a_recording_leaves_nothing_on(owner, name, is_signal, monkeypatch, recordings):
    stock, model = stock_and_optimized(num_hidden_layers=1)
    recording._recent.clear()
    before, original, calls = modes(), getattr(owner, name), itertools.count()

    def interrupted(*args, **kwargs):
        result = original(*args, **kwargs)
        if next(calls) == 2:
            if not is_signal:
                raise KeyboardInterrupt
            os.kill(os.getpid(), signal.SIGINT)
        return result

    monkeypatch.setattr(owner, name, interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            generate(model)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert modes() == before
    assert_generate_alike(model, stock)
    assert recordings


def _loaded(folder):
    llm.save(llm.optimize(tiny(), weights="int4"), folder)
    return llm.load(folder).to(DEVICE)


MAKERS = {
    "plain": lambda _: llm.optimize(tiny()),
    "quantized": lambda _: llm.optimize(tiny("gpt2"), weights="int8"),
    "optimized twice": lambda _: llm.optimize(llm.optimize(tiny()), weights="nf4"),
    "not recorded": lambda _: llm.optimize(tiny("bloom")),
    "loaded": _loaded,
}


@pytest.mark.parametrize("tokens", [0, 3])
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_deleted_model_goes_at_once(make, tokens, tmp_path, without_collection):
    model = make(tmp_path)
    if tokens:
        generate(model, new=tokens)
    modules = [weakref.ref(each) for each in model.modules()]
    storages = [StorageWeakRef(each.untyped_storage()) for each in stored(model)]
    del model
    assert not any(each() is not None for each in modules)
    assert all(each.expired() for each in storages)


def test_a_shallow_copy_of_a_block_uses_its_own_attributes():
    stock, model = stock_and_optimized(num_hidden_layers=1)
    generate(model)
    for each in (stock, model):
        twin = each.model.layers[0] = copy.copy(each.model.layers[0])
        twin._modules = twin._modules | {"mlp": nn.Tanh().eval()}
    assert_generate_alike(model, stock)
    assert not objections(model)


def test_a_shallow_copy_of_a_model_saves_its_own_attributes(tmp_path):
    twin = copy.copy(llm.optimize(tiny(), weights="int4"))
    twin.generation_config = transformers.GenerationConfig(repetition_penalty=1.5)
    twin.save_pretrained(tmp_path)
    assert llm.load(tmp_path).generation_config.repetition_penalty == 1.5
