"""Follows a block's Python while it is traced. A replay repeats only the calls on tensors, so the
rest must give the same results at every step, and have no effects."""

import dis
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple, NoReturn

from xpufuse.llm.decoding.calls import Unrecognised
from xpufuse.llm.decoding.lookups import Lookups, is_trusted

# Their native functions depend on nothing but their arguments, which Lookups watches.
_PURE_MODULES = {
    *("builtins", "math", "re", "collections"),
    *("_abc", "_contextvars", "_functools", "_operator"),
}
_IMPURE_BUILTINS = {"print", "input", "open", "exec", "eval", "globals", "breakpoint"}


class _Code(NamedTuple):
    globals: frozenset[str]
    imports: frozenset[str]
    assigns_outside: bool
    catches: bool


class Follower:
    def __init__(self, lookups: Lookups) -> None:
        self._lookups = lookups
        self._entered: set[tuple[CodeType, int]] = set()
        # Kept, since the block's code may catch the exception.
        self._objection: str | None = None

    @contextmanager
    def following(self) -> Iterator[None]:
        """On a thread that has no profiler."""
        context = _context()
        sys.setprofile(self._notice)
        try:
            yield
        finally:
            sys.setprofile(None)
            if self._lookups.undo() or _context() != context:
                self._object("it changes its own attributes, or others'")
        if self._objection:
            self._object(self._objection)

    @contextmanager
    def in_traced_call(self) -> Iterator[None]:
        """A replay has no frame of the block's in which the call's exception could be caught."""
        before = sys.getprofile()
        sys.setprofile(None)
        try:
            frame: FrameType | None = sys._getframe()
            while frame := frame and frame.f_back:
                if _is_followed(frame) and _read(frame.f_code).catches:
                    self._object(f"{frame.f_code.co_qualname} handles exceptions")
            yield
        finally:
            sys.setprofile(before)

    def _notice(self, frame: FrameType, event: str, function: Any) -> None:
        try:
            if event == "call" and _is_followed(frame):
                self._enter(frame.f_code, frame.f_globals)
            elif event == "c_call" and _is_followed(frame) and not _is_pure(function):
                raise Unrecognised(f"it calls {function.__qualname__}")
        except Unrecognised as error:
            self._object(str(error))

    def _enter(self, code: CodeType, scope: dict[str, Any]) -> None:
        if (code, id(scope)) not in self._entered:
            self._entered.add((code, id(scope)))
            facts = _read(code)
            if facts.assigns_outside:
                raise Unrecognised(f"{code.co_qualname} assigns to a global or nonlocal variable")
            self._lookups.add_code(code, scope, facts.globals)
            for name in facts.imports:
                self._lookups.add(sys.modules.get(name), code.co_names)

    def _object(self, reason: str) -> NoReturn:
        self._objection = self._objection or reason
        raise Unrecognised(self._objection)


def _context() -> dict[object, int]:
    return {variable: id(value) for variable, value in copy_context().items()}


def _is_followed(frame: FrameType) -> bool:
    """The standard library's code counts as its caller's."""
    module = str(frame.f_globals.get("__name__"))
    if is_trusted(module):
        return frame.f_code.co_name == "forward" and module.startswith("torch.nn.")
    if module.partition(".")[0] in sys.stdlib_module_names:
        return frame.f_back is not None and _is_followed(frame.f_back)
    return True


def _is_pure(function: Any) -> bool:
    owner = function.__self__
    if owner is None or isinstance(owner, ModuleType):
        module = function.__module__
    else:
        kind = owner if isinstance(owner, type) else type(owner)
        defining = (each for each in kind.__mro__ if function.__name__ in vars(each))
        module = next(defining, type(owner)).__module__
    if module == "builtins":
        return function.__name__ not in _IMPURE_BUILTINS
    return module is None or module in _PURE_MODULES or is_trusted(module.removeprefix("_"))


@lru_cache(256)
def _read(code: CodeType) -> _Code:
    instructions = list(dis.get_instructions(code))

    def names(*operations: str) -> frozenset[str]:
        return frozenset(each.argval for each in instructions if each.opname in operations)

    nonlocals = names("STORE_DEREF", "DELETE_DEREF").intersection(code.co_freevars)
    pairs = [(first.opname, second.opname) for first, second in pairwise(instructions)]
    has_bare_except = ("PUSH_EXC_INFO", "POP_TOP") in pairs
    return _Code(
        names("LOAD_GLOBAL"),
        names("IMPORT_NAME"),
        bool(nonlocals or names("STORE_GLOBAL", "DELETE_GLOBAL")),
        has_bare_except or bool(names("CHECK_EXC_MATCH", "CHECK_EG_MATCH")),
    )
