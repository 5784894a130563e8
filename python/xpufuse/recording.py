"""Shows which implementation ran each call, and why the others declined."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from xpufuse.runtime.verdicts import in_trial


@dataclass(frozen=True)
class Call:
    operator: str
    backend: str
    implementation: str
    declined: dict[str, str]

    @property
    def ran_in(self) -> str:
        if self.implementation != "reference":
            return f"{self.implementation} on {self.backend}"
        return f"PyTorch: {next(iter(self.declined.values()), 'there is no kernel')}"

    def __str__(self) -> str:
        reasons = "".join(f"; {name} declined: {why}" for name, why in self.declined.items())
        return f"{self.operator}: {self.implementation} on {self.backend}{reasons}"


# For the whole process, because autograd runs backward passes on threads of its own.
# A listener must hear of every call, so nothing is replayed or skipped while there is one.
listeners: dict[object, Callable[[Call], None]] = {}
if os.environ.get("XPUFUSE_VERBOSE", "0") not in ("", "0"):
    listeners["verbose"] = lambda call: print(f"xpufuse: {call}", file=sys.stderr)
# By thread, the calls that overhear() has collected.
overhearers: dict[int, list[Call]] = {}


def announce(
    operator: str, backend: str, kernel: str, declined: Iterable[tuple[str, str]] = ()
) -> None:
    for listener in list(listeners.values()):
        if not in_trial.get():  # Dynamo cannot trace this, but it seldom finds a listener.
            listener(Call(operator, backend, kernel, dict(declined)))


@contextmanager
def record() -> Iterator[list[Call]]:
    """Collects a Call for every forward pass, backward pass and optimizer step in the block."""
    calls: list[Call] = []
    key = object()
    listeners[key] = calls.append
    try:
        yield calls
    finally:
        del listeners[key]


@contextmanager
def overhear() -> Iterator[list[Call]]:
    """As record(), for this thread. It changes nothing that runs, so it misses replayed calls."""
    try:
        yield overhearers.setdefault(threading.get_ident(), [])
    finally:
        del overhearers[threading.get_ident()]


def mention(call: Call) -> None:
    overhearers.get(threading.get_ident(), []).append(call)
