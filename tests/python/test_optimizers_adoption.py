"""An optimizer that was given the fused step behaves as the one that it was."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
from torch.optim.lr_scheduler import StepLR
from torch.optim.optimizer import register_optimizer_step_pre_hook

import xpufuse
from xpufuse.optim.adoption import adopt

pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.filterwarnings("error::UserWarning")]


class Named(torch.optim.AdamW):
    def describe(self):
        return "mine"


each_optimizer = pytest.mark.parametrize(
    "kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, Named]
)


def make(kind, **options):
    parameter = torch.nn.Parameter(torch.linspace(-1, 1, 24).reshape(4, 6))
    if issubclass(kind, torch.optim.SGD):
        options["momentum"] = 0.9
    return kind([parameter], lr=0.1, weight_decay=0.1, **options)


def parameters(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def backward(optimizer, scale=lambda loss: loss):
    optimizer.zero_grad()
    loss = sum(parameter.sin().sum() for parameter in parameters(optimizer))
    scale(loss).backward()
    return loss


def train(optimizer, after=lambda: None):
    """The back ends that took three steps."""
    with xpufuse.record() as calls:
        for _ in range(3):
            backward(optimizer)
            optimizer.step()
            after()
    return {call.backend for call in calls}


def assert_alike(ours, stock):
    torch.testing.assert_close(parameters(ours), parameters(stock))
    torch.testing.assert_close(ours.state_dict()["state"], stock.state_dict()["state"])
    assert ours.state_dict()["param_groups"] == stock.state_dict()["param_groups"]


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": True}], ids=str)
@each_optimizer
def test_it_takes_over_in_the_middle_of_training(kind, options):
    ours, stock = make(kind, **options), make(kind, **options)
    assert train(ours) == train(stock) == set()
    assert adopt(ours)
    adopted = type(ours)
    assert adopt(ours)
    assert type(ours) is adopted
    assert isinstance(ours, kind)
    for optimizer in (ours, stock):
        optimizer.add_param_group({"params": [torch.nn.Parameter(torch.ones(5))], "lr": 0.3})
    assert (train(ours), train(stock)) == ({"cpu"}, set())
    assert_alike(ours, stock)


def test_other_steps_are_left_alone():
    class Own(torch.optim.SGD):
        @functools.wraps(torch.optim.SGD.step)
        def step(self, closure=None):
            return super().step(closure)

    patched = make(torch.optim.SGD)
    patched.step = functools.partial(torch.optim.SGD.step, patched)
    for optimizer in (make(torch.optim.RMSprop), make(Own), patched):
        before = type(optimizer), dict(vars(optimizer))
        assert not adopt(optimizer)
        assert (type(optimizer), vars(optimizer)) == before
        assert train(optimizer) == set()


@pytest.mark.parametrize("adopted_first", [False, True])
@each_optimizer
def test_schedulers_and_hooks_keep_working(kind, adopted_first):
    ours, stock, seen = make(kind), make(kind), []
    assert not adopted_first or adopt(ours)
    scheduler = StepLR(ours, 1, 0.5)
    ours.register_step_pre_hook(lambda *_: seen.append("before"))
    ours.register_step_post_hook(lambda *_: seen.append("after"))
    assert adopt(ours)
    assert train(ours, scheduler.step) == {"cpu"}
    train(stock, StepLR(stock, 1, 0.5).step)
    assert seen == ["before", "after"] * 3
    assert_alike(ours, stock)


def test_a_scheduler_that_steps_first_still_warns():
    optimizer = make(torch.optim.SGD)
    scheduler = StepLR(optimizer, 1)
    adopt(optimizer)
    with pytest.warns(UserWarning, match=r"before `optimizer\.step"):
        scheduler.step()


def test_it_takes_over_in_the_middle_of_a_schedule():
    pair = make(torch.optim.SGD), make(torch.optim.SGD)
    schedulers = [StepLR(each, 1, 0.5) for each in pair]
    for _ in range(2):
        backends = [train(*each) for each in zip(pair, [s.step for s in schedulers], strict=True)]
        adopt(pair[0])
    assert backends == [{"cpu"}, set()]
    assert_alike(*pair)


def test_a_scheduled_optimizer_is_freed_without_the_collector():
    optimizer = make(torch.optim.Adam)
    StepLR(optimizer, 1)
    adopt(optimizer)
    gc.collect()
    reference = weakref.ref(optimizer)
    del optimizer
    assert reference() is None


@each_optimizer
def test_a_closure_gives_the_loss(kind):
    ours, stock = make(kind), make(kind)
    adopt(ours)
    assert ours.step(lambda: backward(ours)) == stock.step(lambda: backward(stock))
    assert_alike(ours, stock)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
@each_optimizer
def test_a_copy_is_fused_and_on_its_own(kind, duplicate):
    original = make(kind)
    StepLR(original, 1)
    adopt(original)
    train(original)
    copied = duplicate(original)
    assert type(copied) is type(original)
    assert train(copied) == {"cpu"}
    train(original)
    assert_alike(copied, original)


@pytest.mark.parametrize("saver", [0, 1])
@each_optimizer
def test_checkpoints_load_both_ways(kind, saver):
    pair = make(kind), make(kind)
    adopt(pair[0])
    train(pair[saver])
    pair[1 - saver].load_state_dict(copy.deepcopy(pair[saver].state_dict()))
    parameters(pair[1 - saver])[0].data.copy_(parameters(pair[saver])[0])
    assert [train(optimizer) for optimizer in pair] == [{"cpu"}, set()]
    assert_alike(*pair)


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=str)
@each_optimizer
def test_a_grad_scaler_skips_the_same_steps(kind, options):
    ours, stock = make(kind, **options), make(kind, **options)
    adopt(ours)
    for optimizer in (ours, stock):
        scaler = torch.amp.GradScaler("cpu", init_scale=8)
        for overflows in (False, True, False):
            backward(optimizer, scaler.scale)
            if overflows:
                parameters(optimizer)[0].grad[0, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 4
    assert_alike(ours, stock)


@pytest.mark.parametrize("scaled", [False, True])
def test_the_optimizer_inside_accelerates_wrapper_is_adopted(scaled):
    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator(cpu=True)
    scaler = torch.amp.GradScaler("cpu", enabled=False) if scaled else None
    ours = accelerate.optimizer.AcceleratedOptimizer(make(torch.optim.AdamW), scaler=scaler)
    stock = make(torch.optim.AdamW)
    assert train(ours) == train(stock)
    assert adopt(ours)
    assert (train(ours), train(stock)) == ({"cpu"}, set())
    assert_alike(ours, stock)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_distributed_tensors_take_pytorchs_step(kind):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        ours, stock = make(kind), make(kind)
        local = parameters(ours)[0].detach()
        sharded = DTensor.from_local(local, init_device_mesh("cpu", (1,)), [Shard(0)])
        ours.param_groups[0]["params"] = [torch.nn.Parameter(sharded)]
        adopt(ours)
        assert train(ours) == {"torch"}
    finally:
        torch.distributed.destroy_process_group()
    train(stock)
    torch.testing.assert_close(local, parameters(stock)[0].detach())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("kind", "name"), [(torch.optim.SGD, "sgd"), (Named, "adam")])
def test_the_profiler_names_the_step(kind, name):
    optimizer = make(kind)
    adopt(optimizer)
    with torch.profiler.profile() as profile:
        train(optimizer)
    names = [event.name for event in profile.events()]
    assert names.count(f"xpufuse::{name}_step") == 3
    assert names.count(f"Optimizer.step#{kind.__name__}.step") == 3


def test_a_subclass_keeps_its_own_zero_grad():
    class Zeroing(torch.optim.SGD):
        def zero_grad(self):
            super().zero_grad(set_to_none=False)

    optimizer = make(Zeroing)
    assert adopt(optimizer)
    assert train(optimizer) == {"cpu"}
    optimizer.zero_grad()
    assert not parameters(optimizer)[0].grad.any()


def test_hooks_for_all_optimizers_run_and_may_replace_the_closure():
    optimizer = make(torch.optim.Adam)
    adopt(optimizer)
    with register_optimizer_step_pre_hook(lambda _, args, __: (args, {"closure": lambda: 7})):
        assert optimizer.step() == 7
    assert optimizer.step() is None
