"""Decides what runs when Dynamo has no code for a call: a new trace, or the function itself."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from types import CodeType
from typing import Any, cast

import torch

from xpufuse.capture import dynamo
from xpufuse.capture.tracer import tracing  # noqa: F401  # Its import wraps the tracer.
from xpufuse.capture.tracer.traces import Abandoned, Trace, Watch, current
from xpufuse.runtime.collector import paused_collector


def on_cache_miss(code: CodeType, convert: Callable[[], Any]) -> Any:
    """Dynamo has no code for this call of a function. The result tells it what to run."""
    watch = cast(Watch, current.watch)
    history, untraced = watch.history, dynamo.UNTRACED_FOR_NOW
    outer, mode = watch.trace, (id(code), watch.module.training, torch.is_grad_enabled())
    try:
        if not history.code.claim(code) and untraced:
            return dynamo.verdict_on_shared(code)
        watch.trace = Trace(code, code is history.entry)
        if mode not in history.closed and _has_room(watch):
            verdict = _converted(watch, convert)
            if watch.trace.is_last:
                history.closed.add(mode)
            if dynamo.guarded_code(verdict) or not watch.trace.is_last:
                return verdict
    except (AttributeError, TypeError) as error:  # This Dynamo is not as we know it.
        if not watch.config["suppress_errors"]:
            raise
        watch.trace = Trace(code, code is history.entry)
        watch.fail(error)
        history.closed.add(mode)
    finally:
        watch.trace = outer
    if code is history.entry:
        raise Abandoned
    return untraced


def _has_room(watch: Watch) -> bool:
    limit = watch.config[dynamo.RECOMPILE_LIMIT]
    if dynamo.graphs_on(watch.trace.code) < limit:
        return True
    watch.note(f"{type(watch.module).__name__} has had more than {limit} kinds of call")
    return False


def _converted(watch: Watch, convert: Callable[[], Any]) -> Any:
    if watch.cleanup is None:  # A trace leaves cycles that hold the model.
        watch.cleanup = ExitStack()
        watch.cleanup.enter_context(paused_collector(then_collect=1))
    config, trace = watch.config, watch.trace
    # Our backward pass hands over each gradient as it is made, so DDP overlaps without cuts.
    if dynamo.active_ddp() is not None:
        config = config | {"optimize_ddp": False}
    with dynamo.set_up(config, watch.history.sizes):
        verdict = convert()
    trace.lazy_draws.put_back()
    if trace.has_given_up and not trace.is_entry and (guarded := dynamo.guarded_code(verdict)):
        dynamo.run_as_it_is(guarded, trace.code)
    if trace.is_entry and not (dynamo.guarded_code(verdict) or trace.is_last):
        watch.note(getattr(verdict, "skip_reason", None) or "Dynamo is turned off")
    return verdict


def _divert(record: logging.LogRecord) -> bool:
    """Dynamo's advice is not for our users, and its hundreds of lines on a failure become one."""
    if not ((watch := current.watch) and watch.trace) or record.levelno < logging.WARNING:
        return True
    # It failed before or after the trace, so there are no guards.
    if record.name == dynamo.FAILURES_LOGGER and record.exc_info and (error := record.exc_info[1]):
        watch.fail(error)
        watch.trace.is_last = True
    return False


for _name in dynamo.LOGGERS:
    logging.getLogger(_name).addFilter(_divert)
