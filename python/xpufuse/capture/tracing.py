"""Follows Dynamo's trace of a capture, and stops it at the hazards of hazards.py.

Dynamo has no hooks for this, so some of its methods are wrapped. Outside a capture the wrappers
pass every call on.
"""

import functools
import logging
import re
import threading
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn, cast

import torch
from torch import nn

from xpufuse.capture import dynamo, hazards, reasons
from xpufuse.capture.changing_numbers import Numbers, with_any_floats
from xpufuse.capture.dynamo import ObservedException, Unsupported
from xpufuse.capture.handlers import is_in_python_block
from xpufuse.capture.private_code import PrivateCode
from xpufuse.runtime.collector import paused_collector

# What a capture returns if it has run nothing, and the call is better made in parts.
ABANDONED = object()

# The guards on a module's mode and hooks, by their names.
_MODE_OR_HOOKS = re.compile(r"L\[.*(training|_hooks)('\])?")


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

    # These are of the attempt under way. Whether it has changed an object that was there before:
    has_side_effects: bool = False
    # The numbers that are inputs, by name, each with its variable.
    inputs: dict[str, tuple[float, Any]] = field(default_factory=dict)
    # For each open checkpoint, the attributes that its function has set, before and now.
    stores: list[dict[Hashable, tuple[Any, Any]]] = field(default_factory=list)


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


def _wrap(place: tuple[Any, str], around: Callable[..., Any]) -> None:
    """`around` gets the watch, the innermost frame, the call itself and then its arguments."""
    method = getattr(*place)

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        watch = current.watch
        if not (watch and watch.trace and (root := dynamo.root_frame())) or root.one_graph:
            return method(*args, **kwargs)
        call = functools.partial(method, *args, **kwargs)
        return around(watch, root.output.current_tx, call, *args, **kwargs)

    setattr(*place, wrapper)


def _guard(place: tuple[Any, str], why_not: Callable[..., str | None], argument: int = 0) -> None:
    """`why_not` gets the innermost frame, and the method's argument in that position."""

    def around(watch: Watch, frame: Any, call: Callable[[], Any], /, *args: Any, **_: Any) -> Any:
        if reason := why_not(frame, args[argument]):
            watch.refuse(frame, reason)
        return call()

    _wrap(place, around)


def on_cache_miss(code: CodeType, convert: Callable[[], Any]) -> Any:
    """Dynamo has no code for this call of a function. The result tells it what to run."""
    watch = cast(Watch, current.watch)
    history, untraced = watch.history, dynamo.UNTRACED_FOR_NOW
    if untraced and not history.code.claim(code):
        return untraced
    outer, watch.trace = watch.trace, Trace(code, code is history.entry)
    try:
        mode = id(code), watch.module.training, torch.is_grad_enabled()
        if mode not in history.closed and _has_room(watch):
            verdict = _converted(watch, convert)
            if watch.trace.is_last:
                history.closed.add(mode)
            if dynamo.guarded_code(verdict) or not watch.trace.is_last:
                return verdict
        if watch.trace.is_entry:
            raise Abandoned
        return untraced
    finally:
        watch.trace = outer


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
    with dynamo.configured(config), dynamo.sizes_seen_in(watch.history.sizes):
        verdict = convert()
    if trace.has_given_up and not trace.is_entry and (guarded := dynamo.guarded_code(verdict)):
        dynamo.run_as_it_is(guarded, trace.code)
    if trace.is_entry and not (dynamo.guarded_code(verdict) or trace.is_last):
        watch.note(getattr(verdict, "skip_reason", None) or "Dynamo is turned off")
    return verdict


def _trace(watch: Watch, frame: Any, call: Callable[[], Any], root: Any) -> None:
    """Dynamo would skip a function for good once a trace has failed. So the trace ends as if it had
    not, and its guards then say which calls are of the kind that fails."""
    trace, output = watch.trace, root.output
    trace.has_side_effects, trace.inputs, trace.stores = False, {}, []
    for guard in trace.guards:
        output.guards.add(guard)
    try:
        call()
    except dynamo.Restart:
        # The next attempt stops short of the break, and would not notice when its cause has gone.
        if not trace.is_entry:
            trace.guards = [each for each in output.guards if _MODE_OR_HOOKS.fullmatch(each.name)]
        raise
    except (Abandoned, Exception) as error:
        if not _note_why_it_ends(watch, error):
            raise
        trace.has_given_up = True
        dynamo.end_trace_with(output, ABANDONED)
    for name, number in trace.inputs.items():
        if watch.history.numbers.needs_a_graph_for_each_value((id(trace.code), name), *number):
            trace.is_last = True
            watch.note(f"{reasons.last_name_in(name)} changes, and a graph needs its value")


def _note_why_it_ends(watch: Watch, error: BaseException) -> bool:
    """False for an error that the user wants raised."""
    if isinstance(error, dynamo.SkipFrame):  # Or the function has no operators.
        if watch.trace.unsupported:
            watch.note_error(watch.trace.unsupported)
    elif isinstance(error, dynamo.DECLINED):
        watch.note_error(error)
    elif not isinstance(error, Abandoned):
        if not watch.config["suppress_errors"]:
            return False
        # After a wrong input PyTorch's own error follows, and says it all.
        (watch.note_error if isinstance(error, dynamo.OperatorFailed) else watch.fail)(error)
    return True


