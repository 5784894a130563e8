"""What the forwards of a block and of a whole model share: a table of recordings."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Self, TypeVar

from torch import Tensor, nn

from xpufuse import pickles
from xpufuse.capture.capture import run_own_code
from xpufuse.capture.forward import Forward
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


class DecodingForward(Forward):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, None)
        self._forget()
        # Why a call without gradients last ran the module's own code.
        self.objection: str | None = None

    def install(self) -> None:
        super().install()
        vars(self.module)["_apply"] = self._apply

    def uninstall(self) -> None:
        super().uninstall()
        self._forget()

    def _outlive(self, reference: object) -> None:
        super()._outlive(reference)
        self._forget()  # The state holds the module's attributes, and so this very object.

    def _forget(self) -> None:
        self._states: list[ModuleState] = []  # The latest first.
        self._changes = 0  # Of the state, at consecutive calls.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Without a look at the caller's locals, which takes a fiftieth of a small model's token.
        A copy by copy.copy or DataParallel has its own forward already."""
        if not self.is_active:  # A trainer's wrapper still calls it.
            return run_own_code(self.module, self.previous, *args, **kwargs)
        return self.run(args, kwargs)

    def _recorded(
        self, kind: Callable[[Request], R], family: Hashable, call: Call, x: Tensor, tokens: int
    ) -> tuple[R, list[Any]]:
        """A recording and its inputs. Failures in one family say nothing about another."""
        if isinstance(backend := backend_for(x.device.type), str):
            raise Unrecognised(backend)
        if has_foreign_mode():
            raise Unrecognised("a function mode is active")
        module, (args, kwargs) = self.module, call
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
            forward = partial(run_own_code, module, self.previous)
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

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """Behind `.to()`, after which the recordings would keep the old weights alive."""
        self._forget()
        return type(self.module)._apply(self.module, function, recurse)  # type: ignore[no-any-return]

    def copy_for(self, module: nn.Module) -> Self:
        twin = super().copy_for(module)
        twin.is_active = self.is_active
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.reduction("decoding forward", self.module, self.previous, self.is_active)


def _attempt(kind: Callable[[Request], R], request: Request) -> R | str:
    try:
        return kind(request)
    except Exception as error:  # If the input is at fault, the module's own code will say so.
        return str(error) or type(error).__name__
