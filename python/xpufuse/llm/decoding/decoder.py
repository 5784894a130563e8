"""What the decoders of a block and of a whole model share: a table of recordings."""

import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from xpufuse.capture import regions
from xpufuse.capture.capture import run_own_code
from xpufuse.capture.regions import Previous
from xpufuse.llm.decoding.calls import Call, Unrecognised, describe, settings_for
from xpufuse.llm.decoding.isolation import has_foreign_mode, isolated
from xpufuse.llm.decoding.state import ModuleState, weights_of
from xpufuse.llm.decoding.tracing import Request
from xpufuse.runtime.backends import backend_for

R = TypeVar("R")

LARGEST_BATCH = 32
# Batch sizes, with and without a mask, and so on. Past it, a new kind of call runs unchanged.
MOST_RECORDINGS = 64
MOST_FAILURES = 3
# Of a module that goes back and forth, as between adapters. The least recently used one goes.
MOST_STATES = 8


class Target(NamedTuple):
    module: nn.Module
    previous: Previous


class Decoder:
    """Of one module, which it does not hold."""

    def __init__(self, module: nn.Module) -> None:
        # A state holds the module's attributes, and so this very object.
        self._reference = weakref.ref(module, self.forget)
        self.forget()
        # Why a call without gradients last ran the module's own code.
        self.objection: str | None = None

    def forget(self, *_: object) -> None:
        self._states: list[ModuleState] = []  # The latest first.
        self._changes = 0  # Of the state, at consecutive calls.

    def release_old_weights(self) -> None:
        self._states = [each for each in self._states if each.has_same_weights()]

    def prepare(
        self, module: nn.Module, previous: Previous, args: Any, kwargs: dict[str, Any]
    ) -> Callable[[], Any] | None:
        """For a call without gradients. Nothing if it must run in some other way."""
        try:
            return self._prepare(Target(module, previous), (args, kwargs))
        except Unrecognised as error:
            self.objection = str(error)
            return None

    def _prepare(self, target: Target, call: Call) -> Callable[[], Any] | None:
        raise NotImplementedError

    def _recorded(
        self,
        kind: Callable[[Request], R],
        family: Hashable,
        target: Target,
        call: Call,
        x: Tensor,
        tokens: int,
    ) -> tuple[R, list[Any]]:
        """A recording and its inputs. Failures in one family say nothing about another."""
        if isinstance(backend := backend_for(x.device.type), str):
            raise Unrecognised(backend)
        if refusal := backend.why_not(x):
            raise Unrecognised(refusal)
        if has_foreign_mode():
            raise Unrecognised("a function mode is active")
        module, (args, kwargs) = target.module, call
        inputs: list[Any] = []
        key = describe((*args, *kwargs.values()), tokens, inputs), settings_for(x, backend), *kwargs
        # A reentrant checkpoint has no gradients at first, and must compute the same values later.
        if module.training and all(isinstance(each, Tensor) for each in inputs):
            raise Unrecognised("it is in training mode, and has no cache")
        state = self._present_state(module)
        if objection := state.objection():
            raise Unrecognised(objection)
        recordings = state.families.setdefault(family, {})
        if (found := recordings.get(key)) is None:
            failures = [each for each in recordings.values() if isinstance(each, str)]
            if len(failures) >= MOST_FAILURES:
                raise Unrecognised(failures[-1])
            if len(recordings) >= MOST_RECORDINGS:
                raise Unrecognised("it has had too many kinds of call")
            forward = partial(run_own_code, *target)
            settings = partial(settings_for, x, backend)
            request = Request(forward, call, tokens, (type(module), key), state, settings)
            found = recordings[key] = isolated(partial(_attempt, kind, request), x.device)
            if not state.holds(module):  # A queue's thread, say, has moved a weight meanwhile.
                raise Unrecognised("it changed while it was recorded")
        if isinstance(found, str):
            raise Unrecognised(found)
        return found, inputs

    def _present_state(self, module: nn.Module) -> ModuleState:
        if (states := self._states) and states[0].holds(module):
            self._changes = 0
            return states[0]
        self._changes += 1
        if self._changes.bit_count() > 1:  # It is recorded anew ever more seldom.
            raise Unrecognised("it changes at every step")
        weights = weights_of(module)
        self._states = states = [each for each in states if each.may_return(weights)]
        if state := next((each for each in states if each.resumes(module)), None):
            self._changes = 0
        else:
            state = ModuleState(module)
        self._states = [state, *(each for each in states if each is not state)][:MOST_STATES]
        return state


def _attempt(kind: Callable[[Request], R], request: Request) -> R | str:
    regions.current.is_recorded = True  # The thread ends with the recording.
    try:
        return kind(request)
    except Exception as error:  # If the input is at fault, the module's own code will say so.
        return str(error) or type(error).__name__
