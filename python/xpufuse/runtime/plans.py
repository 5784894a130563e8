"""Prepared calls: a function's Python runs once for a signature, and later calls run its plan.

The signature is the tensors' layouts, dtypes and devices, the other arguments but floats, and the
state that is listed here. recorder.py says what a prepared function must keep to.
"""

import functools
import importlib
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from xpufuse.runtime import flop_marks, torch_internals
from xpufuse.runtime.backends import Backend
from xpufuse.runtime.private_names import warn_if_unsupported
from xpufuse.runtime.recorder import record
from xpufuse.switches import switches

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class _Caller(threading.local):
    # What saving.exposing() says of the call that is running its Python.
    exposed: tuple[Sequence[Tensor], Collection[int]] | None = None


caller = _Caller()

_native: Any = importlib.import_module("xpufuse._plans")
_AMBIENT = _native.Ambient(
    _native.Facts(
        torch_internals.UNWATCHED,
        [(torch.is_grad_enabled, ()), *((getattr, (switches, f.name)) for f in fields(switches))],
    ),
    _native.Facts(
        torch_internals.UNWATCHED_DISPATCH,
        [(torch.is_inference_mode_enabled, ()), (torch_internals.is_any_autocast_enabled, ())],
    ),
    _native.Facts([((getattr, (caller, "exposed")), None)], []),
    (torch.dtype, Backend),
    record,
)
_caches: weakref.WeakSet[Any] = weakref.WeakSet()


def prepared(
    function: Callable[Parameters, Result], keeps_tensors: bool = False
) -> Callable[Parameters, Result]:
    """The function, with a cache of plans. Prepared functions that it calls join its plans.

    With `keeps_tensors` it may use tensors that are not its arguments. Its plans then hold them and
    their addresses, so the caller must drop the function when one moves.
    """

    if torch_internals.UNSUPPORTED:
        return _unprepared(function)

    def lower(*args: Any, **kwargs: Any) -> Any:
        if not torch_internals.has_only_default_device():
            return function(*args, **kwargs)
        # That is a mode, under which no plan runs. The operators name their devices anyway.
        with torch_internals.without_innermost_function_mode():
            return run(args, kwargs)

    cache = _native.Cache(function if keeps_tensors else lower, _AMBIENT, keeps_tensors)
    _caches.add(cache)
    run = cache.call

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        try:
            return run(args, kwargs)
        except BaseException:
            if flop_marks.counters:
                flop_marks.mark(flop_marks.RAISED)
            raise

    # Dynamo keeps a few compiled forms for each code object, which the functions must not share.
    named: Any = call
    named.__code__ = named.__code__.replace(co_name=call.__name__)
    return call


def _unprepared(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_dynamo_compiling():
            warn_if_unsupported()
        return function(*args, **kwargs)

    return call


def forget_plans() -> None:
    for cache in list(_caches):
        cache.clear()


def count_plans() -> int:
    return sum(each.plans for each in list(_caches))
