"""Device graphs, which replay a stream's kernels and nothing that the host did.

CUDA and XPU go through the same code, by the functions that torch.cuda and torch.xpu share.
"""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from xpufuse.runtime import torch_internals
from xpufuse.runtime.collector import paused_collector

T = TypeVar("T")

GRAPH_CLASSES = {"cuda": "CUDAGraph", "xpu": "XPUGraph"}
# A recording would disturb another thread that draws random numbers or waits for the device.
QUIET_SECONDS = 1.0

# Held while a graph is recorded, and from the copies before a replay to those after it.
lock = threading.RLock()


class CannotRecord(Exception):
    """The message says why."""


class Holder(Protocol):
    def forget(self) -> None:
        """Drops its graphs."""


holders: weakref.WeakSet[Holder] = weakref.WeakSet()

# PyTorch's allocators go on pointing at a graph whose recording failed.
_failed: list[object] = []
# Destroying a graph would spoil a recording that is under way.
_doomed: list[object] = []
# The latest calls of two different threads.
_callers: deque[tuple[int, float]] = deque(maxlen=2)


def note_caller() -> None:
    thread = threading.get_ident()
    if _callers and _callers[-1][0] == thread:
        _callers.pop()
    _callers.append((thread, time.monotonic()))


def has_several_callers() -> bool:
    return len(_callers) > 1 and time.monotonic() - _callers[0][1] < QUIET_SECONDS


def forget_all() -> None:
    with lock:
        for holder in list(holders):
            holder.forget()
        _doomed.clear()


def is_capturing() -> bool:
    """For the current stream of any kind of accelerator, without starting its runtime."""
    accelerator = torch.get_device_module()
    ask = getattr(accelerator, "is_current_stream_capturing", None)
    return ask is not None and accelerator.is_initialized() and bool(ask())


def why_no_graphs(device: torch.device) -> str | None:
    if not hasattr(torch.get_device_module(device.type), GRAPH_CLASSES.get(device.type, "-")):
        return f"this PyTorch has no device graphs for {device.type}"
    if device.type == "cuda" and (
        torch.version.hip or torch.cuda.get_allocator_backend() != "native"
    ):
        return "the memory is not that of PyTorch's own CUDA allocator"
    return None


def stream_reader(device: torch.device) -> Callable[[], int]:
    """A quick function that gives the address of the device's current stream."""
    read = torch_internals.raw_stream_reader(device.type)
    return partial(read, device.index)


def random_rewinder(device: torch.device) -> Callable[[], None]:
    """A function that puts the device's generator back to where it is now."""
    module = torch.get_device_module(device.type)
    if module is torch.cpu:  # It has no such functions of its own.
        return partial(torch.set_rng_state, torch.get_rng_state())
    return partial(module.set_rng_state, module.get_rng_state(device), device)


def has_room(device: torch.device, reserved: int) -> bool:
    """Whether the largest step so far would still fit, unrecorded, beside that many bytes."""
    module = torch.get_device_module(device.type)
    if reserved == 0:
        return True
    available = module.mem_get_info(device)[0] + module.memory_reserved(device)
    return bool(module.max_memory_allocated(device) + reserved <= 0.8 * available)


def unowned(tensor: Tensor) -> Tensor:
    """The same memory, with no history and no claim on it."""
    storage = torch_internals.storage_at(tensor.data_ptr(), tensor.device, bytes_spanned(tensor))
    return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride()).data


def bytes_spanned(tensor: Tensor) -> int:
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    last = sum((size - 1) * stride for size, stride in dims)
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


class Graph:
    def __init__(self, native: Any) -> None:
        self._native = native
        self.replay: Callable[[], None] = native.replay

    def __del__(
        self, is_capturing: Callable[[], bool] = is_capturing, doomed: list[object] = _doomed
    ) -> None:
        with suppress(Exception):  # As Python exits, torch may be gone.
            if is_capturing():
                doomed.append(self._native)


class Pool:
    """Memory for graphs, which lasts as long as any of them. What one frees, a later one reuses.

    Its graphs are for the stream that is current now. After an error, it is of no more use.
    """

    def __init__(self, device: torch.device, stream: Any = None) -> None:
        self.device = device
        self._module = torch.get_device_module(device.type)
        self._handle = self._module.graph_pool_handle()
        self._workspaces = _workspaces_for(device) if stream is None else None
        # The one on which it records.
        self.stream: Any = self._workspaces.stream if self._workspaces else stream
        # PyTorch cannot record into a pool whose graphs have all gone.
        self._first: Graph | None = None

    def release_cached_memory(self) -> None:
        """That of ordinary tensors, which a pool could not use."""
        self._module.empty_cache()

    def record(self, function: Callable[[], T]) -> tuple[Graph, T]:
        """Runs the function's Python, and none of its kernels."""
        self._multiply()  # cuBLAS cannot make this thread's handle in a graph.
        # In turn, because a recording begins by resetting numbers that queued replays draw from.
        # A collection might destroy a graph or an event, which CUDA forbids while it records.
        with self.in_turn(), paused_collector(), self._module.stream(self.stream):
            _doomed.clear()
            (self._workspaces or self)._renew_workspace()
            self._open()
            return self._record(function)

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """Orders the block's work on the pool's stream with that on the current one."""
        current = self._module.current_stream(self.device)
        with lock:
            self.stream.wait_stream(current)
            try:
                yield
            finally:
                current.wait_stream(self.stream)

    def _renew_workspace(self) -> None:
        """A graph must not use a cuBLAS workspace that PyTorch may hand to a tensor later.

        Recent versions free a stream's with any of its graphs. Older ones keep the first they made,
        so that is made here, in a pool that holds nothing else and lasts for good.
        """
        self._open()
        self._record(self._multiply)

    def _open(self) -> None:
        # A process's first graph makes tensors for its random numbers, which all later ones write.
        with torch.inference_mode(False):
            self._first = self._first or self._record(self._fill)[0]

    def _fill(self) -> Tensor:
        return torch.ones(8, 8, dtype=torch.float32, device=self.device)

    def _multiply(self) -> None:
        matrix = self._fill()
        torch.addmm(matrix[0], matrix, matrix) @ matrix

    def _record(self, function: Callable[[], T]) -> tuple[Graph, T]:
        native = getattr(self._module, GRAPH_CLASSES[self.device.type])()
        # Other threads may go on using CUDA, as a DataLoader's does to pin memory.
        options = {"capture_error_mode": "thread_local"} if self.device.type == "cuda" else {}
        native.capture_begin(self._handle, **options)
        try:
            result = function()
        except BaseException:
            with suppress(RuntimeError):
                self._end(native)
            raise
        self._end(native)
        return Graph(native), result

    def _end(self, native: Any) -> None:
        try:
            native.capture_end()
        except RuntimeError:
            self._recover(native)
            raise

    def _recover(self, native: Any) -> None:
        """Older versions leave the allocator and the generator as if they were still recording."""
        _failed.append(native)
        native.reset()
        with suppress(RuntimeError):
            torch_internals.abandon_pool(self.device, self._handle)
        self._handle, self._first = self._module.graph_pool_handle(), None
        self._record(self._fill)


# By device and current stream. Graphs that may run at the same time cannot share a workspace.
_workspace_pools: dict[tuple[torch.device, int], Pool] = {}


def _workspaces_for(device: torch.device) -> Pool:
    key = device, stream_reader(device)()
    with lock:
        if key not in _workspace_pools:
            _workspace_pools[key] = Pool(
                device, torch.get_device_module(device.type).Stream(device)
            )
        return _workspace_pools[key]
