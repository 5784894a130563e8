"""What a module's Python can read: its attributes, globals, closures, classes' attributes and all
that they hold. A recording is good only while those stay the same."""

import copy
import enum
import gc
import numbers
import operator
import re
import threading
from collections.abc import Collection, Hashable, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from types import CellType, CodeType, FunctionType, ModuleType, NoneType
from typing import Any

from torch import Tensor, nn

from xpufuse.llm.decoding.calls import Unrecognised
from xpufuse.llm.decoding.leftovers import LOOSE_ATTRIBUTES
from xpufuse.llm.weights import QuantizedWeight

# Where transformers keeps the hooks that collect hidden states and attention weights.
COLLECTING_MODULE = "transformers.utils.output_capturing"
# Their code keeps no state that a recording's key leaves out.
_TRUSTED = re.compile(rf"(torch|xpufuse|logging|warnings|typing|{COLLECTING_MODULE})\b")
_VALUES = (NoneType, numbers.Number, str, bytes, enum.Enum, range, slice, re.Pattern)
_INTRINSIC = {"__dict__", "__name__", "__class__", "__dataclass_fields__"}
HOOKS = "_forward_hooks", "_forward_pre_hooks"
# Hooks for backward passes and checkpoints, and the like.
_IRRELEVANT = vars(nn.Module()).keys() - HOOKS
_MOST_ITEMS = 1000
_MISSING = object()

# What a snapshot is to watch, each by a key that spares duplicates: a container, a weight, a
# function's result, a dict and a key, or an object and an attribute's name.
Reads = dict[Hashable, Any]


@cache
def is_trusted(module: object) -> bool:
    return isinstance(module, str) and _TRUSTED.match(module) is not None


