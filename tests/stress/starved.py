"""Runs every operator with ever more of the pool free and no room for it to grow, until it fits.

So each allocation fails in turn. It is a process of its own, since it limits its address space.
"""

import itertools
import resource
from contextlib import contextmanager

import psutil
import torch
from stress_problems import PROBLEMS, results_of

import xpufuse
from xpufuse import _cpu
from xpufuse.testing.conformance.harness import require_same_results

SEGMENT = 64 << 20
STEP = 128 << 10


@contextmanager
def no_new_segment():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    room = psutil.Process().memory_info().vms + SEGMENT * 3 // 4
    resource.setrlimit(resource.RLIMIT_AS, (room, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def failures_until_it_fits(name):
    tensors = PROBLEMS[name].sample("cpu")
    expected = {n: each.clone() for n, each in results_of(name, tensors).items()}
    for failures in itertools.count():
        xpufuse.empty_cache()
        assert _cpu.pool_usage() == (0, 0), f"{name} kept {_cpu.pool_usage()[0]} bytes"
        ballast = torch.empty(0)
        _cpu.lend(ballast, SEGMENT - failures * STEP)
        try:
            with no_new_segment():
                require_same_results(results_of(name, tensors), expected, f"of {name}")
            return failures
        except torch.OutOfMemoryError as error:
            assert "CPU out of memory. Tried to allocate" in str(error)
        finally:
            del ballast


if __name__ == "__main__":
    torch.set_num_threads(3)
    xpufuse.force_kernels()
    for name in PROBLEMS:
        print(name, failures_until_it_fits(name))
