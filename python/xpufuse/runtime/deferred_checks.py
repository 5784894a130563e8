"""Checks of values on a GPU, which are put off so that waiting for them stalls no queue.

Whatever changes a weight during a backward pass must call finish() first.
"""

import atexit
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xpufuse.runtime import torch_internals
from xpufuse.runtime.backends.device_graphs import is_capturing
from xpufuse.runtime.recorder import each_time
from xpufuse.runtime.verdicts import in_trial

# For the whole process, because autograd runs backward passes on threads of its own.
_pending: list[tuple[Any, Tensor, Callable[[Tensor], None]]] = []
# The callbacks that autograd still holds.
_queued: weakref.WeakSet[Callable[[], None]] = weakref.WeakSet()


@each_time
def start(values: Tensor, check: Callable[[Tensor], None]) -> None:
    """Finishes the earlier checks, and sends the values to the host for this one.

    Values on the CPU are checked at once. A graph that is being captured cannot wait, so it checks
    nothing.
    """
    if in_trial.get():  # Its labels are right, and the pending checks are the caller's.
        return
    if values.is_cpu:
        check(values)
    elif not is_capturing():
        finish()
        copy = values.to("cpu", non_blocking=True)
        device: Any = torch.get_device_module(values.device.type)
        _pending.append((device.current_stream(values.device).record_event(), copy, check))


@each_time
def finish() -> None:
    """Waits for the values, and raises what their check raises."""
    while _pending and not (is_capturing() or in_trial.get()):
        try:
            arrival, values, check = _pending.pop()
        except IndexError:  # Another thread took it.
            return
        arrival.synchronize()
        check(values)


@each_time
def finish_after_backward() -> None:
    """Once the running backward pass has queued all its work, which is before it returns."""
    if _pending and not (is_capturing() or in_trial.get()):
        callback = partial(finish)
        _queued.add(callback)
        torch_internals.after_backward(callback)


@atexit.register
def _let_autograd_finish() -> None:
    """Its thread takes the GIL to drop a callback, which aborts once Python is shutting down."""
    deadline = time.monotonic() + 0.2
    while _queued and time.monotonic() < deadline:
        time.sleep(0.001)
