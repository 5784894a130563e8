"""What is known of a capture's traces, of the call under way, and of the frame being traced."""

import threading
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn, cast

from torch import nn

from xpufuse.capture.dynamo import Unsupported
from xpufuse.capture.tracer import hazards, reasons
from xpufuse.capture.tracer.changing_numbers import Numbers
from xpufuse.capture.tracer.handlers import is_in_python_block
from xpufuse.capture.tracer.lazy_modules import LazyDraws
from xpufuse.capture.tracer.private_code import PrivateCode

# What a capture returns if it has run nothing, and the call is better made in parts.
ABANDONED = object()


class Abandoned(BaseException):
    """Leads to ABANDONED. Dynamo catches any Exception."""


@dataclass
class History:
    """What the traces of one capture have left."""

    code: PrivateCode
    # The function in which each call starts.
    entry: CodeType
    refusals: dict[str, None]
    sizes: dict[Any, Any] = field(default_factory=dict)
    numbers: Numbers = field(default_factory=Numbers)
    # The functions that get no more graphs in a mode, where no guard can tell the calls apart.
    closed: set[Hashable] = field(default_factory=set)


@dataclass
class Trace:
    """Of one frame. Dynamo starts it again for each graph break that it finds."""

    code: CodeType
    is_entry: bool
    # Whether it made no graph, and whether that goes for later calls in this mode too.
    has_given_up: bool = False
    is_last: bool = False
    # The guards of earlier attempts that a graph break may depend on, and the latest such break.
    guards: list[Any] = field(default_factory=list)
    unsupported: BaseException | None = None
    lazy_draws: LazyDraws = field(default_factory=LazyDraws)

    # These are of the attempt under way. Whether it has changed an object that was there before:
    has_side_effects: bool = False
    # The numbers that are inputs, by name, each with its variable.
    inputs: dict[str, tuple[float, Any]] = field(default_factory=dict)
    # For each open checkpoint, the attributes that its function has set, before and now.
    stores: list[dict[Hashable, tuple[Any, Any]]] = field(default_factory=list)
    # How many of those are reentrant, and so run both without gradients and with them.
    open_reentrant: int = 0


@dataclass
class Watch:
    """Lasts for one captured call, in which Dynamo may trace any number of frames."""

    module: nn.Module
    previous: Callable[..., Any] | None
    history: History
    config: dict[str, Any]

    # The rest have no annotations, so a call that traces nothing does not pay to set them.
    trace = cast(Trace, None)
    # The first error, of Dynamo's or of ours, that cost a graph.
    failure = ""
    cleanup = cast(ExitStack | None, None)

    def note(self, reason: str, stack: Any = None) -> None:
        """Without a line of the model's in the stack, it gives that of the traced function."""
        if reason not in self.history.refusals:
            forward = getattr(self.previous or type(self.module).forward, "__code__", None)
            function = forward if self.trace.is_entry else self.trace.code
            self.history.refusals[reasons.placed(reason, stack, function)] = None

    def note_error(self, error: BaseException) -> None:
        cause = reasons.first_cause(error, Unsupported)
        if (message := getattr(cause, "msg", str(cause))) not in self.history.refusals:
            self.note(reasons.in_one_line(message), getattr(cause, "real_stack", None))

    def fail(self, error: BaseException) -> None:
        cause = getattr(error, "inner_exception", error)
        failure = f"{type(cause).__name__}: {reasons.in_one_line(str(cause))}"
        self.failure = self.failure or failure
        self.note(f"capturing failed with {failure}", getattr(error, "real_stack", None))

    def refuse(self, frame: Any, reason: str, can_resume: bool = True) -> NoReturn:
        """Ends the graph here, or abandons it if Dynamo could not go on with another."""
        user = hazards.users_frame(frame)
        reason = f"{reason} ({Path(user.f_code.co_filename).name}:{user.lineno})"
        self.history.refusals[reason] = None
        if self.trace.is_entry and not (can_resume and _can_resume(frame)):
            raise Abandoned
        raise Unsupported(reason)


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