class Lookups:
    """Attributes are followed only by the names that the code so far has used."""

    def __init__(self, start: object) -> None:
        self.reads: Reads = {}
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._attributes: list[tuple[Any, str, object]] = []
        self._names = {"forward", "__call__", "config", "_modules", "_parameters", "_buffers"}
        self._owners: list[Any] = []
        self._seen: dict[int, object] = {}
        self._codes: set[CodeType] = set()
        self._functions: dict[CodeType, list[FunctionType]] = {}
        self.add(start)

    def add_code(self, code: CodeType, scope: dict[str, Any], used: Iterable[str]) -> None:
        """Before it runs. `used` names its globals."""
        self._codes.add(code)
        strings = {each for each in code.co_consts if isinstance(each, str)}
        fresh = strings.union(code.co_names) - self._names - _INTRINSIC
        self._names |= fresh
        for owner in list(self._owners):
            self._look_into(owner, fresh)
        for function in self._functions.pop(code, ()):
            self._add_closure(function)
        for name in scope.keys() & used:
            self._bind(scope, name)
            self.add(scope[name], code.co_names)

    def add(self, value: Any, names: Collection[str] = ()) -> None:
        """`names` are those of the code that has the value as a global."""
        if isinstance(value, ModuleType) and is_trusted(value.__name__):
            self._add_library(value, set(names))
        elif id(value) not in self._seen and not isinstance(value, _VALUES):
            self._seen[id(value)] = value
            for each in self._parts_of(value):
                self.add(each)

    def undo(self) -> bool:
        """Whatever the code has changed. Returns whether there was any such thing."""
        containers = [each for each in self._copies.values() if not _is_same(*each)]
        for container, original in containers:
            _restore(container, original)
        attributes = [
            each for each in self._attributes if vars(each[0]).get(each[1]) is not each[2]
        ]
        for owner, name, value in attributes:
            setattr(owner, name, value)
        return bool(containers or attributes)

    def _parts_of(self, value: Any) -> list[Any]:
        if isinstance(value, QuantizedWeight):
            self._bind(value, "__dict__")  # swap_tensors gives it another.
        if isinstance(value, Tensor):
            self.reads[id(value)] = value
            return [vars(value)] if isinstance(value, QuantizedWeight) else []
        if isinstance(value, FunctionType):
            self._functions.setdefault(value.__code__, []).append(value)
            if value.__code__ in self._codes:
                self._add_closure(value)
            return []
        if isinstance(value, type | ModuleType):
            self._add_owner(value)
            return list(getattr(value, "__bases__", ()))
        if isinstance(value, dict | list | set | tuple | frozenset):
            self._add_container(value)
            return [*value.values()] if isinstance(value, dict) else [*value]
        if isinstance(value, ContextVar):
            get = self.reads[id(value)] = partial(value.get, _MISSING)
            return [get()]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, nn.Module):
            self._add_module(value)
        elif is_trusted(type(value).__module__):
            return []
        if hasattr(type(value), "__get__") or hasattr(type(value), "__self__"):
            return [getattr(value, name, None) for name in ("__self__", "__func__", "fget")]
        if type(value).__dictoffset__ and not isinstance(value, threading.local):
            self._add_container(vars(value))
            self._add_owner(value)
            return [type(value)]
        if callable(value) or type(value) in (object, type(...), type(NotImplemented)):
            return []
        raise Unrecognised(f"it uses a {type(value).__name__}, whose changes would go unseen")

    def _add_module(self, module: nn.Module) -> None:
        for child in module.children():
            self._bind(child, "__class__")
        # Code may get at these by names that it computes.
        for each in map(vars(module).get, vars(module).keys() - _IRRELEVANT):
            if isinstance(each, dict | list) and len(each) <= _MOST_ITEMS:
                self._add_container(each)
        for hooks in map(vars(module).get, HOOKS):  # However many idle ones have piled up.
            self.reads[id(hooks)] = hooks

    def _add_owner(self, owner: Any) -> None:
        if owner is not nn.Module and getattr(owner, "__module__", None) != "builtins":
            self._owners.append(owner)
            self._look_into(owner, self._names)

    def _look_into(self, owner: Any, names: set[str]) -> None:
        attributes: Mapping[str, Any] = vars(owner)
        for name in attributes.keys() & names:
            if isinstance(owner, type | ModuleType):  # Too large to compare whole.
                self._bind(_namespace(owner), name)
                self._attributes.append((owner, name, attributes[name]))
            elif name in LOOSE_ATTRIBUTES:
                self._bind(attributes, name)
            self.add(attributes[name])

    def _add_library(self, module: ModuleType, names: set[str]) -> None:
        """Only a patch changes these."""
        for name in vars(module).keys() & names:
            self._bind(vars(module), name)
            if isinstance(inner := vars(module)[name], ModuleType):
                self._add_library(inner, names - {name})

    def _add_closure(self, function: FunctionType) -> None:
        self.add(function.__defaults__)
        self.add(function.__kwdefaults__)
        cells: tuple[CellType, ...] = function.__closure__ or ()
        for cell in cells:
            self._bind(cell, "cell_contents")
            with suppress(ValueError):  # It is empty.
                self.add(cell.cell_contents)

    def _bind(self, owner: object, name: str) -> None:
        self.reads[id(owner), name] = owner, name

    def _add_container(self, container: Any) -> None:
        if len(container) > _MOST_ITEMS:
            raise Unrecognised(f"it uses a {type(container).__name__} too large to watch")
        if isinstance(container, tuple | frozenset) or id(container) in self._copies:
            return
        original = copy.copy(container)
        self._copies[id(container)] = container, original
        if isinstance(container, set):
            self.reads[id(container)] = partial(operator.eq, container, original)
        else:
            self.reads[id(container)] = container


def _namespace(owner: type | ModuleType) -> Any:
    """A class shows only a proxy of its dict."""
    return gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner)


def _is_same(container: Any, original: Any) -> bool:
    if isinstance(container, set):
        return bool(container == original)
    now, before = (
        [*each, *each.values()] if isinstance(each, dict) else each
        for each in (container, original)
    )
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _restore(container: Any, original: Any) -> None:
    """Other threads may be reading it, so it is never emptied."""
    if isinstance(container, list):
        container[:] = original
    elif isinstance(container, set):
        container ^= container ^ original
    else:
        for key in container.keys() - original.keys():
            del container[key]
        for key, value in original.items():
            container[key] = value
