"""Streams, graphs, autocast and TF32."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import xpufuse
from xpufuse import functional
from xpufuse.llm import quantize
from xpufuse.testing.conformance import large, problems
from xpufuse.testing.conformance.harness import evaluate, evaluate_exactly
from xpufuse.testing.conformance.tolerance import require_accurate


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 32, 3), nn.GroupNorm(4, 32)
        self.head = nn.Linear(32, 16)

    def forward(self, x):
        x = functional.conv2d(x, self.conv.weight, self.conv.bias, activation="relu")
        x = functional.group_norm(x, 4, self.norm.weight, self.norm.bias, activation="silu")
        return functional.linear(
            x.movedim(1, -1), self.head.weight, self.head.bias, activation="gelu"
        )


OPTIMIZERS = {
    "sgd": lambda parameters: xpufuse.optim.SGD(parameters, 0.1, momentum=0.9),
    "adam": lambda parameters: xpufuse.optim.AdamW(parameters, 0.01, capturable=True),
}


@pytest.fixture(params=OPTIMIZERS)
def twins(request, target):
    """Two copies of a model that have taken one step, each as (model, step)."""
    torch.manual_seed(0)
    model = Network().cuda().to(memory_format=torch.channels_last)
    x = torch.randn(4, 8, 20, 20, device="cuda")

    def trainer(model):
        optimizer = OPTIMIZERS[request.param](model.parameters())

        def step():
            optimizer.zero_grad()
            with xpufuse.record() as calls:
                model(x).square().mean().backward()
                optimizer.step()
            assert [call.backend for call in calls] == ["cuda"] * 7

        step()
        return model, step

    return trainer(copy.deepcopy(model)), trainer(model)


def assert_same_weights(first, second):
    torch.cuda.synchronize()
    assert all(map(torch.equal, first.parameters(), second.parameters()))


def test_a_captured_step_trains_as_an_ordinary_one(twins):
    (plain, plain_step), (captured, step) = twins
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    for _ in range(3):
        plain_step()
        graph.replay()
    assert_same_weights(plain, captured)


def test_a_step_queues_on_the_current_stream_and_does_not_wait(twins):
    (plain, plain_step), (other, step) = twins
    stream = torch.cuda.Stream()
    for _ in range(2):
        plain_step()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()  # A stream's first allocations may wait.
        torch.cuda._sleep(2**32)
        step()
    assert not stream.query()
    assert_same_weights(plain, other)


def test_adam_counts_on_the_device_as_it_does_on_the_host(target):
    results = []
    for capturable in (False, True):
        torch.manual_seed(0)
        parameter = torch.zeros(5000, device="cuda", requires_grad=True)
        optimizer = xpufuse.optim.Adam([parameter], capturable=capturable)
        for _ in range(30):
            parameter.grad = torch.randn_like(parameter)
            optimizer.step()
        assert optimizer.state[parameter]["step"] == 30
        results.append(parameter.detach())
    assert (results[0] - results[1]).norm() < 1e-6 * results[0].norm()


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_adam_refuses_a_capture_that_would_freeze_its_count(target):
    parameter = torch.zeros(8, device="cuda", requires_grad=True)
    parameter.grad = torch.ones_like(parameter)
    optimizer = xpufuse.optim.Adam([parameter])
    optimizer.step()
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="capturable"):
        optimizer.step()


def test_with_tf32_a_filter_of_one_tap_is_left_to_cudnn(hopper):
    x = torch.randn(8, 64, 32, 32, device="cuda").contiguous(memory_format=torch.channels_last)
    weight = torch.randn(64, 64, 1, 1, device="cuda", requires_grad=True)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True), xpufuse.record() as calls:
        functional.conv2d(x, weight).sum().backward()
    assert [call.implementation for call in calls] == ["reference"]


@pytest.mark.parametrize("is_bare", [False, True])
def test_with_tf32_each_pass_goes_to_the_faster_kernel(hopper, is_bare):
    problem = problems.conv2d((8, 64, 32, 32), 64, padding=1, channels_last=problems.ALL_IMAGES)
    problem = problem.without("bias", "residual").but(activation=None) if is_bare else problem
    tensors = problem.sample("cuda")
    exact = evaluate_exactly(problem.stock, tensors)
    for allowed, expected in ((True, "tf32+split"), (False, "split"), (True, "tf32+split")):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
            with xpufuse.record() as calls:
                ours = evaluate(problem.fused, tensors)
            stock = evaluate(problem.stock, tensors)
        assert [call.implementation for call in calls] == [expected] * 2
        for name, value in exact.items():
            error, own = ((each[name].cpu() - value).norm() for each in (ours, stock))
            assert error <= max(2 * own, 1e-6 * value.norm()), name


def test_a_problem_that_a_setting_declined_is_taken_when_the_setting_changes(hopper):
    x, weight = torch.randn(2, 1024, 1024, device="cuda")
    with xpufuse.split_fp32(False):
        plain = functional.linear(x, weight)
    unobserved = functional.linear(x, weight)
    with xpufuse.record() as calls:
        split = functional.linear(x, weight)
    assert calls[0].implementation == "split"
    assert torch.equal(unobserved, split) and not torch.equal(plain, split)


def test_autocast_gives_a_weight_its_gradient_unrounded(target):
    problem = problems.linear((300, 200), 100, activation=None).without("residual")
    tensors = {name: each.bfloat16().float() for name, each in problem.sample("cuda").items()}
    ours = evaluate(torch.autocast("cuda", torch.bfloat16)(problem.fused), tensors)
    exact = evaluate_exactly(problem.stock, tensors)
    for name in ("grad_weight", "grad_bias"):
        assert (ours[name].cpu() - exact[name]).norm() < 1e-6 * exact[name].norm()


@pytest.mark.parametrize(
    "problem",
    [
        problems.linear((320, 4096), 320),
        problems.linear((2048, 1024), 2048),
        problems.conv2d((16, 96, 32, 32), 96, padding=1, channels_last=problems.ALL_IMAGES),
    ],
    ids=["sliced", "linear", "conv2d"],
)
def test_products_that_fill_the_gpu_repeat_bit_for_bit(target, hopper, problem):
    """A race in the pipeline shows only under load, and only now and then."""
    tensors = problem.sample("cuda")
    first = evaluate(problem.fused, tensors)
    for _ in range(300):
        again = evaluate(problem.fused, tensors)
        assert all(map(torch.equal, first.values(), again.values()))


@pytest.mark.large
@pytest.mark.parametrize("operator", ["linear", "conv2d"])
def test_split_products_of_more_than_2_to_the_31_elements(target, hopper, operator):
    with xpufuse.record() as calls:
        large.verify_at_both_ends(target, large.ENDS[operator])
    assert {call.implementation for call in calls} == {"split"}


@pytest.mark.parametrize(
    ("kind", "rows", "kernel"),
    [("int4", 1, "DecodeInt4"), ("int4", 9, "DecodeInt4"), ("nf4", 9, "quantized_matmul")],
)
def test_quantized_products_run_on_the_tensor_cores(hopper, kind, rows, kernel):
    weight = quantize(torch.randn(64, 256, device="cuda"), kind)
    x = torch.randn(rows, 256, device="cuda", dtype=torch.float16)
    with torch.profiler.profile(acc_events=True) as profile:
        functional.quantized_linear(x, weight)
        torch.cuda.synchronize()
    assert any(kernel in event.name for event in profile.events())


@pytest.mark.parametrize(("dtype", "masked"), [(torch.float32, False), (torch.float16, True)])
def test_grouped_heads_reach_a_kernel_that_stores_no_scores(dtype, masked):
    torch.manual_seed(0)
    heads = {"query": 8, "key": 2, "value": 2, "grad": 8}
    tensors = {name: torch.randn(2, n, 96, 64).to("cuda", dtype) for name, n in heads.items()}
    *names, _ = heads
    if masked:
        tensors["mask"] = torch.rand(96, 96).cuda() < 0.8

    def calling(attend):
        options = {"is_causal": not masked, "enable_gqa": True}
        return lambda given: attend(*map(given.get, (*names, "mask")), **options)

    stock = calling(nn.functional.scaled_dot_product_attention)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        ours = evaluate(calling(functional.scaled_dot_product_attention), tensors, names)
    theirs, exact = evaluate(stock, tensors, names), evaluate_exactly(stock, tensors, names)
    for name in exact:
        require_accurate(name, ours[name], theirs[name], exact[name])
