"""Whichever module is called is fused, and restore() undoes it all."""

import copy
import pickle
import random
from functools import partial
from types import MethodType

import pytest
import torch
from judging import Net, assert_same_results, kernels_of, results
from test_copies import Block, Stack, X, by_dict
from torch import nn
from torch.utils.checkpoint import checkpoint

import xpufuse


class Task(nn.Module):
    """As a Lightning module, it has no forward."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8))

    def step(self, x):
        return self.net(x)


def calls_of(run, *args):
    with xpufuse.record() as calls:
        run(*args)
    return [each.operator for each in calls if each.implementation != "reference"]


def reloaded(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize("clone", [lambda model: model, copy.copy, copy.deepcopy, reloaded])
def test_a_method_that_calls_a_submodule(clone, graphs):
    stock = Task()
    model = clone(xpufuse.optimize(copy.deepcopy(stock)))
    assert calls_of(model.step, X) == ["linear", "linear"]
    assert len(graphs) == 1
    exact = results(copy.deepcopy(stock.net).double(), [X], torch.float64)
    assert_same_results(results(model.net, [X]), results(stock.net, [X]), exact)


def test_the_model_and_its_parts_are_called_in_turn(graphs):
    model = xpufuse.optimize(Net(lambda m, x: m.second(m.first(x)), first=Block(), second=Block()))
    for _ in range(2):
        counts = [len(calls_of(each, X)) for each in (model, model.first, model.second)]
        assert counts[0] == 2 * counts[1] == 2 * counts[2] > 0
    assert len(graphs) == 2


def test_a_submodule_computes_in_the_dtype():
    stock = Task()
    model = xpufuse.optimize(copy.deepcopy(stock), dtype=torch.bfloat16)
    out = checkpoint(model.net, X, use_reentrant=False)
    out.sum().backward()
    assert out.dtype == torch.float32
    assert torch.equal(out, out.bfloat16().float())
    torch.testing.assert_close(out, stock.net(X), rtol=0.02, atol=0.02)


def test_a_submodule_is_recomputed_in_the_dtype_after_the_model_has_called_it():
    model = xpufuse.optimize(Stack().eval(), dtype=torch.bfloat16)
    block, found = model.blocks[0], []
    for between in (lambda x: x, model):
        out = checkpoint(block, X, use_reentrant=False)
        between(X)
        found.append(torch.autograd.grad(out.sum(), [*block.parameters()]))
    torch.testing.assert_close(*found)


def test_a_part_that_is_kept_in_fp32_is_recomputed_in_fp32():
    def function(m, x):
        with torch.autocast("cpu", enabled=False):
            return checkpoint(m.block, x, use_reentrant=True)

    stock = Net(function, block=Block().eval())
    model = xpufuse.optimize(copy.deepcopy(stock), dtype=torch.bfloat16)
    torch.testing.assert_close(results(model, [X]), results(stock, [X]))


def test_reading_a_parametrized_weight_is_no_call():
    model = Task()
    nn.utils.parametrizations.spectral_norm(model.net[0]).eval()
    weight = model.net[0].weight
    assert torch.equal(xpufuse.optimize(model, dtype=torch.bfloat16).net[0].weight, weight)


def test_the_hooks_of_a_submodule_run_once_around_its_graph():
    model, seen = xpufuse.optimize(Task()), []
    expected = model.step(2 * X) + 1
    model.net.register_forward_pre_hook(lambda module, args: seen.append(module) or 2 * args[0])
    model.net.register_forward_hook(lambda module, args, out: out + 1)
    model.net.register_full_backward_hook(lambda module, *_: seen.append(module))
    with xpufuse.record() as calls:
        out = model.step(X.clone().requires_grad_())
    out.sum().backward()
    torch.testing.assert_close(out, expected)
    assert seen == [model.net] * 2
    assert "linear" in kernels_of(calls)


@pytest.mark.parametrize("order", ["before", "after"])
def test_a_trainers_forward_that_calls_the_parts_itself(order):
    def replace_forward(model):
        original = model.forward
        model.forward = MethodType(
            lambda self, x, own=False: self.blocks[0](x) if own else original(x), model
        )

    model = Stack()
    for change in (xpufuse.optimize, replace_forward)[:: 1 if order == "after" else -1]:
        change(model)
    assert "linear" in calls_of(partial(model, own=True), X)
    count = len(calls_of(model, X))
    assert len(calls_of(xpufuse.optimize(model), X)) == count
    xpufuse.restore(model)
    assert calls_of(model, X) == calls_of(partial(model, own=True), X) == []


def test_a_child_that_is_put_into_a_model_without_a_forward():
    model = xpufuse.optimize(Task())
    for _ in range(2):
        model.net = Task().net
        assert calls_of(model.step, X) == ["linear", "linear"]
    xpufuse.restore(model).net = Task().net
    assert calls_of(model.step, X) == []


def test_layers_that_are_put_in_after_the_first_call():
    model = xpufuse.optimize(Stack())
    before = calls_of(model, X)
    model.head, model.blocks[2] = nn.Linear(8, 8), Block()
    assert calls_of(model, X) == before


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_blocks_that_a_method_checkpoints(is_reentrant, graphs):
    def run(model):
        torch.manual_seed(0)
        x = X.clone().requires_grad_()
        for block in model.blocks:
            x = checkpoint(block, x, use_reentrant=is_reentrant)
        x.sum().backward()
        return [each.grad for each in model.blocks.parameters()]

    stock = Stack()
    with xpufuse.record() as calls:
        found = run(xpufuse.optimize(copy.deepcopy(stock)))
    torch.testing.assert_close(found, run(stock), rtol=1e-4, atol=1e-4)
    assert sum(each.operator == "linear_backward" for each in calls) == 16
    assert len(graphs) <= 3


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_copy_of_a_submodules_attributes_runs_as_itself(has_hook):
    model = xpufuse.optimize(Net(lambda m, x: m.block(x), block=Block()))
    model(X)
    if has_hook:
        model.block.register_forward_hook(lambda *_: None)
    original = model.block
    expected = copy.deepcopy(original).eval()(X)
    torch.testing.assert_close(by_dict(original).eval()(X), expected)
    torch.testing.assert_close(original._replicate_for_data_parallel().eval()(X), expected)
    model.block = by_dict(original).eval()
    torch.testing.assert_close(model(X), expected)


def test_a_recurrent_layer_is_copied_without_its_entry():
    model = xpufuse.optimize(Net(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(8, 8)))
    for clone in (copy.deepcopy, reloaded):
        twin = clone(model.rnn)
        nn.init.zeros_(twin.weight_ih_l0)
        torch.testing.assert_close(twin(X), nn.GRU.forward(twin, X))


def test_the_users_compiler_keeps_the_submodules_after_a_break():
    def function(m, x):
        for _ in range(2):
            torch._dynamo.graph_break()
            x = m.block(x)
        return x

    theirs = []
    model = xpufuse.optimize(Net(function, block=Block().eval()))
    compiled = torch.compile(model, backend=lambda graph, _: theirs.append(graph) or graph)
    torch.testing.assert_close(compiled(X), model(X))
    assert theirs


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_submodule_can_be_scripted():
    from torch.jit._script import script  # Recent versions have it under no other name.

    model = xpufuse.optimize(Task())
    torch.testing.assert_close(script(model.net)(X), model.step(X))


def test_torch_fx_traces_the_submodules():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Block()

        def forward(self, x):
            return self.inner(x=x)

    model = xpufuse.optimize(Pair().eval())
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(X), model(X))


class OwnSGD(torch.optim.SGD):
    pass


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.AdamW, {"dtype": torch.bfloat16, "keep_logits": False}),
        (partial(OwnSGD, momentum=0.9), {"step_in_backward": True}),
    ],
)
def test_restore_leaves_a_plain_model_and_optimizer(kind, options):
    def train(model, optimizer, scheduler):
        torch.manual_seed(0)
        for _ in range(3):
            optimizer.zero_grad()
            model(X).backward()
            optimizer.step()
            scheduler.step()

    def equipped(model):
        optimizer = kind(model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    ours, stock = equipped(Stack()), equipped(Stack())
    model, optimizer, _ = ours
    attributes = [set(vars(each)) for each in model.modules()]
    xpufuse.optimize(model, optimizer, **options)
    train(*ours)
    assert xpufuse.restore(model, optimizer) == (model, optimizer)
    assert [set(vars(each)) for each in model.modules()] == attributes
    assert type(optimizer) is type(stock[1])
    assert b"xpufuse" not in pickle.dumps((model, optimizer))
    for source, target in zip(ours, stock, strict=True):
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    assert calls_of(train, *ours) == []
    train(*stock)
    torch.testing.assert_close(model.state_dict(), stock[0].state_dict(), rtol=0, atol=0)


def test_restore_takes_a_wrapper_or_a_plain_model_and_nothing_else():
    model = xpufuse.optimize(Block())
    for _ in range(2):
        xpufuse.restore(nn.Sequential(model))
        assert calls_of(model, X) == []
    with pytest.raises(xpufuse.ArgumentError, match="restore: model is a str"):
        xpufuse.restore("model")


def test_the_loss_of_a_model_that_runs_in_parts():
    def function(m, x):
        for _ in range(2):
            x = m.block(x) * random.choice([1])
        return nn.functional.cross_entropy(m.head(x), torch.arange(len(x)))

    model = xpufuse.optimize(Net(function, block=Block(), head=nn.Linear(8, 8)))
    assert calls_of(model, X)[-2:] == ["linear", "cross_entropy"]
