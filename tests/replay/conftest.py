"""XPUFUSE_TEST_DEVICE=cuda runs these on a GPU. Otherwise the CPU emulates its graphs."""

import logging
import weakref

import comparing
import emulated_device
import pytest
import torch

import xpufuse
from xpufuse.capture import capture
from xpufuse.runtime.backends import device_graphs
from xpufuse.testing.conformance.check import exact_cudnn


@pytest.fixture(autouse=True)
def device(monkeypatch):
    """The kernels take all that they can, and a test inherits no recordings."""
    if comparing.DEVICE == "cpu":
        emulated_device.install(monkeypatch, comparing.accelerator)
    monkeypatch.setitem(capture.CONFIG, "suppress_errors", False)
    monkeypatch.setattr(device_graphs, "Graph", comparing.CountedGraph)
    # Dynamo would format all its traces for pytest's handlers, which is slow.
    monkeypatch.setattr(torch._logging._internal, "trace_log", logging.Logger("unheard"))
    device_graphs._callers.clear()
    torch.manual_seed(0)
    with xpufuse.force_kernels(), exact_cudnn():
        yield
    xpufuse.empty_cache()


@pytest.fixture
def recycling(monkeypatch):
    """Backward passes reuse saved memory, however little, and start afresh."""
    monkeypatch.setattr("xpufuse.capture.replay.arena.FEWEST_RECYCLED_BYTES", 0)
    monkeypatch.setattr("xpufuse.capture.replay.arena._by_stream", weakref.WeakValueDictionary())
