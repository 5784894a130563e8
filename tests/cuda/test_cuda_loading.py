"""What the back end does to a card before its first launch. Each test needs a new process."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def run(script, **environment):
    command = [sys.executable, "-c", "import torch, xpufuse\n" + script]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done


def test_loading_makes_no_context():
    script = """
assert xpufuse.backend_info("cuda").available
print(any(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))))
"""
    assert run(script).stdout.split() == ["False"]


def test_a_card_that_cannot_load_the_kernels_is_declined_before_a_launch(hopper):
    """The driver is told to ignore binaries, and Hopper's own kernels have no PTX.

    PyTorch's kernels would not run either, so none is launched.
    """
    script = """
from xpufuse.runtime.backends import backend_for
x = torch.empty(8, device="cuda")
for _ in range(2):
    print(backend_for("cuda").why_not(x))
"""
    done = run(script, CUDA_FORCE_PTX_JIT="1")
    assert done.stdout.count("is sm_90, and cannot load this build's kernels") == 2
    assert done.stderr.count("falling back to PyTorch on that device") == 1


def test_a_card_can_be_asked_during_a_capture():
    script = """
x = torch.randn(64, 256, device="cuda")
graph = torch.cuda.CUDAGraph()
with xpufuse.force_kernels(), xpufuse.record() as calls, torch.cuda.graph(graph):
    y = xpufuse.functional.softmax(x, -1)
graph.replay()
torch.testing.assert_close(y, x.double().softmax(-1).float())
print(calls[0].backend)
"""
    assert run(script).stdout.split() == ["cuda"]
