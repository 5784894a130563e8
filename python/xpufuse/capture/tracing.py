"""Follows Dynamo's trace of a capture, and stops it at the hazards of hazards.py.

Dynamo has no hooks for this, so some of its methods are wrapped. Outside a capture the wrappers
pass every call on.
"""

import functools
import logging
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn, cast

from torch import nn

from xpufuse.capture import dynamo, hazards
from xpufuse.capture.dynamo import ObservedException, Unsupported
from xpufuse.capture.handlers import is_in_python_block
from xpufuse.runtime.collector import paused_collector


class Abandoned(BaseException):
    """The call has run nothing yet, and is better made in parts. Dynamo catches any Exception."""


@dataclass
class Watch:
    """Lasts for one captured call, in which Dynamo may trace any number of frames."""

    module: nn.Module
    entry: CodeType
    refusals: dict[str, None]
    use_parts: Callable[[], None] | None
    config: dict[str, Any]

    # The rest have no annotations, so a call that traces nothing does not pay to set them.
    # Whether the trace under way has changed an object that was there before it.
    has_side_effects = False
    # Whether Dynamo gave up on a frame after the call had begun to run, and on a checkpoint.
    wants_parts = has_lost_checkpoint = False
    # The first error that Dynamo logged.
    failure = ""
    cleanup = cast(ExitStack | None, None)

    def refuse(self, frame: Any, reason: str, can_resume: bool = True) -> NoReturn:
        """Ends the graph here, or abandons it if Dynamo could not go on with another."""
        user = hazards.users_frame(frame)
        reason = f"{reason} ({Path(user.f_code.co_filename).name}:{user.lineno})"
        self.refusals[reason] = None
        if not (can_resume and _can_resume(frame)):
            if frame.output.root_tx.f_code is self.entry:
                raise Abandoned
            self.wants_parts = True
        raise Unsupported(reason)

    def refuse_checkpoint(self, frame: Any, reason: str) -> NoReturn:
        """Dynamo is off inside a checkpoint that is in no graph, so only parts are fused there."""
        self.has_lost_checkpoint = True
        self.refuse(frame, reason, can_resume=False)


class _Current(threading.local):
    watch: Watch | None = None


current = _Current()


def _can_resume(frame: Any) -> bool:
    """Dynamo resumes after a call or a subscript, unless it is in a loop, a try or a `with`."""
    user = hazards.users_frame(frame).current_instruction.opname
    return (
        (user.startswith("CALL") or user.endswith("SUBSCR"))
        and frame.output.current_tracer.parent is None
        and not any(
            each.maybe_has_backedge() or is_in_python_block(each) for each in hazards.frames(frame)
        )
    )


def _wrap(place: tuple[Any, str], around: Callable[..., Any], in_trace: bool = True) -> None:
    """`around` gets the watch, the innermost frame, the call itself and then its arguments.
    Where there is no trace yet, it gets only the watch and the call."""
    method = getattr(*place)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = functools.partial(method, *args, **kwargs)
        watch = current.watch
        if watch is not None and not in_trace:
            return around(watch, call)
        if watch is None or (root := dynamo.root_frame()) is None or root.one_graph:
            return call()
        return around(watch, root.output.current_tx, call, *args, **kwargs)

    setattr(*place, wrapper)


def _guard(place: tuple[Any, str], why_not: Callable[..., str | None], argument: int = 0) -> None:
    """`why_not` gets the innermost frame, and the method's argument in that position."""

    def around(watch: Watch, frame: Any, call: Callable[[], Any], /, *args: Any, **_: Any) -> Any:
        if reason := why_not(frame, args[argument]):
            watch.refuse(frame, reason)
        return call()

    _wrap(place, around)


def _trace(watch: Watch, frame: Any, call: Callable[[], Any], *_: Any) -> Any:
    watch.has_side_effects = False
    return call()


def _outermost_call(watch: Watch, frame: Any, call: Callable[[], Any], *_: Any) -> Any:
    """Dynamo starts no graph in a Sequential's code, so any break would lose all its layers."""
    try:
        return call()
    except Unsupported as error:
        if isinstance(watch.module, nn.Sequential) and frame.f_code is watch.entry:
            watch.refusals[_first_line(error)] = None
            raise Abandoned from None
        raise


