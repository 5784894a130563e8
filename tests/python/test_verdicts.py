"""Trials on the CPU back end, which holds them when the switch is on."""

import threading
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import xpufuse
from xpufuse import functional
from xpufuse.optim.rule import Factors
from xpufuse.optim.stepping import step_parameter
from xpufuse.runtime import backends
from xpufuse.runtime.backends import cpu as cpu_backend
from xpufuse.runtime.torch_internals import set_deterministic
from xpufuse.runtime.verdicts import accuracy, judging, ledger, operator_trial, split_probe, timing
from xpufuse.testing import faults, trials
from xpufuse.testing.conformance import Target
from xpufuse.testing.random_cases import FAMILIES

CPU = Target("cpu", "cpu")


@pytest.fixture(autouse=True)
def measuring(tmp_path, set_threads, monkeypatch):
    set_threads(1)
    monkeypatch.setitem(backends.loaded, "cpu", cpu_backend.CpuBackend())
    with trials.new_process(tmp_path):
        yield


@pytest.fixture
def tied():
    with trials.all_tied():
        yield


@pytest.fixture
def untimed(monkeypatch):
    """A race would leave its class unmeasured."""
    monkeypatch.setattr(timing, "clock_for", None)


def norm(rows=8, width=64, trains=True, fill=1.0):
    """The record of a call that no plan objects to."""
    with xpufuse.record() as calls:
        functional.rms_norm(torch.full((rows, width), fill, requires_grad=trains), (width,))
    (call,) = calls
    return call


def outcomes():
    return [each.outcome for each in trials.verdicts().values()]


@pytest.mark.parametrize("family", FAMILIES)
def test_healthy_kernels_are_not_judged_wrong(family):
    trials.check_healthy(CPU, family, range(1))


@pytest.mark.parametrize(
    ("kernel", "fault", "outcome"),
    [
        ("linear", faults.slowed, "slower"),
        ("linear", faults.one_wrong_element, "wrong"),
        ("linear_backward", faults.one_wrong_element, "wrong"),
        ("linear_backward", faults.all_nan, "wrong"),
        ("linear", lambda out: out.copy_(out.half()), "wrong"),
    ],
)
def test_a_spoiled_kernel_is_declined(kernel, fault, outcome):
    trials.check_spoiled(CPU, kernel, fault, outcome)


def test_a_fault_that_only_large_problems_have_is_found(tied):
    def when_large(out):
        if out.numel() > operator_trial.SMALL:
            faults.one_wrong_element(out)

    with faults.inject_fault("row_norm", fault=when_large), xpufuse.measure_kernels():
        assert "it is wrong" in norm(512, 256, fill=torch.nan).declined["fused"]


@pytest.mark.parametrize("kind", [xpufuse.optim.SGD, xpufuse.optim.AdamW])
def test_a_wrong_step_is_left_to_pytorch(kind):
    ours, theirs = (torch.ones(5, requires_grad=True) for _ in range(2))
    ours.grad, theirs.grad = torch.ones(5), torch.ones(5)
    name = kind._rule_type.name
    spoiled = faults.inject_fault(name, fault=faults.one_wrong_element)
    with spoiled, xpufuse.measure_kernels(), xpufuse.record() as calls:
        kind([ours], lr=0.1).step()
    kind._stock([theirs], lr=0.1).step()
    assert torch.equal(ours, theirs)
    assert "it is wrong" in calls[0].declined["fused"]


def test_a_step_in_backward_has_a_trial(tied):
    model = torch.nn.Linear(64, 64)
    optimizer = xpufuse.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    rule = optimizer._rule_type(weakref.proxy(optimizer), optimizer.param_groups[0])
    with xpufuse.record() as calls, torch.no_grad():
        step_parameter(rule, model.weight, Factors(torch.ones(8, 64), torch.ones(8, 64)))
    assert [each.implementation for each in calls] == ["from factors"]
    assert outcomes() == ["ours", "ours"]


