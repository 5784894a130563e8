from collections import Counter

import pytest
import torch

from xpufuse.llm.decoding.model_tracing import ModelTracer
from xpufuse.llm.decoding.recording import Recording
from xpufuse.llm.decoding.replay import Replay
from xpufuse.runtime.collector import paused_collector


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def without_collection():
    with paused_collector():
        yield


def _count(monkeypatch, is_counted):
    """The blocks' recordings that serve such calls, with their numbers of calls."""
    counts, traced = Counter(), {}
    call, call_block = Recording.__call__, ModelTracer.call_block
    make, replay = Replay.__init__, Replay.__call__

    def counted_call(recording, inputs):
        counts.update([recording] * is_counted(inputs[0].shape[1]))
        return call(recording, inputs)

    def noted_block(tracer, find, call):
        def noted(call):
            found = find(call)
            traced.setdefault(tracer, []).append(found[0])
            return found

        return call_block(tracer, noted, call)

    def noted_make(self, *args):
        make(self, *args)
        self.blocks = traced.popitem()[1]

    def counted_replay(self, *args):
        counts.update(self.blocks * is_counted(self._tokens))
        return replay(self, *args)

    # Or the tracer would follow them as the model's own code.
    noted_block, noted_make = (
        type(each)(each.__code__, {"__name__": "xpufuse"}, closure=each.__closure__)
        for each in (noted_block, noted_make)
    )
    monkeypatch.setattr(Recording, "__call__", counted_call)
    monkeypatch.setattr(ModelTracer, "call_block", noted_block)
    monkeypatch.setattr(Replay, "__init__", noted_make)
    monkeypatch.setattr(Replay, "__call__", counted_replay)
    return counts


@pytest.fixture
def recordings(monkeypatch):
    """For single tokens."""
    return _count(monkeypatch, lambda tokens: tokens == 1)


@pytest.fixture
def longer_recordings(monkeypatch):
    return _count(monkeypatch, lambda tokens: tokens > 1)


@pytest.fixture
def replays(monkeypatch):
    """The number of tokens in each replay of a whole model."""
    counts, replay = [], Replay.__call__
    monkeypatch.setattr(Replay, "__call__", lambda *x: counts.append(x[0]._tokens) or replay(*x))
    return counts
