"""Whatever a script does with two models, and in whatever order, replay changes no value."""

import random
from functools import partial

import pytest
import torch
from comparing import DEVICE, compare
from torch.utils.checkpoint import checkpoint
from training import DROPOUT, MLP, batch, gradients, infer, loss_of, warm_up

import xpufuse

FIRST, SECOND = MLP.fresh(), DROPOUT.fresh()


@pytest.fixture(autouse=True)
def no_lasting_refusals(monkeypatch):
    """Or the first penalty on an unreplayed call would be the end of replay for all the scripts."""
    monkeypatch.setattr("xpufuse.capture.replay.segment.MOST_REFUSED", 0)


def chain(functions, x):
    for function in functions:
        x = function(x)
    return x


class Script:
    """Each action returns what it was handed, which must stay as it is."""

    def __init__(self, models, seed, has_checkpoints):
        self.has_checkpoints = has_checkpoints
        self.models, self.random, self.waiting = models, random.Random(seed), []

    def _model(self):
        return self.random.choice(self.models)

    def _take(self, keep=False):
        at = self.random.randrange(len(self.waiting))
        return self.waiting[at] if keep else self.waiting.pop(at)

    def _maybe_checkpointed(self, function):
        if self.has_checkpoints and self.random.random() < 0.5:
            return partial(checkpoint, function, use_reentrant=False)
        return function

    def forward(self):
        models = self.random.choices(self.models, k=self.random.choice((1, 1, 2)))
        x = batch(requires_grad=True)
        out = self._maybe_checkpointed(partial(chain, [*map(self._maybe_checkpointed, models)]))(x)
        self.waiting.append((loss_of(out), x))
        return out.detach()

    def backward(self):
        loss, x = self._take()
        loss.backward()
        return x.grad

    def backward_with_retain_graph(self):
        return torch.autograd.grad(*self._take(keep=True), retain_graph=True)

    def penalize(self):
        loss, x = self._take()
        (grad,) = torch.autograd.grad(loss, x, create_graph=True)
        self.waiting.append((loss + grad.square().sum(), x))
        return grad.detach()

    def abandon(self):
        self._take()

    def infer(self):
        return next(infer(self._model()))

    def take_gradients(self):
        model = self._model()
        found = gradients(model)
        model.zero_grad()
        return found

    def write_weights(self):
        if not self.waiting:
            next(self._model().parameters()).data.mul_(0.9)

    def reseed(self):
        torch.manual_seed(self.random.randrange(4))

    def draw(self):
        return torch.rand(2, device=DEVICE)

    def empty_cache(self):
        if self.random.random() < 0.25:
            xpufuse.empty_cache()

    def act(self):
        actions = [self.forward] * (6 - 2 * len(self.waiting))
        actions += [self.backward] * 3 * len(self.waiting)
        if self.waiting:
            actions += [self.backward_with_retain_graph, self.abandon]
        rare = [self.take_gradients, self.write_weights, self.reseed, self.draw, self.empty_cache]
        actions += [self.infer, self.random.choice(rare)]
        if self.waiting and self.random.random() < 0.3:
            actions.append(self.penalize)
        return self.random.choice(actions)()


def check(seed, has_checkpoints=False):
    def script(*models):
        for model in models:
            yield from warm_up(model, lambda: batch(requires_grad=True))
            for _ in range(3 * has_checkpoints):
                loss_of(
                    checkpoint(model, batch(requires_grad=True), use_reentrant=False)
                ).backward()
        actions = Script(models, seed, has_checkpoints)
        yield [actions.act() for _ in range(80)]
        yield [gradients(model) for model in models]

    return compare(FIRST, script, SECOND)


@pytest.mark.parametrize("seed", range(2))
def test_random_scripts(seed):
    assert check(seed)["backward"] > 4 + 3


@pytest.mark.skipif(torch.__version__ < "2.8", reason="nothing is replayed under a checkpoint")
def test_a_random_script_with_checkpoints():
    assert check(0, has_checkpoints=True)["backward"] > 4 + 4 + 3


def test_a_random_script_whose_backward_passes_recycle(recycling):
    assert check(2)["backward"] > 4 + 3


@pytest.mark.stress
@pytest.mark.parametrize("recycles", [False, True])
@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_many_random_scripts(request, recycles, has_checkpoints):
    if recycles:
        request.getfixturevalue("recycling")
    assert sum(check(seed, has_checkpoints)["backward"] for seed in range(2, 60)) > 58 * 7
