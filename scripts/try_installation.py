"""Checks that the copy of the package in a folder runs its own kernels and its own command."""

import os
import subprocess
import sys
from pathlib import Path

TRIAL = """
import sys, myops_xpu, torch, xpu_bench.cli, xpufuse._cpu

for module in (myops_xpu, xpu_bench, xpufuse, xpufuse._cpu):
    assert module.__file__.startswith(sys.argv[1]), module.__file__
with xpufuse.force_kernels(), xpufuse.record() as calls:
    myops_xpu.linear_gelu(torch.ones(8, 16), torch.ones(4, 16), torch.ones(4))
assert [call.backend for call in calls] == ["cpu"], calls
xpu_bench.cli.main(["mlp", "--use-fused", "--device=cpu", "--hidden=64", "--layers=2", "--steps=2"])
"""

if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    # -S keeps the editable installation's import hook out.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), *sys.path[1:]])}
    environment["XPUFUSE_MEASURE"] = "0"  # Or on some hardware it would leave verdicts behind.
    command = [sys.executable, "-S", "-c", TRIAL, str(folder)]
    sys.exit(subprocess.run(command, env=environment, cwd=folder).returncode)
