"""A token as a device graph. On the CPU, the graphs are emulated as in tests/replay."""

import copy
import importlib
from pathlib import Path

import pytest
import torch
import transformers
from tiny_models import DEVICE, assert_generate_alike, generate, prompt, stock_and_optimized, tiny

import xpufuse
from xpufuse.llm.decoding import replay
from xpufuse.runtime.backends import device_graphs


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """The number of replays of each."""
    if DEVICE == "cpu":
        monkeypatch.syspath_prepend(Path(__file__).parents[1] / "replay")
        emulated = importlib.import_module("emulated_device")
        emulated.install(monkeypatch, emulated.Device())
    monkeypatch.setattr(replay, "_pools", type(replay._pools)())
    device_graphs._callers.clear()
    counts, record = [], device_graphs.Pool.record

    def counted(pool, function):
        graph, results = record(pool, function)
        index, run = len(counts), graph.replay
        counts.append(0)
        graph.replay = lambda: (counts.__setitem__(index, counts[index] + 1), run())
        return graph, results

    monkeypatch.setattr(device_graphs.Pool, "record", counted)
    return counts


def test_one_graph_serves_a_cache_until_it_moves(graphs):
    stock, model = stock_and_optimized()
    assert_generate_alike(model, stock, length=251, new=9)
    assert graphs == [4, 2]


@torch.no_grad()
def test_caches_take_turns_and_results_are_kept(graphs):
    results = []
    for model in stock_and_optimized():
        kept, caches = [], [transformers.DynamicCache(), transformers.DynamicCache()]
        for step, token in enumerate(prompt(length=10)["input_ids"].T):
            out = model(token[None], past_key_values=caches[step % 2])
            kept.append(out.logits)
        results.append([*kept, *(layer.keys for each in caches for layer in each.layers)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    assert sorted(graphs) == [3, 4]


def test_a_mask_is_read_anew(graphs):
    stock, model = stock_and_optimized()
    inputs = prompt(length=6)
    for padding in (2, 3):
        inputs["attention_mask"][:, :padding] = 0
        ours, theirs = (
            each.generate(**inputs, max_new_tokens=5, min_new_tokens=5) for each in (model, stock)
        )
        assert ours.tolist() == theirs.tolist()
    assert sum(graphs) == 3 + 4


def test_generation_goes_on_when_a_recording_runs_out_of_memory(graphs, monkeypatch):
    stock, model = stock_and_optimized()
    attempts = []

    def fail(*_):
        attempts.append(None)
        raise torch.OutOfMemoryError

    run = replay.Replay._run
    monkeypatch.setattr(
        replay.Replay, "_run", lambda *x: fail() if device_graphs.is_capturing() else run(*x)
    )
    assert_generate_alike(model, stock)
    assert (graphs, len(attempts)) == ([], 1)


def test_graphs_can_be_freed_and_switched_off(graphs):
    stock, model = stock_and_optimized()
    with xpufuse.replay(False):
        assert_generate_alike(model, stock)
    assert not graphs
    generate(model)
    xpufuse.empty_cache()
    assert not replay._pools
    assert_generate_alike(model, stock)
    assert graphs == [4, 4]


@pytest.fixture
def kernels():
    """The emulation cannot replay a reference's backward pass."""
    with xpufuse.force_kernels():
        yield


def test_training_and_generation_take_turns_with_their_graphs(graphs, kernels):
    stock = tiny(num_hidden_layers=6).train()
    model, tokens = xpufuse.optimize(copy.deepcopy(stock)), prompt(length=8)["input_ids"]
    counts = []
    for _ in range(5):
        losses = [each(tokens, labels=tokens, use_cache=False).loss for each in (model, stock)]
        # What the step has saved for backward must outlast the tokens' graph.
        assert_generate_alike(model, stock, length=1, new=3)
        for each, loss in zip((model, stock), losses, strict=True):
            each.zero_grad()
            loss.backward()
            torch.optim.SGD(each.parameters(), lr=1e-3).step()
        gradients = ([x.grad for x in each.parameters()] for each in (model, stock))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
        counts.append((xpufuse.report(model).replays, sum(graphs)))
    (steps, all_replays), (later_steps, later_replays) = counts[-2:]
    assert later_steps > steps
    assert later_replays - all_replays >= later_steps - steps + 2