def test_weights_of_zeros_hide_no_fault(tied):
    weight = xpufuse.llm.quantize(torch.zeros(32, 128), "int4")
    doubling = faults.inject_fault("quantized_gated_linear", fault=lambda out: out.mul_(2))
    with doubling, xpufuse.measure_kernels():
        functional.quantized_gated_linear(torch.ones(1, 128), weight, weight)
    assert outcomes() == ["ours", "ours", "wrong"]  # The separate calls come first.


@pytest.mark.parametrize(
    ("spoil", "data"),
    [
        (lambda x: x, None),
        (lambda x: x * (1 - 2e-6), "positive data"),
        (lambda x: x.where(x > x.max() * 2**-14, x.bfloat16().float()), "values that span"),
    ],
)
def test_the_probe_finds_a_bias_and_lost_bits(spoil, data, monkeypatch):
    products = split_probe._products
    monkeypatch.setattr(split_probe, "is_split", lambda kernel: kernel == "packed")
    monkeypatch.setattr(split_probe, "_products", lambda on, x, y: products(on, spoil(x), y))
    verdict = split_probe.probe(backends.loaded["cpu"], torch.device("cpu"), True)
    assert verdict.outcome == ("wrong" if data else "ours")
    assert (data or "") in verdict.evidence


def test_results_that_are_not_finite_decide_nothing():
    nan = torch.full((4,), torch.nan)
    with pytest.raises(accuracy.Inconclusive):
        accuracy.find_fault([accuracy.Result("the output", nan, nan, nan)], 1e-5)


def test_lengths_share_a_class_and_passes_do_not(tied):
    assert {norm(rows).implementation for rows in range(17, 33)} == {"fused"}
    assert outcomes() == ["ours"]
    norm(33)
    norm(33, trains=False)
    assert len(outcomes()) == 3


def test_a_trial_leaves_no_trace(tied):
    x = torch.randn(2, 2, 32, 16, requires_grad=True)
    mean, variance = torch.zeros(2), torch.ones(2)

    def run():
        torch.manual_seed(0)
        packed, stats = [], (mean.clone(), variance.clone())
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda each: packed.append(each.shape) or each, lambda each: each
        )
        with hooks, xpufuse.record() as calls, torch.autocast("cpu"):
            y = functional.batch_norm(x, *stats, training=True)
            y = functional.scaled_dot_product_attention(y, y, y, dropout_p=0.5)
            y = functional.pointwise(y, [("dropout", 0.5), ("tanh",)])
        (grad,) = torch.autograd.grad(y.sum(), x)
        return (packed, [each.implementation for each in calls]), (grad, *stats, torch.rand(1))

    with trials.all_offered():
        first = run()
    assert outcomes() == ["ours"] * 3
    with xpufuse.force_kernels():
        second = run()
    assert first[0] == second[0]
    assert all(map(torch.equal, first[1], second[1]))


def test_a_dispatch_mode_sees_nothing_of_a_trial(tied):
    x, weight = (torch.ones(64, 64, requires_grad=True) for _ in range(2))
    with trials.all_offered(), FlopCounterMode(display=False) as counter:
        functional.linear(x, weight, activation="relu", residual=x).sum().backward()
    assert set(outcomes()) == {"ours"}
    assert counter.get_total_flops() == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_chooses_alike_in_both_passes(reentrant, tied):
    constant = torch.ones(4, 32)

    def block(x):
        with torch.no_grad():
            scale = functional.rms_norm(constant, (32,))
        return functional.rms_norm(x * 2, (32,)) * scale[0]

    checkpoint(
        block, torch.ones(8, 32, requires_grad=True), use_reentrant=reentrant
    ).sum().backward()
    assert [", training," in each for each in trials.verdicts()] == [True, True]


