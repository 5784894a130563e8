"""What device_graphs.py asks of torch.cuda or torch.xpu, for the CPU."""

import threading
from contextlib import contextmanager

import emulated_graph
import torch
from emulated_memory import CAPACITY, Pool

from xpufuse.runtime import torch_internals
from xpufuse.runtime.backends import device_graphs


class Stream:
    """Work is done at once, so there is nothing to wait for."""

    def __init__(self, device=None):
        pass

    def wait_stream(self, stream):
        pass


class _Thread(threading.local):
    stream = Stream()


class Device:
    Graph = emulated_graph.Graph
    Stream = Stream

    def __init__(self):
        self._thread, self._pools = _Thread(), []

    def graph_pool_handle(self):
        self._pools.append(Pool())
        return self._pools[-1]

    def current_stream(self, device=None):
        return self._thread.stream

    @contextmanager
    def stream(self, stream):
        before, self._thread.stream = self._thread.stream, stream
        try:
            yield
        finally:
            self._thread.stream = before

    def is_initialized(self):
        return True

    def is_current_stream_capturing(self):
        return emulated_graph.thread.recorder is not None

    def synchronize(self, device=None):
        assert not self.is_current_stream_capturing()

    def get_rng_state(self, device):
        return torch.get_rng_state()

    def set_rng_state(self, state, device):
        torch.set_rng_state(state)

    def empty_cache(self):
        self._pools = [each for each in self._pools if each.reserved or not each.is_released]

    def memory_reserved(self, device=None):
        """Only pools count."""
        return sum(each.reserved for each in self._pools)

    max_memory_allocated = memory_reserved

    def mem_get_info(self, device=None):
        return CAPACITY - self.memory_reserved(), CAPACITY


class _Patched:
    """A module, with some names replaced."""

    def __init__(self, module, **names):
        vars(self).update(names, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


def install(monkeypatch, module, graph_class="Graph"):
    """For device_graphs.py alone, makes the CPU a device whose functions are the module's."""
    monkeypatch.setattr(
        torch_internals, "raw_stream_reader", lambda _: lambda index: id(module.current_stream())
    )
    monkeypatch.setattr(torch_internals, "abandon_pool", lambda device, pool: None)
    patched = _Patched(torch, get_device_module=lambda device=None: module)
    monkeypatch.setattr(device_graphs, "torch", patched)
    monkeypatch.setattr(device_graphs, "_workspace_pools", {})
    monkeypatch.setitem(device_graphs.GRAPH_CLASSES, "cpu", graph_class)
