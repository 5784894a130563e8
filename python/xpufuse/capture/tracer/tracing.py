"""Follows Dynamo's trace of a capture, and stops it at the hazards of hazards.py.

Dynamo has no hooks for this, so some of its methods are wrapped. Outside a capture the wrappers
pass every call on.
"""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

from torch import nn

from xpufuse.capture import dynamo
from xpufuse.capture.dynamo import ObservedException, Unsupported
from xpufuse.capture.tracer import hazards, lazy_modules, reasons, reentrant
from xpufuse.capture.tracer.changing_numbers import with_any_floats
from xpufuse.capture.tracer.traces import ABANDONED, Abandoned, Watch, current
from xpufuse.runtime.private_names import why_unsupported

# The guards on a module's mode and hooks, by their names.
_MODE_OR_HOOKS = re.compile(r"L\[.*(training|_hooks)('\])?")
_MOVES = "POP_TOP", "LOAD_CONST", "LOAD_FAST", "STORE_FAST"


def _wrap(place: tuple[Any, str], around: Callable[..., Any]) -> None:
    """`around` gets the watch, the innermost frame, the call itself and then its arguments."""
    if why_unsupported():
        return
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


def _trace(watch: Watch, frame: Any, call: Callable[[], Any], root: Any) -> None:
    """Dynamo would skip a function for good once a trace has failed. So the trace ends as if it had
    not, and its guards then say which calls are of the kind that fails."""
    trace, output = watch.trace, root.output
    trace.has_side_effects, trace.inputs, trace.stores = False, {}, []
    for guard in trace.guards:
        output.guards.add(guard)
    trace.lazy_draws.put_back()
    lazy_devices = lazy_modules.devices_of_lazy_parameters(watch.module)
    try:
        call()
    except dynamo.Restart:
        # The next attempt stops short of the break, and would not notice when its cause has gone.
        if not trace.is_entry:
            trace.guards = [each for each in output.guards if _MODE_OR_HOOKS.fullmatch(each.name)]
        raise
    except (Abandoned, Exception) as error:
        if _only_returns(root, error) or not _note_why_it_ends(watch, error):
            raise
        trace.has_given_up = True
        dynamo.end_trace_with(output, ABANDONED)
    finally:
        trace.lazy_draws.keep(lazy_devices)
    for name, number in trace.inputs.items():
        if watch.history.numbers.needs_a_graph_for_each_value((id(trace.code), name), *number):
            trace.is_last = True
            watch.note(f"{reasons.last_name_in(name)} changes, and a graph needs its value")


def _only_returns(root: Any, error: BaseException) -> bool:
    """As the rest of a function does after its last call. Dynamo may skip that for good."""
    if not (isinstance(error, dynamo.SkipFrame) and dynamo.resumed_code(root.f_code)):
        return False
    # Its code begins with a jump over all that came before.
    start = next(root.indexof[each.target] for each in root.instructions if each.target)
    rest = itertools.dropwhile(lambda each: each.opname in _MOVES, root.instructions[start:])
    return bool(next(rest).opname.startswith("RETURN"))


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
    item, name, value = args[1:4]
    attributes = getattr(getattr(item, "value", None), "__dict__", ())
    if not watch.trace.stores or item.source is None or name not in attributes:
        return call()
    before = dynamo.attribute_of(frame, item, name)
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
    has_two_modes = reentrant.has_two_modes(args[-1])
    watch.trace.stores.append({})
    watch.trace.open_reentrant += has_two_modes
    try:
        if reason is None:
            result = call()
            reason = reentrant.why_not_result(result) if has_two_modes else None
            reason = reason or hazards.why_not_stores(watch.trace.stores[-1].values())
            if reason is None:
                return result
    except (Unsupported, ObservedException) as error:
        reason = f"a checkpoint's function cannot be traced: {reasons.in_one_line(str(error))}"
    finally:
        watch.trace.stores.pop()
        watch.trace.open_reentrant -= has_two_modes
    watch.refuse(frame, reason, can_resume=False)


def _gradient_query(watch: Watch, frame: Any, call: Callable[[], Any], *_: Any) -> Any:
    if watch.trace.open_reentrant:
        watch.refuse(frame, reentrant.ASKS_ABOUT_GRADIENTS, can_resume=False)
    return call()


def _call(watch: Watch, frame: Any, call: Callable[[], Any], /, *args: Any) -> Any:
    if hazards.is_other_checkpoint(args[1]):
        watch.refuse(frame, hazards.OTHER_CHECKPOINT, can_resume=False)
    if hazards.reads_gradient_mode(frame, args[1]):
        return _gradient_query(watch, frame, call)
    if reason := hazards.why_not_call(frame, args[1]):
        watch.refuse(frame, reason)
    return call()


def _log(watch: Watch, frame: Any, call: Callable[[], Any], /, *given: Any) -> Any:
    """A message that is logged only once can be logged now, and need not end the graph.
    transformers has one for a cache under checkpointing."""
    logger, _, name, args, kwargs = given
    method = getattr(getattr(logger, "value", None), name, None)
    is_once = hasattr(method, "cache_info") and name.endswith("_once")
    if not (method and is_once) or kwargs or not all(each.is_python_constant() for each in args):
        return call()
    method(*[each.as_python_constant() for each in args])
    return dynamo.constant(None)


_wrap(dynamo.TRACE, _trace)
_wrap(dynamo.UNSUPPORTED, _unsupported)
_wrap(dynamo.END_OF_GRAPH, _end_of_graph)
_wrap(dynamo.LITERAL, _literal)
_wrap(dynamo.EXAMPLE_CALL, _example_call)
_wrap(dynamo.SIDE_EFFECT, _side_effect)
_wrap(dynamo.STORE, _store)
_wrap(dynamo.OPERATOR, _operator)
_wrap(dynamo.CHECKPOINT, _checkpoint)
_wrap(dynamo.REQUIRES_GRAD, _gradient_query)
_wrap(dynamo.CALL, _call)
_wrap(dynamo.OUTERMOST_CALL, _outermost_call)
_wrap(dynamo.LOGGER_METHOD, _log)
# These also see the calls that Dynamo makes for map(), partial() and the like.
_guard(dynamo.OBJECT_CALL, hazards.why_not_call)
_guard(dynamo.RANDOM_METHOD, lambda *_: hazards.RANDOM)
_guard(dynamo.RANDOM_CLASS, lambda *_: hazards.RANDOM)
_guard(dynamo.NUMPY_CALL, hazards.why_not_numpy)
_guard(dynamo.FUNCTION_APPLY, hazards.why_not_function)
_guard(dynamo.TENSOR_METHOD, hazards.why_not_method, 2)
_guard(dynamo.WRAPPER_CALL, hazards.why_not_wrapped)
