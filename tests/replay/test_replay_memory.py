"""The recordings' memory levels off, comes back, and gives way when there is too little."""

import gc

import pytest
import torch
from comparing import DEVICE, Subject, accelerator, compare, counting, explained
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import (
    DROPOUT,
    MLP,
    ROWS,
    STACK,
    WIDTH,
    Stack,
    batch,
    gradients,
    infer,
    loss_of,
    train,
    warm_up,
)

import xpufuse
from xpufuse.capture.replay.segment import Segment
from xpufuse.runtime.backends import device_graphs
from xpufuse.runtime.collector import paused_collector

DEEP = Subject(lambda: Stack(6))


def pooled_bytes():
    """In the private pools of device graphs."""
    if DEVICE == "cpu":
        return accelerator.memory_reserved()
    torch.cuda.empty_cache()
    segments = (each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"]))
    return sum(each["total_size"] for each in segments)


@pytest.fixture
def before():
    """With the workspaces that cuBLAS keeps. From then on nothing is left to the collector."""
    run(MLP.optimized())
    xpufuse.empty_cache()
    gc.collect(1)
    with paused_collector():
        yield pooled_bytes()


def run(model):
    list(warm_up(model))
    list(infer(model, steps=4))


def test_memory_levels_off(before):
    model = MLP.optimized()
    run(model)
    warm = pooled_bytes()
    with counting() as counts:
        for _ in range(5):
            run(model)
    assert pooled_bytes() == warm > before
    assert counts == {"forward": 40, "backward": 20}


def test_a_backward_pass_reuses_what_it_has_read(before, request):
    def pooled_by_training():
        model = DEEP.optimized()
        with counting() as counts:
            list(train(model, lambda: batch(2**12 if DEVICE == "cpu" else 2**18, WIDTH), steps=3))
        assert counts == {"forward": 1, "backward": 1, "recordings": 2}
        pooled = pooled_bytes() - before
        xpufuse.empty_cache()
        return pooled

    apart = pooled_by_training()
    request.getfixturevalue("recycling")
    assert pooled_by_training() < apart


def test_the_last_activations_share_a_block_that_large_gradients_fit(monkeypatch):
    monkeypatch.setattr("xpufuse.capture.replay.gradient_room.FEWEST_BYTES", 0)
    monkeypatch.setattr("xpufuse.capture.replay.gradient_room.LIVE_GRADIENTS", 1)
    widths = WIDTH, 4 * WIDTH, 2 * WIDTH, WIDTH, WIDTH
    subject = Subject(lambda: nn.Sequential(*map(nn.Linear, widths, widths[1:])))
    blocks, empty = [], torch.empty

    def noted(*args, **options):
        if args == (ROWS * widths[1] * torch.float32.itemsize,):
            blocks.append(args)
        return empty(*args, **options)

    model = subject.optimized()
    model(batch())
    monkeypatch.setattr(torch, "empty", noted)
    assert compare(subject, train)["backward"] > 1
    assert len(blocks) == 1, "in the recording, and in no call after the first"


def _after_a_retained_pass(model):
    parameters, loss = [*model.parameters()], loss_of(model(batch()))
    yield torch.autograd.grad(loss, parameters, retain_graph=True)
    yield torch.autograd.grad(loss, parameters)


def _before_a_second_derivative(model):
    parameters, out, vector = [*model.parameters()], model(batch()), batch(requires_grad=True)
    grads = torch.autograd.grad(out, parameters, vector, create_graph=True)
    yield torch.autograd.grad(out, parameters, batch())
    yield torch.autograd.grad(loss_of(grads), vector)


def _while_a_later_pass_waits(model):
    for loss in [loss_of(model(batch())) for _ in range(2)]:
        yield torch.autograd.grad(loss, [*model.parameters()])


@pytest.mark.parametrize(
    "unusual", [_after_a_retained_pass, _before_a_second_derivative, _while_a_later_pass_waits]
)
def test_saved_memory_is_not_reused_while_it_may_be_read(recycling, unusual):
    def script(model):
        for _ in range(4):
            model.zero_grad()
            (loss_of(model(batch())) + loss_of(model(batch()))).backward()
        for _ in range(2):
            yield from unusual(model)

    assert compare(MLP.fresh(), script)["backward"] >= 6


@pytest.mark.parametrize("way", ["del", "to", "empty_cache"])
def test_memory_comes_back(before, way):
    model = MLP.optimized(is_kept=False)
    run(model)
    assert pooled_bytes() > before
    if way == "del":
        del model
    elif way == "to":
        model.to("cpu" if DEVICE != "cpu" else torch.float64)
    else:
        xpufuse.empty_cache()
    assert pooled_bytes() <= before


def test_a_waiting_backward_pass_keeps_the_memory_until_it_has_run(before):
    model = MLP.optimized()
    run(model)
    loss = loss_of(model(batch()))
    xpufuse.empty_cache()
    assert pooled_bytes() > before
    loss.backward()
    assert pooled_bytes() <= before


def test_replay_starts_again_after_empty_cache():
    def script(model):
        for _ in range(3):
            yield from train(model, steps=4)
            xpufuse.empty_cache()

    assert compare(MLP, script) == {"forward": 6, "backward": 6, "recordings": 6}


@pytest.mark.parametrize("failing", [0, 1], ids=["forward", "backward"])
def test_out_of_memory_while_recording(before, monkeypatch, failing):
    monkeypatch.setattr("xpufuse.capture.replay.segment.CALLS_BEFORE_RETRY", 8)
    record, subject, seen = device_graphs.Pool.record, DROPOUT.fresh(), []

    def starved(pool, function):
        def greedy():
            result = function()
            if len(seen) == 1 + failing:
                torch.empty(2**45, device=DEVICE)
            return result

        seen.append(None)
        return record(pool, greedy)

    def script(model, bystander):
        yield from warm_up(bystander)
        with monkeypatch.context() as patch:
            patch.setattr(device_graphs.Pool, "record", starved)
            yield from train(model, steps=3)
        assert pooled_bytes() <= before
        yield from train(model, steps=12)
        yield from warm_up(bystander)

    counts = compare(subject, script, MLP)
    assert len(seen) == 1 + failing
    assert counts["backward"] > 2 * 2, "only the bystander was recorded again"
    assert "it ran out of memory" in explained(subject.optimized(), batch())


@pytest.fixture
def shortages(monkeypatch):
    """A list. While there are recordings, each item makes a call run out at its end."""
    pending, build = [], Segment.__init__

    def starved(segment, *args):
        def forward(*inputs):
            results = segment.module.forward(*inputs)
            if pending and device_graphs.holders:
                pending.pop()
                raise torch.OutOfMemoryError
            return results

        build(segment, *args)
        segment._forward = forward

    monkeypatch.setattr(Segment, "__init__", starved)
    return pending


def test_a_call_that_is_tried_again_draws_the_same_numbers(shortages):
    def script(model):
        shortages.clear()
        yield from warm_up(model)
        shortages.append(True)
        yield from train(model, lambda: batch(ROWS + 1, WIDTH), steps=1)
        yield torch.rand(2, device=DEVICE)

    compare(DROPOUT.fresh(), script)
    assert not shortages


def test_under_a_checkpoint_the_error_stands_and_the_memory_is_freed(before, shortages):
    model = DROPOUT.fresh().optimized()
    list(warm_up(model))
    shortages.append(True)
    with pytest.raises(torch.OutOfMemoryError):
        checkpoint(model, batch(), use_reentrant=False)
    assert pooled_bytes() <= before


def test_a_device_that_is_nearly_full_is_not_given_more_recordings(monkeypatch):
    monkeypatch.setattr(accelerator, "max_memory_allocated", lambda device: 2**50)
    subject = STACK.fresh()

    def script(second, first):
        for _ in range(6):
            loss_of(first(batch()) + second(batch())).backward()
        yield gradients(first), gradients(second)

    assert compare(subject, script, MLP) == {"forward": 4, "backward": 4, "recordings": 2}
    assert "too little memory to spare" in explained(subject.optimized(), batch())