def _unsupported(
    watch: Watch, frame: Any, call: Callable[[], Any], /, *args: Any, **_: Any
) -> None:
    call()
    watch.trace.unsupported = args[0]


def _end_of_graph(watch: Watch, frame: Any, call: Callable[[], Any], *_: Any, **end: Any) -> Any:
    if (reason := end.get("reason")) and reason.graph_break:
        if reason.reason == "step_unsupported" and watch.trace.unsupported:
            watch.note_error(watch.trace.unsupported)
        elif reason.reason not in watch.history.refusals:
            watch.note(reasons.in_one_line(reason.reason), reason.user_stack)
        dynamo.redirect_call(frame, watch.history.code.redirect)
    return call()


def _outermost_call(watch: Watch, frame: Any, call: Callable[[], Any], *_: Any) -> Any:
    """Dynamo starts no graph in a Sequential's code, so any break would lose all its layers."""
    try:
        return call()
    except Unsupported as error:
        if isinstance(watch.module, nn.Sequential) and watch.trace.is_entry:
            watch.note_error(error)
            raise Abandoned from None
        raise


def _literal(watch: Watch, frame: Any, call: Callable[[], Any], builder: Any, value: Any) -> Any:
    if type(value) not in (int, float):
        return call()
    if watch.history.numbers.is_input((id(watch.trace.code), builder.name), watch.module, value):
        variable = dynamo.as_input(builder, value)
        watch.trace.inputs[builder.name] = value, variable
        return variable
    return call()


def _example_call(watch: Watch, frame: Any, call: Any, tracer: Any, node: Any, *rest: Any) -> Any:
    if not watch.trace.inputs:
        return call()
    args, kwargs, module = rest
    return with_any_floats(
        node.target, args, kwargs, lambda *values: call.func(tracer, node, *values, module)
    )


def _side_effect(watch: Watch, frame: Any, call: Callable[[], Any], _: Any, item: Any) -> Any:
    if item.source is not None and not hazards.is_traceable(hazards.users_frame(frame)):
        watch.trace.has_side_effects = True
    return dynamo.are_side_effects_allowed(frame) or call()


def _store(watch: Watch, frame: Any, call: Callable[[], Any], /, *args: Any, **_: Any) -> Any:
    """A checkpoint's function may set an attribute for a while, as a context variable does."""
    effects, item, name, value = args[:4]
    attributes = getattr(getattr(item, "value", None), "__dict__", ())
    if not watch.trace.stores or item.source is None or name not in attributes:
        return call()
    before = effects.store_attr_mutations.get(item, {}).get(name, attributes[name])
    for stores in watch.trace.stores:
        stores[id(item), name] = stores.get((id(item), name), (before,))[0], value
    with dynamo.side_effects_allowed(frame):
        return call()


def _operator(watch: Watch, frame: Any, call: Callable[[], Any], /, *node: Any, **rest: Any) -> Any:
    if len(node) > 2 and node[1].startswith("call_"):
        arguments = node[3:], rest.get("args"), rest.get("kwargs")
        has_side_effects = watch.trace.has_side_effects
        if reason := hazards.why_not_operator(frame, node[2], arguments, has_side_effects):
            watch.refuse(frame, reason)
    return call()


def _checkpoint(watch: Watch, frame: Any, call: Callable[[], Any], *args: Any) -> Any:
    """Dynamo is off inside a checkpoint that is in no graph, so only parts are fused there."""
    reason = hazards.why_not_checkpoint(*args[-2:])
    watch.trace.stores.append(stores := {})
    try:
        if reason is None:
            result = call()
            if (reason := hazards.why_not_stores(stores.values())) is None:
                return result
    except (Unsupported, ObservedException) as error:
        reason = f"a checkpoint's function cannot be traced: {reasons.in_one_line(str(error))}"
    finally:
        watch.trace.stores.pop()
    watch.refuse(frame, reason, can_resume=False)


def _call(watch: Watch, frame: Any, call: Callable[[], Any], /, *args: Any) -> Any:
    if hazards.is_other_checkpoint(args[1]):
        watch.refuse(frame, hazards.OTHER_CHECKPOINT, can_resume=False)
    if reason := hazards.why_not_call(frame, args[1]):
        watch.refuse(frame, reason)
    return call()


def _divert(record: logging.LogRecord) -> bool:
    """Turns the hundreds of lines that Dynamo logs for a failure into one."""
    if not ((watch := current.watch) and watch.trace) or record.levelno < logging.WARNING:
        return True
    # It failed before or after the trace, so there are no guards.
    if record.name == dynamo.LOGGERS[0] and record.exc_info and (error := record.exc_info[1]):
        watch.fail(error)
        watch.trace.is_last = True
    return False


for _name in dynamo.LOGGERS:
    logging.getLogger(_name).addFilter(_divert)
_wrap(dynamo.TRACE, _trace)
_wrap(dynamo.UNSUPPORTED, _unsupported)
_wrap(dynamo.END_OF_GRAPH, _end_of_graph)
_wrap(dynamo.LITERAL, _literal)
_wrap(dynamo.EXAMPLE_CALL, _example_call)
_wrap(dynamo.SIDE_EFFECT, _side_effect)
_wrap(dynamo.STORE, _store)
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
