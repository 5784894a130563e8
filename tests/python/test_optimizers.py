"""What the optimizers share with torch.optim's beyond the values, which conformance judges."""

import copy
import pickle

import pytest
import torch

import xpufuse

pytestmark = pytest.mark.usefixtures("cpu")
each_optimizer = pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW"])


def make(library, name, dtype=torch.float32, **options):
    values = torch.linspace(-1, 1, 24).reshape(4, 6).to(dtype)
    parameter = torch.nn.Parameter(values)
    parameter.grad = values.cos()
    if name == "SGD":
        options["momentum"] = 0.9
    return parameter, getattr(library, name)([parameter], lr=0.1, **options)


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": True}], ids=str)
@each_optimizer
def test_the_checkpoint_is_pytorchs(name, options):
    checkpoints = []
    for library in (xpufuse.optim, torch.optim):
        optimizer = make(library, name, **options)[1]
        optimizer.step()
        optimizer.step()
        checkpoints.append(optimizer.state_dict())
    ours, theirs = checkpoints
    assert ours["param_groups"] == theirs["param_groups"]
    torch.testing.assert_close(ours["state"], theirs["state"])


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
@each_optimizer
def test_other_dtypes_take_pytorchs_step(name, dtype):
    (ours, fused), (theirs, stock) = (
        make(xpufuse.optim, name, dtype),
        make(torch.optim, name, dtype),
    )
    with xpufuse.record() as calls:
        for optimizer in (fused, stock) * 2:
            optimizer.step()
    assert [call.backend for call in calls] == ["torch"] * 2
    assert torch.equal(ours, theirs)


@each_optimizer
def test_hooks_run_once(name):
    make(torch.optim, name)
    optimizer, seen = make(xpufuse.optim, name)[1], []
    optimizer.register_step_pre_hook(lambda *_: seen.append("before"))
    optimizer.register_step_post_hook(lambda *_: seen.append("after"))
    optimizer.step()
    assert seen == ["before", "after"]


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))]
)
@each_optimizer
def test_a_copy_goes_on_alike(name, duplicate):
    parameter, optimizer = make(xpufuse.optim, name)
    optimizer.step()
    twin, copied = duplicate((parameter, optimizer))
    twin.grad = parameter.grad
    optimizer.step()
    assert not torch.equal(twin, parameter)
    copied.step()
    assert torch.equal(twin, parameter)


@each_optimizer
def test_autograd_notices_a_step_between_the_passes(name):
    parameter, optimizer = make(xpufuse.optim, name)
    loss = parameter.square().sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("wrong", "message"), [(torch.ones(3), r"\[3\]"), (torch.ones(4, 6, device="meta"), "on meta")]
)
@pytest.mark.parametrize(("name", "key"), [("SGD", "momentum_buffer"), ("Adam", "exp_avg_sq")])
def test_state_that_does_not_fit_is_refused_before_any_write(name, key, wrong, message):
    parameter, optimizer = make(xpufuse.optim, name)
    optimizer.step()
    before = parameter.clone()
    optimizer.state[parameter][key] = wrong
    with pytest.raises(xpufuse.ArgumentError, match=f"{key} is .*{message}"):
        optimizer.step()
    assert torch.equal(parameter, before)


def test_adam_refuses_a_sparse_gradient():
    parameter, optimizer = make(xpufuse.optim, "Adam")
    parameter.grad = parameter.grad.to_sparse()
    with pytest.raises(RuntimeError, match="SparseAdam"):
        optimizer.step()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "foreach"), [("SGD", None), ("AdamW", True)])
def test_a_compiled_step_is_pytorchs(name, foreach):
    ours, fused = make(xpufuse.optim, name, foreach=foreach)
    theirs, stock = make(torch.optim, name)
    compiled = torch.compile(lambda: fused.step(), backend="aot_eager", fullgraph=True)
    for _ in range(2):
        compiled()
        stock.step()
    torch.testing.assert_close(ours, theirs)
