"""Copies of an optimized model are their own, and a deleted model goes."""

import copy
import gc
import pickle
import random
import weakref
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from judging import Net, kernels_of
from torch import nn

import xpufuse
from xpufuse import ipex

X = torch.randn(6, 8, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first, self.second = nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return x + F.dropout(self.second(self.first(self.norm(x)).relu()), 0.5, self.training)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Block() for _ in range(8)), nn.Linear(8, 8)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return F.cross_entropy(self.head(x), torch.arange(len(x)))


def by_dict(module):
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


def assert_fused_and_stock(run, module):
    with xpufuse.record() as calls:
        out = run(X)
    assert "linear" in kernels_of(calls)
    assert not module.training
    torch.testing.assert_close(out, Block.forward(xpufuse.restore(copy.deepcopy(module)), X))


@pytest.mark.parametrize("clone", [copy.copy, by_dict])
def test_a_shallow_copy_has_its_own_attributes(clone):
    model = xpufuse.optimize(Block())
    model(X)
    twin = clone(model).eval()
    assert_fused_and_stock(twin, twin)
    assert not torch.equal(model(X), model(X))
    orphan = clone(model).eval()
    orphan.register_forward_hook(lambda *_: None)
    del model
    assert_fused_and_stock(orphan, orphan)


def test_a_copy_that_is_first_called_after_the_original_was_installed_again():
    model = xpufuse.optimize(Block())
    twin, forward = by_dict(model).eval(), model.forward
    forward.uninstall()
    forward.install()
    assert_fused_and_stock(twin, twin)


def test_a_forward_has_the_attributes_of_a_method():
    model = Block()
    stock, ours = model.forward, xpufuse.optimize(model).forward
    for name in ("__code__", "__name__", "__qualname__", "__self__"):
        assert getattr(ours, name) == getattr(stock, name)


def test_the_forward_of_a_shallow_copy_of_a_block():
    model = xpufuse.optimize(Stack())
    model(X)
    twin = copy.copy(model.blocks[3]).eval()
    assert_fused_and_stock(twin.forward, twin)


@pytest.mark.parametrize("clone", [copy.copy, by_dict])
def test_optimizing_a_shallow_copy_leaves_the_original(clone):
    model = xpufuse.optimize(Block().eval())
    xpufuse.optimize(clone(model), dtype=torch.bfloat16)
    assert_fused_and_stock(model, model)


def test_a_replica_has_its_own_attributes():
    replica = xpufuse.optimize(Block())._replicate_for_data_parallel().eval()
    torch.testing.assert_close(replica.forward(X), Block.forward(replica, X))


def test_a_borrowed_forward_runs_its_own_module():
    model, other = xpufuse.optimize(Block().eval()), Block()
    other.forward = model.forward
    assert_fused_and_stock(other, model)


@pytest.mark.parametrize("keeps_original", [False, True])
def test_a_deep_copy_of_a_model_whose_forward_was_bound_again(keeps_original):
    """As Accelerate does for mixed precision."""
    model = xpufuse.optimize(Block())
    if keeps_original:
        model._original_forward = model.forward
    model.forward = MethodType(model.forward.__func__, model)
    twin = copy.deepcopy(model).eval()
    assert_fused_and_stock(twin, twin)


def test_a_forward_outlives_its_model():
    stock = Block().eval()
    forward = xpufuse.optimize(copy.deepcopy(stock)).forward
    assert_fused_and_stock(forward, stock)
    assert_fused_and_stock(pickle.loads(pickle.dumps(forward)), stock)
    weight = weakref.ref(forward.__self__.first.weight)
    del forward
    assert weight() is None


def with_uncaptured_python():
    def function(m, x):
        for _ in range(2):
            x = m.block(x) * random.choice([1])
        return x

    return Net(function, block=Block())


def unpickled(model, optimizer, **options):
    xpufuse.optimize(model, optimizer, **options)[0](X)
    return pickle.loads(pickle.dumps((model, optimizer)))


@pytest.mark.parametrize(
    ("make", "optimize", "options"),
    [
        (Block, xpufuse.optimize, {"dtype": torch.bfloat16}),
        (Block, xpufuse.optimize, {"step_in_backward": True}),
        (Block, ipex.optimize, {}),
        (Stack, xpufuse.optimize, {"keep_logits": False}),
        (Stack, unpickled, {}),
        (with_uncaptured_python, xpufuse.optimize, {}),
    ],
)
def test_a_deleted_model_goes_at_once(make, optimize, options):
    # The first optimizer imports Dynamo, which leaves its caller's frame in a cycle.
    torch.optim.SGD(Block().parameters())
    thresholds = gc.get_threshold()
    # Whatever a trace leaves in a cycle would grow old, and then wait for a full collection.
    gc.set_threshold(700, 1, 10**6)
    try:
        model = make()
        optimizer = torch.optim.AdamW(model.parameters())
        model, optimizer = optimize(model, optimizer=optimizer, **options)
        for _ in range(3):
            optimizer.zero_grad()
            model(X).sum().backward()
            optimizer.step()
        assert gc.isenabled()
        gc.disable()
        held = [model, optimizer, *model.modules(), *model.parameters()]
        held += [each.grad for each in model.parameters() if each.grad is not None]
        held += [each["exp_avg"] for each in optimizer.state.values()]
        references = list(map(weakref.ref, held))
        del model, optimizer, held
        assert [each() for each in references if each() is not None] == []
    finally:
        gc.set_threshold(*thresholds)
        gc.enable()


def test_the_graphs_of_a_deleted_model_go_too(graphs):
    xpufuse.optimize(Block())(X)
    graph = weakref.ref(graphs.pop())
    gc.collect()
    assert graph() is None
