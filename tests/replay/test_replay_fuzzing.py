"""The random modules of tests/capture, with their views and writes, cut up and replayed."""

import importlib
from pathlib import Path

import pytest
import torch
from comparing import counting
from torch.utils.checkpoint import checkpoint

import xpufuse


@pytest.fixture
def fuzzing(monkeypatch):
    """Every run of calls is recorded, and at once."""
    monkeypatch.setattr("xpufuse.capture.replay.partition.FEWEST_KERNELS", 1)
    monkeypatch.setattr("xpufuse.capture.replay.site.REPEATS", 1)
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "capture")
    return importlib.import_module("fuzzing")


def without_offsets(seen):
    """A replay hands on a copy of a slice, with its strides but nothing before it."""
    return {name: each[0] if name.endswith("strides") else each for name, each in seen.items()}


class Checkpointed:
    def __init__(self, model):
        self.model = model

    def __call__(self, *inputs):
        return checkpoint(self.model, *inputs, use_reentrant=False)

    def __getattr__(self, name):
        return getattr(self.model, name)


def check(fuzzing, seed, is_checkpointed):
    program = fuzzing.program_of(seed)
    stock, state = fuzzing.built(program)
    model = xpufuse.optimize(fuzzing.built(program)[0])
    if is_checkpointed:
        stock, model = Checkpointed(stock), Checkpointed(model)
    for use in fuzzing.uses_of(program):
        if is_checkpointed and not fuzzing.allows(stock, state, use):
            continue
        expected = without_offsets(fuzzing.expected_of(stock, state, use))
        for _ in range(2):
            ours = without_offsets(fuzzing.observe(model, state, use))
            found = [*fuzzing.differences(ours, expected, program)]
            assert not found, "\n".join([str(program), repr(use), *found])


with_checkpoints = pytest.mark.parametrize("is_checkpointed", [False, True])


@with_checkpoints
def test_random_modules(fuzzing, is_checkpointed):
    if is_checkpointed and torch.__version__ < "2.8":
        pytest.skip("nothing is replayed under a checkpoint")
    with counting() as counts:
        for seed in range(2):
            check(fuzzing, seed, is_checkpointed)
    assert counts["backward"] > 2


@pytest.mark.stress
@pytest.mark.parametrize("seed", range(2, 230))
@with_checkpoints
def test_many_random_modules(fuzzing, seed, is_checkpointed):
    check(fuzzing, seed, is_checkpointed)
