import pytest

from xpufuse.testing.conformance.harness import require_same_results, run, verify
from xpufuse.testing.conformance.process import THREADED


@pytest.mark.parametrize("threads", [1, 3, 7])
@pytest.mark.parametrize("name", [name for name in THREADED if "vendor" not in name])
def test_results_are_accurate_and_repeat_at_any_thread_count(cpu, set_threads, name, threads):
    problem = THREADED[name]
    tensors = problem.sample("cpu")

    def ours(leaves):
        set_threads(threads)
        out = problem.fused(leaves)
        # PyTorch's own passes, which come next, crawl when threads outnumber cores.
        leaves["x"].register_hook(lambda grad: set_threads(1))
        return out

    results = verify(cpu, problem, tensors, ours=ours)
    set_threads(threads)
    for _ in range(3):
        require_same_results(run(cpu, problem, tensors), results, "on a later call")
