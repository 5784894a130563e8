"""Stepping in backward gives PyTorch's training, or refuses with the model intact."""

import copy
import pickle
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

import xpufuse
from xpufuse.optim import in_backward
from xpufuse.optim.early_steps import TRIAL_STEPS
from xpufuse.optim.factored_linear import FactoredLinear
from xpufuse.runtime.plans import forget_plans

pytestmark = pytest.mark.usefixtures("cpu")

OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=0.1),
    "nesterov": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": partial(torch.optim.Adam, lr=0.01, eps=1e-3, weight_decay=0.1, maximize=True),
    "adamw": partial(torch.optim.AdamW, lr=0.01, eps=1e-3, amsgrad=True),
}
STEPS = TRIAL_STEPS + 2


class Net(nn.Module):
    """An embedding, a layer, and one whose weight is kept transposed."""

    def __init__(self, width=37, hidden=50):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(9, width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Parameter(torch.randn(hidden, width) / hidden**0.5)

    def block(self, x):
        hidden = in_backward.linear(x, self.up.weight, self.up.bias, activation="gelu")
        return in_backward.linear(hidden, self.down.t(), residual=x, then=[("tanh",)])

    def forward(self, rows=3, block=None):
        x = self.embedding(torch.arange(2 * rows).reshape(2, rows) % 9)
        return ((block or self.block)(x) - 0.5).square().mean()


def enabled(name="sgd", **sizes):
    model = Net(**sizes)
    optimizer = OPTIMIZERS[name](model.parameters())
    in_backward.enable(model, optimizer)
    return model, optimizer


def train(model, optimizer, loss=lambda model: model(), steps=STEPS, after=lambda: None):
    with xpufuse.record() as calls:
        for _ in range(steps):
            optimizer.zero_grad()
            loss(model).backward()
            optimizer.step()
            after()
    return [call.implementation for call in calls].count("from factors")


def values(model):
    return [parameter.detach().clone() for parameter in model.parameters()]


def is_unchanged(model, before):
    return all(map(torch.equal, model.parameters(), before))


def assert_trains_as_fp64(name, loss=lambda model: model(), **sizes):
    """Compares the changes, and returns how many steps were taken from factors."""
    model, optimizer = enabled(name, **sizes)
    exact = Net(**sizes).double()
    stock, start = OPTIMIZERS[name](exact.parameters()), values(exact)
    fused = train(
        model, optimizer, loss, after=torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8).step
    )
    train(exact, stock, loss, after=torch.optim.lr_scheduler.StepLR(stock, 1, 0.8).step)
    for ours, theirs, first in zip(model.parameters(), exact.parameters(), start, strict=True):
        # Each step also rounds the value itself.
        assert (ours - theirs).norm() <= 1e-5 * (theirs - first).norm() + 2e-7 * first.norm()
        assert optimizer.state[ours].keys() == stock.state[theirs].keys()
        for key, state in stock.state[theirs].items():
            assert (optimizer.state[ours][key] - state).norm() <= 1e-5 * state.norm()
    return fused


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_is_pytorchs(target, name):
    assert assert_trains_as_fp64(name) == 2 * STEPS


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from(list(OPTIMIZERS)), st.integers(1, 300), st.integers(2, 70), st.integers(2, 300)
)
def test_any_sizes_train_as_pytorchs(name, rows, width, hidden):
    fused = assert_trains_as_fp64(name, lambda model: model(rows), width=width, hidden=hidden)
    assert fused >= 2 * (STEPS - TRIAL_STEPS)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_recomputes_with_the_old_weights(reentrant):
    def loss(model):
        return model(block=partial(checkpoint, model.block, use_reentrant=reentrant))

    assert assert_trains_as_fp64("nesterov", loss) == 2 * STEPS


def test_sizes_that_the_kernel_declines_go_through_a_temporary():
    with xpufuse.force_kernels(False):
        assert assert_trains_as_fp64("adamw") == 0


def test_the_vendors_product_goes_through_a_temporary_too(monkeypatch):
    monkeypatch.setattr(FactoredLinear, "plan", lambda *_: (None, "the test wants the other"))
    forget_plans()
    with xpufuse.record() as calls:
        assert assert_trains_as_fp64("adamw") == 0
    forget_plans()
    assert "vendor+epilogue" in {call.implementation for call in calls}


