"""Ends child processes that may be stuck."""

import contextlib
import os
import signal
import subprocess


def kill_group(child: subprocess.Popen[bytes]) -> None:
    """Kills a child that leads its own process group. One stuck in a driver is not waited for."""
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(child.pid, signal.SIGKILL)
        child.wait(1)