def test_threads_share_one_trial(tied, monkeypatch):
    held, hold = [], ledger._apart
    monkeypatch.setattr(ledger, "_apart", lambda *given: held.append(1) or hold(*given))
    x = torch.ones(8, 64)
    threads = [threading.Thread(target=functional.rms_norm, args=(x, (64,))) for _ in range(3)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert held == [1]


def test_deterministic_algorithms_time_nothing_and_read_nothing(tied, monkeypatch):
    assert norm().implementation == "fused"
    monkeypatch.setattr(timing, "clock_for", None)
    weight = xpufuse.llm.quantize(torch.randn(32, 128), "int8")
    set_deterministic(True)
    try:
        assert "deterministic" in norm().declined["fused"]
        with xpufuse.record() as calls:
            functional.quantized_linear(torch.ones(1, 128), weight)
    finally:
        set_deterministic(False)
    assert not calls[0].declined  # It has no rival, so it was only checked.
    assert norm().implementation == "fused"


def test_a_capture_times_nothing_and_keeps_its_choice(tmp_path, untimed, monkeypatch):
    with monkeypatch.context() as capture:
        capture.setattr(ledger, "is_capturing", lambda _: True)
        assert "device graph" in norm().declined["fused"]
    assert "device graph" in norm(7).declined["fused"]
    assert not [*tmp_path.iterdir()]


def test_spent_time_is_remembered_until_more_is_allowed(tmp_path, tied, monkeypatch):
    monkeypatch.setenv("XPUFUSE_MEASURE_SECONDS", "1e-9")
    assert norm().implementation == "fused"
    with pytest.warns(xpufuse.FallbackWarning, match="XPUFUSE_MEASURE_SECONDS"):
        assert "time for trials" in norm(100).declined["fused"]
    with trials.new_process(tmp_path):
        assert "time for trials" in norm(100).declined["fused"]
    monkeypatch.setenv("XPUFUSE_MEASURE_SECONDS", "1000")
    for _ in range(2):
        with trials.new_process(tmp_path):
            assert norm(100).implementation == "fused"
        monkeypatch.setenv("XPUFUSE_MEASURE_SECONDS", "1e-9")


def test_an_optimizers_step_renews_the_time(tied, monkeypatch):
    monkeypatch.setenv("XPUFUSE_MEASURE_SECONDS", "1e-9")
    norm()
    parameter = torch.ones(5, requires_grad=True)
    parameter.grad = torch.ones(5)
    xpufuse.optim.SGD([parameter]).step()
    norm(100)
    assert outcomes() == ["ours"] * 3


def test_running_out_of_memory_is_harmless(tied, monkeypatch):
    def scarce(out):
        if out.numel() > room:
            raise torch.OutOfMemoryError("planted")

    monkeypatch.setattr(operator_trial, "ROUND_SECONDS", 1e3)
    with faults.inject_fault("row_norm", fault=scarce), xpufuse.measure_kernels():
        room = 0
        assert "OutOfMemoryError" in norm().declined["fused"]
        room = operator_trial.SMALL
        with pytest.raises(torch.OutOfMemoryError):  # The call's own, after its trial.
            norm(512, 256)
    assert outcomes() == ["unmeasured", "ours"]


def test_a_guessed_threshold_gives_way_unless_the_problem_is_tiny(tied):
    def call(rows):
        with xpufuse.record() as calls:
            functional.softmax(torch.ones(rows, 256), -1)
        return calls[0]

    with xpufuse.measure_kernels(False):
        assert call(512).declined == {"fused": judging.TOO_SMALL}
    assert call(512).implementation == "fused"
    assert call(8).declined == {"fused": judging.TOO_SMALL}


@pytest.mark.parametrize(
    ("machine", "flags", "tries"),
    [("x86_64", "avx2", False), ("x86_64", "avx2 amx_tile", True), ("aarch64", "", True)],
)
def test_only_unmeasured_hardware_holds_trials(machine, flags, tries, tied, monkeypatch):
    monkeypatch.setattr(cpu_backend.platform, "machine", lambda: machine)
    monkeypatch.setattr(cpu_backend, "_processor_facts", lambda: {"flags": flags})
    monkeypatch.setattr(cpu_backend.torch_internals, "has_amx", lambda: False)
    with xpufuse.force_kernels():
        norm()
    with xpufuse.measure_kernels(False):
        norm()
    assert not outcomes()
    with xpufuse.measure_kernels(None):
        norm()
    assert bool(outcomes()) == tries