def test_under_autocast_the_masters_get_the_steps_of_stored_gradients():
    (model, optimizer), plain = enabled("adamw"), Net()
    loss = torch.autocast("cpu", torch.bfloat16)(lambda model: model())
    train(model, optimizer, loss)
    train(plain, xpufuse.optim.AdamW(plain.parameters(), **OPTIMIZERS["adamw"].keywords), loss)
    assert is_unchanged(model, values(plain))


def test_after_the_trial_backward_steps_every_weight_and_keeps_no_gradient():
    model, optimizer = enabled()
    train(model, optimizer, steps=TRIAL_STEPS)
    before = values(model)
    model().backward()
    for parameter, old in zip(model.parameters(), before, strict=True):
        assert torch.equal(parameter, old) == (parameter.dim() == 1)
        assert (type(parameter.grad) is torch.Tensor) == (parameter.dim() == 1)


@pytest.mark.parametrize("steps", [0, TRIAL_STEPS])
@pytest.mark.parametrize("create_graph", [False, True])
def test_autograd_grad_steps_nothing(create_graph, steps):
    model, optimizer = enabled()
    train(model, optimizer, steps=steps)
    plain, before = copy.deepcopy(model), values(model)
    x = torch.randn(4, 37, requires_grad=True)
    for wanted in (lambda _: [x], lambda net: [net.up.weight, net.down]):
        ours, theirs = (
            torch.autograd.grad(net.block(x).sum(), wanted(net), create_graph=create_graph)
            for net in (model, plain)
        )
        torch.testing.assert_close(ours, theirs)
    model.block(x).sum().backward(inputs=[x])
    assert is_unchanged(model, before)
    assert train(model, optimizer, steps=1) == 2


def accumulate(model, optimizer):
    model().backward()
    model().backward()


def discard_a_pass(model, optimizer):
    model().backward()
    optimizer.zero_grad()
    model().backward()


