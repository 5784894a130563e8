"""Shows which implementation ran each call, and why the others declined."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Call:
    operator: str
    backend: str
    implementation: str
    declined: dict[str, str]

    def __str__(self) -> str:
        reasons = "".join(f"; {name} declined: {why}" for name, why in self.declined.items())
        return f"{self.operator}: {self.implementation} on {self.backend}{reasons}"


# For the whole process, because autograd runs backward passes on threads of its own.
listeners: dict[object, Callable[[Call], None]] = {}
if os.environ.get("XPUFUSE_VERBOSE", "0") not in ("", "0"):
    listeners["verbose"] = lambda call: print(f"xpufuse: {call}", file=sys.stderr)


def announce(
    operator: str, backend: str, kernel: str, declined: Iterable[tuple[str, str]] = ()
) -> None:
    for listener in list(listeners.values()):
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
