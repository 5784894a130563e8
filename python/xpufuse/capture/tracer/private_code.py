"""Copies of the model's code, for Dynamo to keep our graphs on.

Dynamo keeps graphs, their count and its mark to skip a function on the function's code object,
which every compiler in the process shares. So it never gets the model's own from us: a call at
which a graph breaks goes to a copy.
"""

import sys
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from xpufuse.capture import dynamo

# Dynamo starts no graph in these, and we know some of their code by its identity.
_NOT_COPIED = sys.stdlib_module_names | {"torch", "xpufuse"}


class PrivateCode:
    """That of one capture."""

    def __init__(self) -> None:
        # Equal code objects can be from different files, so all go by identity.
        self._owned: dict[int, CodeType] = {}
        self._copies: dict[int, tuple[CodeType, CodeType]] = {}

    def copy(self, code: CodeType) -> CodeType:
        copy = code.replace()
        self._owned[id(copy)] = copy
        return copy

    def claim(self, code: CodeType) -> bool:
        """Whether it is a copy, or the rest of one after a graph break."""
        if id(dynamo.resumed_code(code)) in self._owned:
            self._owned[id(code)] = code
        return id(code) in self._owned

    def redirect(self, function: Any) -> Any:
        """Runs while Dynamo waits for frames, so it calls no Python function but itself."""
        kind = type(function)
        if kind is MethodType:
            return MethodType(self.redirect(function.__func__), function.__self__)
        if kind is partial:
            return partial(self.redirect(function.func), *function.args, **function.keywords)
        if kind is not FunctionType or hasattr(function, dynamo.DISABLED):
            return function
        code, names = function.__code__, function.__globals__
        if id(code) not in self._copies:
            if str(names.get("__name__")).partition(".")[0] in _NOT_COPIED:
                return function
            copy = code.replace()
            self._copies[id(code)], self._owned[id(copy)] = (code, copy), copy
        copy = self._copies[id(code)][1]
        twin = FunctionType(copy, names, None, function.__defaults__, function.__closure__)
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin

    def drop_graphs(self) -> None:
        """They hang on the code, in cycles that the collector cannot see."""
        for code in self._owned.values():
            dynamo.drop_graphs(code)


dynamo.never_trace(PrivateCode.redirect.__code__)
