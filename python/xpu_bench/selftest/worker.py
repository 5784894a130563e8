"""The child process that runs the conformance checks, and sends each outcome to its parent."""

import os
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import xpufuse
from xpufuse.testing.conformance import Check, Skipped, Target, checks


def run(check: Check, target: Target) -> dict[str, Any]:
    start = time.perf_counter()
    result: dict[str, Any] = {"name": check.name, "outcome": "passed"}
    try:
        check.run(target)
    except Skipped as reason:
        result |= {"outcome": "skipped", "message": str(reason)}
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        result |= {"outcome": "failed", "message": message, "details": traceback.format_exc()}
    return {**result, "seconds": round(time.perf_counter() - start, 3)}


def main(parent: Connection) -> None:
    device, only, slow, first = parent.recv()
    target = Target(device, xpufuse.backend_info(device).name)
    chosen = [
        check
        for check in checks()
        if only in check.name and not check.large and (slow or not check.slow)
    ]
    parent.send([check.name for check in chosen])
    for check in chosen[first:]:
        parent.send(run(check, target))


if __name__ == "__main__":
    descriptor = int(sys.argv[1])
    # The parent sees a crash as the end of this pipe, so no program started here may keep it.
    os.set_inheritable(descriptor, False)
    main(Connection(descriptor))
