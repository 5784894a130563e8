"""Trials on an NVIDIA GPU. On Hopper, only the switch starts them."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import xpufuse
from xpufuse import functional
from xpufuse.runtime import deferred_checks
from xpufuse.runtime.backends import loaded
from xpufuse.runtime.verdicts import ledger, timing
from xpufuse.testing import faults, trials
from xpufuse.testing.conformance import Target
from xpufuse.testing.random_cases import FAMILIES

GPU = Target("cuda", "cuda")


@pytest.fixture(autouse=True)
def measuring(tmp_path):
    with trials.new_process(tmp_path):
        yield


def test_hopper_holds_no_trials_by_default(hopper):
    like = torch.ones(1, device="cuda")
    with xpufuse.measure_kernels(None):
        assert not ledger.is_measuring(loaded["cuda"], like)
    assert loaded["cuda"].hardware(like).driver


@pytest.mark.parametrize("family", FAMILIES)
def test_healthy_kernels_are_not_judged_wrong(family):
    trials.check_healthy(GPU, family, range(3))


@pytest.mark.parametrize(
    ("fault", "outcome"), [(faults.slowed, "slower"), (faults.one_wrong_element, "wrong")]
)
def test_a_spoiled_kernel_is_declined(hopper, fault, outcome):
    trials.check_spoiled(GPU, "linear", fault, outcome)


def test_pytorch_can_take_a_group_norm_with_wider_parameters():
    x, weight = torch.randn(4, 32, 16, 16, device="cuda").bfloat16(), torch.rand(32, device="cuda")
    with faults.inject_fault("group_norm", "cuda"), xpufuse.measure_kernels(), trials.all_offered():
        out = functional.group_norm(x, 4, weight, weight)
    assert [each.outcome for each in trials.verdicts().values()] == ["wrong"]
    assert torch.equal(out, torch.group_norm(x.float(), 4, weight, weight).bfloat16())


def test_the_clock_leaves_out_the_hosts_time():
    x = torch.ones(8, device="cuda")

    def run():
        for _ in range(20):
            x.view(-1).view(-1).view(-1).view(-1).view(-1).view(-1).view(-1).view(-1).neg_()

    clock = timing.clock_for(x.device)
    assert min(clock(run) for _ in range(9)) < min(timing.host_seconds(run) for _ in range(9))


def test_a_capture_holds_no_trial():
    x, graph = torch.ones(4096, 1024, device="cuda"), torch.cuda.CUDAGraph()
    loaded["cuda"].hardware(x)
    with xpufuse.record() as calls, torch.cuda.graph(graph):
        out = functional.rms_norm(x, (1024,))
    graph.replay()
    assert "device graph" in calls[0].declined["fused"]
    torch.testing.assert_close(out, x)


def test_a_trial_on_autograds_thread_ends():
    class Late(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: functional.rms_norm(grad.contiguous(), (1024,)))

    x = torch.ones(4096, 1024, device="cuda", requires_grad=True)
    with trials.all_tied():
        checkpoint(Late.apply, x, use_reentrant=True).sum().backward()
    assert [each.outcome for each in trials.verdicts().values()] == ["ours"]


def test_a_trial_swallows_no_error_about_the_callers_labels():
    logits = torch.zeros(256, 8192, device="cuda", requires_grad=True)
    with trials.all_tied():
        functional.cross_entropy(logits, torch.full((256,), 9000, device="cuda"))
        with pytest.raises(IndexError, match="9000"):
            functional.cross_entropy(logits.bfloat16(), torch.zeros(256, device="cuda").long())
    deferred_checks.finish()
    assert [each.outcome for each in trials.verdicts().values()] == ["ours", "ours"]


def test_replay_and_a_later_run_repeat_the_first_step(tmp_path):
    given = nn.Sequential(nn.Linear(1024, 2048), nn.GELU(), nn.Linear(2048, 1024)).cuda()
    x = torch.randn(1024, 1024, device="cuda")

    def gradients():
        model = xpufuse.optimize(copy.deepcopy(given))
        for _ in range(6):
            yield torch.autograd.grad(model(x).square().mean(), model[0].weight)[0]

    first, *others = gradients()
    verdicts = trials.verdicts()
    assert {each.outcome for each in verdicts.values()} <= {"ours", "slower"}
    with trials.new_process(tmp_path):
        others += gradients()
        assert trials.verdicts() == verdicts
    assert all(torch.equal(first, each) for each in others)
