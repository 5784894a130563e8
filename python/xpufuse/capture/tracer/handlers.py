"""Reads what the Python under Dynamo's trace would do with an operator's error.

A graph holds the operators alone. When one raises, no `except`, `finally` or `__exit__` runs.
A `frame` here is one of Dynamo's translators, which stands at an instruction of some function.
"""

import dis
import itertools
from collections.abc import Iterator
from enum import Enum
from typing import Any

# Operators raise these for their arguments' types and shapes, and so already in the trace.
_NOT_FROM_VALUES = frozenset(
    {
        "AttributeError",
        "ImportError",
        "KeyError",
        "ModuleNotFoundError",
        "NameError",
        "StopIteration",
        "TypeError",
    }
)
# Dynamo's context managers that have no effect, or that running.py ends.
_LEFT_CLEAN = "AutocastMode", "GradMode", "InferenceMode", "NullContext", "Profiler"


class Handler(Enum):
    CATCHES = "catches"
    CLEANS_UP = "cleans up"


def handlers_in(frame: Any) -> Iterator[tuple[Handler, Any]]:
    """Those around the frame's instruction, each with the frame whose code it is."""
    for start in _handler_starts(frame):
        if handler := _handler_at(frame, start):
            yield handler, frame
    for manager in _managers(frame):
        if not _is_python(manager):
            if not type(manager).__name__.startswith(_LEFT_CLEAN):
                yield Handler.CLEANS_UP, frame
        elif generator := _generator_of(manager, frame):
            yield from handlers_in(generator)
        else:
            swallows = _may_return_true(type(manager.cm_obj).__exit__)
            yield Handler.CATCHES if swallows else Handler.CLEANS_UP, frame


def is_in_python_block(frame: Any) -> bool:
    """In a `try`, or in a `with` that Dynamo cannot leave and enter again."""
    return any(_handler_starts(frame)) or any(map(_is_python, _managers(frame)))


def _managers(frame: Any) -> list[Any]:
    return [each.ctx for each in frame.stack if type(each).__name__ == "WithExitFunctionVariable"]


def _is_python(manager: Any) -> bool:
    """And not one that Dynamo puts in the graph, such as no_grad."""
    return getattr(manager, "cm_obj", None) is not None


def _handler_starts(frame: Any) -> Iterator[int]:
    """Those of each `try` around the instruction."""
    entry = frame.current_instruction.exn_tab_entry
    while entry is not None:
        if entry.target.opname == "PUSH_EXC_INFO":
            start = frame.indexof[entry.target] + 1
            if frame.instructions[start].opname != "WITH_EXCEPT_START":
                yield start
        entry = entry.target.exn_tab_entry


def _handler_at(frame: Any, start: int) -> Handler | None:
    code = frame.instructions[start:]
    if code[0].opname == "RERAISE":  # No clause has matched.
        return None
    if code[0].opname == "POP_TOP":  # A bare `except:`.
        return Handler.CATCHES
    types = list(itertools.takewhile(lambda each: each.opname.startswith(("LOAD", "BUILD")), code))
    if code[len(types)].opname not in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH"):
        return Handler.CLEANS_UP
    if any(each.argval not in _NOT_FROM_VALUES for each in types if each.opname != "BUILD_TUPLE"):
        return Handler.CATCHES
    to_next_clause = next(each for each in code if each.target is not None)
    return _handler_at(frame, frame.indexof[to_next_clause.target])


def _generator_of(manager: Any, frame: Any) -> Any:
    """The frame of a @contextmanager's function, which stands at its yield."""
    attributes = frame.output.side_effects.store_attr_mutations.get(manager, {})
    return getattr(attributes.get("gen"), "inline_tracer", None)


def _may_return_true(function: Any) -> bool:
    if not hasattr(function, "__code__"):
        return True
    returned = [
        each if each.opname == "RETURN_CONST" else before
        for before, each in itertools.pairwise(dis.get_instructions(function))
        if each.opname.startswith("RETURN")
    ]
    return any(not each.opname.endswith("CONST") or each.argval for each in returned)