def scale(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(model()).backward()
    scaler.step(optimizer)


def after_backward(action):
    def loop(model, optimizer):
        model().backward()
        action(model, optimizer)
        optimizer.step()

    return loop


LOOPS = {
    "accumulation": (accumulate, "accumulation"),
    "discarded pass": (discard_a_pass, "second gradient"),
    "norm": (after_backward(lambda net, _: clip_grad_norm_(net.parameters(), 1)), "clipping"),
    "value": (after_backward(lambda net, _: clip_grad_value_(net.parameters(), 1)), "clipping"),
    "cleared": (after_backward(lambda _, optimizer: optimizer.zero_grad()), "cleared"),
    "late rate": (after_backward(lambda _, own: own.param_groups[0].update(lr=1)), "rate"),
    "used twice": (lambda net, _: (net() + net()).backward(), "used twice"),
    "penalty": (lambda net, _: (net() + net.down.square().sum()).backward(), "shared"),
    "scaler": (scale, "GradScaler"),
    "create_graph": (lambda net, _: net().backward(create_graph=True), "create_graph"),
    "closure": (lambda net, optimizer: optimizer.step(lambda: net().backward()), "closure"),
}


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("steps", [0, TRIAL_STEPS])
@pytest.mark.parametrize("case", LOOPS)
def test_a_loop_that_needs_the_gradients_is_refused(case, steps):
    (model, optimizer), (loop, cause) = enabled("adamw"), LOOPS[case]
    train(model, optimizer, steps=steps)
    optimizer.zero_grad()
    before = values(model)
    with pytest.raises(xpufuse.ArgumentError, match=f"step_in_backward: .*{cause}"):
        loop(model, optimizer)
    if steps == 0 or case in ("used twice", "closure", "create_graph"):
        assert is_unchanged(model, before)
    assert bool(optimizer.state) == bool(steps)

    in_backward.disable(optimizer)
    assert train(model, optimizer, steps=1) == 0
    assert type(model.down.grad) is torch.Tensor


@pytest.mark.parametrize("case", ["accumulation", "norm", "used twice"])
def test_refusals_do_not_depend_on_the_kernels_taking_the_size(case):
    loop, cause = LOOPS[case]
    with xpufuse.force_kernels(False), pytest.raises(xpufuse.ArgumentError, match=cause):
        loop(*enabled())


def test_shared_weights_and_other_optimizers_are_refused_at_once():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with pytest.raises(xpufuse.ArgumentError, match="RMSprop"):
        in_backward.enable(model, torch.optim.RMSprop(model.parameters()))
    model[1].weight = model[0].weight
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(xpufuse.ArgumentError, match=r"0\.weight and 1\.weight"):
        in_backward.enable(model, optimizer)
    assert type(optimizer) is torch.optim.SGD


@pytest.mark.skipif(torch.__version__ < "2.6", reason="FSDP2 is public from torch 2.6 on")
def test_data_parallel_training_is_refused_in_either_order():
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        model, _optimizer = enabled()
        before, wrapped = values(model), nn.parallel.DistributedDataParallel(model)
        with pytest.raises(RuntimeError, match=r"step_in_backward: .*DistributedDataParallel"):
            wrapped(3).backward()
        assert is_unchanged(model, before)
        for parallel in (wrapped, fully_shard(Net())):
            with pytest.raises(xpufuse.ArgumentError, match="must combine the gradients"):
                in_backward.enable(parallel, torch.optim.SGD(parallel.parameters()))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_trains_in_the_ordinary_way_and_leaves_the_original_alone(duplicate):
    model, optimizer = enabled("adamw")
    train(model, optimizer)
    before, twins = values(model), duplicate((model, optimizer))
    assert train(*twins) == 0
    assert is_unchanged(model, before)
    train(model, optimizer)
    torch.testing.assert_close(values(twins[0]), values(model))


def test_a_new_optimizer_takes_over_from_one_that_is_gone():
    model, optimizer = enabled()
    train(model, optimizer)
    optimizer = torch.optim.SGD(model.parameters())
    assert train(model, optimizer) == 0
    in_backward.enable(model, optimizer)
    assert train(model, optimizer) == 2 * STEPS


def test_hooks_on_a_weight_keep_their_effect():
    def negate(parameter):
        parameter.grad.neg_()

    def loss(model):
        if not model.down._backward_hooks:
            model.down.register_hook(lambda grad: 2 * grad)
            model.up.weight.register_post_accumulate_grad_hook(negate)
        return model()

    assert assert_trains_as_fp64("sgd", loss) == 0


def test_a_later_group_and_a_loaded_checkpoint_are_followed():
    results = []
    for enable in (in_backward.enable, lambda *_: None):
        model = Net()
        optimizer = OPTIMIZERS["nesterov"](model.up.parameters())
        enable(model, optimizer)
        train(model, optimizer)
        optimizer.add_param_group({"params": [model.down], "lr": 0.3})
        saved = copy.deepcopy(optimizer.state_dict())
        saved["param_groups"][0]["lr"] = 0.5
        optimizer.load_state_dict(saved)
        results.append((train(model, optimizer), values(model)))
    assert [count for count, _ in results] == [2 * STEPS - 1, 0]
    torch.testing.assert_close(results[0][1], results[1][1])


def test_a_warm_layer_runs_from_its_plans(monkeypatch):
    model, optimizer = enabled()
    train(model, optimizer)
    for name in ("forward", "backward"):
        monkeypatch.setattr(FactoredLinear, name, lambda *_: pytest.fail("it was lowered again"))
    assert train(model, optimizer) == 2 * STEPS


def test_second_derivatives_add_to_the_factors_product():
    def gradients(model, dtype):
        x = torch.linspace(-1, 1, 4 * 37, dtype=dtype).reshape(4, 37).requires_grad_()
        loss = model.block(x).sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(loss + slope.square().sum(), [model.up.weight, model.down])

    model, _optimizer = enabled()
    exact = gradients(Net().double(), torch.float64)
    for ours, theirs in zip(gradients(model, torch.float32), exact, strict=True):
        assert (ours - theirs).norm() <= 1e-5 * theirs.norm()