def _side_effect(watch: Watch, frame: Any, call: Callable[[], Any], _: Any, item: Any) -> Any:
    if item.source is not None and not hazards.is_traceable(hazards.users_frame(frame)):
        watch.has_side_effects = True
    return call()


def _operator(watch: Watch, frame: Any, call: Callable[[], Any], /, *node: Any, **rest: Any) -> Any:
    if len(node) > 2 and node[1].startswith("call_"):
        arguments = node[3:], rest.get("args"), rest.get("kwargs")
        if reason := hazards.why_not_operator(frame, node[2], arguments, watch.has_side_effects):
            watch.refuse(frame, reason)
    return call()


def _checkpoint(watch: Watch, frame: Any, call: Callable[[], Any], *args: Any) -> Any:
    reason = hazards.why_not_checkpoint(*args[-2:])
    try:
        if reason is None:
            return call()
    except (Unsupported, ObservedException) as error:
        reason = f"a checkpoint's function cannot be traced: {_first_line(error)}"
    watch.refuse_checkpoint(frame, reason)


def _call(watch: Watch, frame: Any, call: Callable[[], Any], /, *args: Any) -> Any:
    if hazards.is_other_checkpoint(args[1]):
        watch.refuse_checkpoint(frame, hazards.OTHER_CHECKPOINT)
    if reason := hazards.why_not_call(frame, args[1]):
        watch.refuse(frame, reason)
    return call()


def _compile(watch: Watch, call: Callable[[], Any]) -> Any:
    if watch.cleanup is None:  # For the rest of the call. Most compile nothing, and are spared it.
        watch.cleanup = ExitStack()
        watch.cleanup.enter_context(dynamo.configured(watch.config))
        # A trace leaves cycles that hold the model.
        watch.cleanup.enter_context(paused_collector(then_collect=1))
    try:
        return call()
    finally:
        # After Dynamo has checked its guards, and before the checkpoint runs. Any later, and
        # that would be recomputed by other code than made it.
        if watch.has_lost_checkpoint and watch.use_parts:
            watch.use_parts()


def _cache_miss(watch: Watch, call: Callable[[], Any]) -> Any:
    """Our backward pass hands over each gradient as it is made, so DDP overlaps without cuts."""
    with dynamo.configured({"optimize_ddp": False} if dynamo.active_ddp() is not None else {}):
        return call()


def _divert(record: logging.LogRecord) -> bool:
    """Turns the hundreds of lines that Dynamo logs for a failed capture into one warning.

    A wrong input fails the capture too. Then PyTorch's own error follows, and says it all.
    """
    if (watch := current.watch) is None or record.levelno < logging.WARNING:
        return True
    error = record.exc_info and record.exc_info[1]
    watch.failure = watch.failure or " ".join(str(error or record.getMessage()).splitlines()[:2])
    return False


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]


for _name in dynamo.LOGGERS:
    logging.getLogger(_name).addFilter(_divert)
_wrap(dynamo.ON_CACHE_MISS, _cache_miss, in_trace=False)
_wrap(dynamo.COMPILE, _compile, in_trace=False)
_wrap(dynamo.TRACE, _trace)
_wrap(dynamo.SIDE_EFFECT, _side_effect)
_wrap(dynamo.OPERATOR, _operator)
_wrap(dynamo.CHECKPOINT, _checkpoint)
_wrap(dynamo.CALL, _call)
_wrap(dynamo.OUTERMOST_CALL, _outermost_call)
# These also see the calls that Dynamo makes for map(), partial() and the like.
_guard(dynamo.OBJECT_CALL, hazards.why_not_call)
_guard(dynamo.RANDOM_METHOD, lambda *_: hazards.RANDOM)
_guard(dynamo.RANDOM_CLASS, lambda *_: hazards.RANDOM)
_guard(dynamo.NUMPY_CALL, hazards.why_not_numpy)
_guard(dynamo.FUNCTION_APPLY, hazards.why_not_function)
_guard(dynamo.TENSOR_METHOD, hazards.why_not_method, 2)
_guard(dynamo.WRAPPER_CALL, hazards.why_not_wrapped)
