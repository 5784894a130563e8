"""Large layers, whose gradients a replay makes in ordinary tensors."""

import pytest
import torch
from comparing import DEVICE, Subject, compare, explained
from torch import nn
from training import batch, gradients, loss_of, step, train

from xpufuse.capture.replay import autograd, copies, recording
from xpufuse.runtime.torch_internals import run_engine

WIDTH = 64


@pytest.fixture(autouse=True)
def uncopied(monkeypatch):
    """Every matrix is large. Has, for each gradient that is recorded, whether it needs no copy."""
    monkeypatch.setattr(copies, "LARGE_GRADIENT_BYTES", 512)
    seen, find = [], copies.Destinations.position_or_alias

    def noted(self, result):
        seen.append(type(found := find(self, result)) is int)
        return found

    monkeypatch.setattr(copies.Destinations, "position_or_alias", noted)
    return seen


@pytest.fixture(autouse=True)
def allocations(monkeypatch):
    """The emulation sees our operators only from outside, so this allocates as they do."""

    def run(*args):
        found = run_engine(*args)
        return [x.new_empty_strided(x.shape, x.stride()).copy_(x) for x in found]

    if DEVICE == "cpu":
        monkeypatch.setattr(recording, "run_engine", run)


def _layers():
    layers = [each for _ in range(4) for each in (nn.Linear(WIDTH, WIDTH), nn.GELU())]
    return nn.Sequential(*layers[:-1])


LAYERS = Subject(_layers)


def few_rows():
    return batch(4, WIDTH)


def test_each_weights_gradient_is_made_where_it_stays(uncopied):
    def script(model):
        for _ in range(10):
            yield [each.clone() for each in step(model, few_rows())[1].values()]

    assert compare(LAYERS, script)["backward"] == 8
    assert sum(uncopied[:8]) == 4


def test_gradients_that_are_kept_stay_as_they_are(uncopied):
    """So their addresses never repeat, and in the end they are copied."""
    counts = compare(LAYERS, lambda model: train(model, few_rows, steps=12))
    assert counts["backward"] == 10
    assert counts["recordings"] == 1 + autograd.MOST_WITH_DESTINATIONS + 1
    assert sum(uncopied) == 4 * autograd.MOST_WITH_DESTINATIONS


def test_gradients_accumulate():
    def script(model):
        for _ in range(4):
            model.zero_grad()
            for _ in range(3):
                loss_of(model(few_rows())).backward()
            yield [each.clone() for each in gradients(model).values()]

    assert compare(LAYERS, script)["backward"] == 10


def test_with_many_rows_they_are_not_replayed():
    subject = LAYERS.fresh()
    assert not compare(subject, lambda model: train(model, lambda: batch(64, WIDTH), steps=4))
    assert "device is the slower side" in explained(subject.optimized(), batch(64, WIDTH))


@pytest.mark.parametrize("long", range(3))
def test_results_are_copied_however_many_are_long(long):
    results = [batch(copies.BATCH_CHUNK + 1 if at < long else 3) for at in range(5)]
    for copy, result in zip(copies.Outlet(results).drain(), results, strict=True):
        assert torch.equal(copy, result)
        assert copy.data_ptr() != result.data_ptr()
