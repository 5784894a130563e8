"""Tells a non-reentrant checkpoint's two passes from each other, and from other saved-tensor hooks.

PyTorch has no interface for that. But its pack hooks close over the checkpoint's own state.
"""

from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

from xpufuse.capture.replay.recording import Outline
from xpufuse.runtime.torch_internals import (
    FirstPassHooks,
    RecomputationHooks,
    top_saved_tensors_hooks,
)


class FirstPass(NamedTuple):
    # For each call of a segment so far, its outline if it was replayed.
    calls: list[Outline | None]


class Recomputation(NamedTuple):
    # The first pass's calls that are still to be repeated.
    calls: Iterator[Outline | None]


def checkpoint_pass() -> FirstPass | Recomputation | None:
    """None if the innermost hooks are not a checkpoint's, or if this PyTorch does not say."""
    if not (cells := _state_cells()):
        return None
    pack = _innermost_pack()
    if (at := cells.get(getattr(pack, "__code__", None))) is None:
        return None
    if (found := vars(pack).get("xpufuse_pass")) is None:
        state = pack.__closure__[at].cell_contents
        # The recomputation's hook has a weak reference to it.
        calls = vars(state() if callable(state) else state).setdefault("xpufuse_calls", [])
        found = Recomputation(iter(calls)) if callable(state) else FirstPass(calls)
        pack.xpufuse_pass = found
    return found  # type: ignore[no-any-return]


def _innermost_pack() -> Any:
    pack, _ = top_saved_tensors_hooks(False)
    return getattr(pack, "__wrapped__", pack)  # One is hidden from Dynamo.


@cache
def _state_cells() -> dict[CodeType | None, int]:
    """By the code of each pass's hook, where its closure has the state. Both, or neither."""
    state = SimpleNamespace(unpack_error_cb=None)

    def reference() -> object:
        return state

    def cell_of(hooks: Any, wanted: Callable[[], object] | SimpleNamespace) -> tuple[CodeType, int]:
        with hooks:
            pack = _innermost_pack()
        return pack.__code__, [each.cell_contents for each in pack.__closure__].index(wanted)

    try:
        first, again = FirstPassHooks(state), RecomputationHooks(reference, 0)
        return dict([cell_of(first, state), cell_of(again, reference)])
    except (AttributeError, TypeError, ValueError):
        return {}
