"""Runs a recording on a thread of its own.

A recording enters modes, some of them PyTorch's, that an exception between two instructions would
leave on for good. Ctrl-C and other signals raise only in the main thread, and modes end with their
thread.
"""

import _thread
import contextvars
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

import torch

from xpufuse.runtime.collector import paused_collector
from xpufuse.runtime.torch_internals import DeviceContext, fake_mode, function_modes

T = TypeVar("T")

_one_at_a_time = threading.Lock()
_is_isolated = contextvars.ContextVar("is_isolated", default=False)


def has_foreign_mode() -> bool:
    """Whether a function mode does more than set the default device."""
    return any(type(each) is not DeviceContext for each in function_modes())


def isolated(work: Callable[[], T], device: torch.device) -> T:
    """With this thread's settings for the device, and no gradients."""
    if _is_isolated.get():  # A block's recording, within the whole model's.
        return work()
    wanted = [partial(_collected, work, _settings(device))]
    outcomes: list[Any] = []
    running, ended = threading.Lock(), threading.Lock()

    def run() -> None:
        with running:
            try:
                outcomes.append(wanted.pop()())
            except BaseException as error:
                outcomes.append(error)
        ended.release()

    ended.acquire()
    try:
        # threading.Thread's handshake is Python, and can hang if it is interrupted.
        _thread.start_new_thread(contextvars.copy_context().run, (run,))
        _wait_for(ended)
    finally:
        wanted.clear()  # Work that has not begun never will.
        _wait_for(running)
    outcome: T = outcomes.pop()
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def _wait_for(lock: threading.Lock) -> None:
    """A signal may fail to wake us, and until we handle it Python 3.11 stalls a profiled thread."""
    while not lock.acquire(timeout=0.02):
        pass
    lock.release()


def _settings(device: torch.device) -> list[Any]:
    """As context managers, which have no effect until they are entered."""
    kind = device.type
    settings = [torch.no_grad(), *(torch.device(each.device) for each in function_modes())]
    if torch.is_autocast_enabled(kind):
        settings.append(torch.autocast(kind, torch.get_autocast_dtype(kind)))
    if kind != "cpu":
        gpu = torch.get_device_module(kind)
        settings += [gpu.stream(gpu.current_stream(device)), gpu.device(gpu.current_device())]
    return settings


def _collected(work: Callable[[], T], settings: list[Any]) -> T:
    """Graphs are cycles that hold weights. With collection paused they stay in the youngest
    generation, where they are cheap to find, and no finalizer passes for the block's own code."""
    _is_isolated.set(True)
    with _one_at_a_time, paused_collector(then_collect=0), ExitStack() as stack:
        stack.callback(_leave_fake_mode)
        for setting in settings:
            stack.enter_context(setting)
        return work()


def _leave_fake_mode() -> None:
    """If an exception has left it on, since it also sets flags for the whole process."""
    if mode := fake_mode():
        mode.__exit__(None, None, None)
