import copy
import inspect
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import xpufuse
from xpufuse import ipex


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def kernels_of(model, x):
    with xpufuse.record() as calls, torch.no_grad():
        model(x)
    return {call.operator for call in calls if call.implementation != "reference"}


def test_the_signature_is_that_of_ipex():
    parameters = inspect.signature(ipex.optimize).parameters
    assert " ".join(parameters) == (
        "model dtype optimizer level inplace conv_bn_folding linear_bn_folding weights_prepack "
        "replace_dropout_with_identity optimize_lstm split_master_weight_for_bf16 "
        "fuse_update_step auto_kernel_selection sample_input graph_mode concat_linear"
    )
    defaults = [each.default for each in parameters.values()]
    assert defaults[1:] == [None, None, "O1", False, *[None] * 11]


def test_mistakes_are_named_and_change_nothing(net):
    with pytest.raises(AssertionError, match="training mode, so pass optimizer="):
        ipex.optimize(net, inplace=True)
    with pytest.raises(RuntimeError, match="second argument is dtype, but that is a SGD"):
        ipex.optimize(net, sgd(net), inplace=True)
    with pytest.raises(AssertionError, match="eval mode, so pass no optimizer"):
        ipex.optimize(net.eval(), optimizer=sgd(net), inplace=True)
    with pytest.raises(RuntimeError, match="level is 'O2'"):
        ipex.optimize(net, torch.bfloat16, level="O2", inplace=True)
    assert "forward" not in vars(net)
    assert net.conv.weight.dtype == torch.float32


def test_the_originals_stay_as_they_were(net, images):
    optimizer, before = sgd(net), copy.deepcopy(net.state_dict())
    model, stepper = ipex.optimize(net, optimizer=optimizer)
    model(images).sum().backward()
    stepper.step()
    assert not torch.equal(model.head.weight, net.head.weight)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert type(optimizer) is torch.optim.SGD
    assert not optimizer.state
    assert not kernels_of(net, images)


def test_inplace_returns_the_same_objects(net):
    optimizer = sgd(net)
    model, stepper = ipex.optimize(net, optimizer=optimizer, inplace=True)
    assert model is net
    assert stepper is optimizer


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    kind=st.sampled_from([torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop]),
    order=st.permutations(range(4)),
    split=st.integers(1, 2),
    steps=st.integers(0, 2),
)
def test_the_copied_optimizer_carries_on(kind, order, split, steps):
    def step(model, optimizer):
        for parameter in model.parameters():
            parameter.grad = parameter.detach().cos()
        optimizer.step()

    stock = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2))
    # One parameter is in no group, and must not move.
    chosen = [list(stock.parameters())[index] for index in order[:3]]
    optimizer = kind([{"params": chosen[:split], "lr": 0.3}, {"params": chosen[split:]}], lr=0.1)
    for _ in range(steps):
        step(stock, optimizer)
    model, stepper = ipex.optimize(stock, optimizer=optimizer)
    step(stock, optimizer)
    step(model, stepper)
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    torch.testing.assert_close(stepper.state_dict()["state"], optimizer.state_dict()["state"])


def test_a_parameter_outside_the_model_goes_on_learning(net):
    temperature = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([*net.parameters(), temperature], lr=0.5)
    _, stepper = ipex.optimize(net, optimizer=optimizer)
    temperature.grad = torch.ones(1)
    stepper.step()
    assert temperature.item() == 0.5


def test_an_optimizer_with_attributes_of_its_own_is_copied_whole():
    stock = nn.Linear(2, 1)
    model, stepper = ipex.optimize(stock, None, torch.optim.LBFGS(stock.parameters()), "O0")

    def closure():
        stepper.zero_grad()
        loss = (model(torch.ones(2)) - 5).square().sum()
        loss.backward()
        return loss

    stepper.step(closure)
    assert closure() < 1e-6


@pytest.mark.filterwarnings("error:.*scheduler")
@pytest.mark.parametrize("library", [torch.optim, xpufuse.optim])
def test_a_scheduler_that_would_be_left_behind_is_pointed_out(net, library):
    optimizer = library.SGD(net.parameters())
    ipex.optimize(net, optimizer=optimizer)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.warns(UserWarning, match="make the scheduler afterwards"):
        ipex.optimize(net, optimizer=optimizer)


@pytest.mark.parametrize(
    ("options", "fused"),
    [
        ({}, True),
        ({"fuse_update_step": False}, False),
        ({"level": "O0"}, False),
        ({"level": "O0", "fuse_update_step": True}, True),
    ],
)
def test_fuse_update_step(net, options, fused):
    model, stepper = ipex.optimize(net, optimizer=sgd(net), **options)
    model.head.weight.grad = torch.ones(4, 32)
    with xpufuse.record() as calls:
        stepper.step()
    assert [call.operator for call in calls] == ["sgd"] * fused


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({}, "conv2d + batch_norm + relu"),
        ({"conv_bn_folding": False}, "batch_norm + relu"),
        ({"linear_bn_folding": False}, "batch_norm + relu"),
        ({"level": "O0", "graph_mode": True}, "batch_norm + relu"),
        ({"level": "O0", "conv_bn_folding": True}, "conv2d + batch_norm + relu"),
    ],
)
@torch.no_grad()
def test_the_level_and_the_switches_choose_what_is_fused(net, images, options, pattern):
    model = ipex.optimize(net.eval(), **options)
    assert {"conv2d", "linear"} <= kernels_of(model, images)
    assert pattern in [entry.pattern for entry in xpufuse.explain(model, images).fused]
    torch.testing.assert_close(model(images), net(images))


@torch.no_grad()
def test_linear_bn_folding():
    stock, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).eval(), torch.randn(4, 8)
    stock[1].running_mean.normal_()
    model = ipex.optimize(stock, level="O0", linear_bn_folding=True)
    assert [entry.pattern for entry in xpufuse.explain(model, x).fused] == ["linear + batch_norm"]
    torch.testing.assert_close(model(x), stock(x))


def test_level_o0_leaves_the_model_to_pytorch(net, images):
    model = ipex.optimize(net.eval(), level="O0")
    assert not kernels_of(model, images)
    assert type(model.dropout) is nn.Dropout


def test_replace_dropout_with_identity(net):
    dropout = ipex.optimize(net.eval()).dropout
    assert (type(dropout), dropout.p, dropout.training) == (nn.Identity, 0.25, False)
    assert type(ipex.optimize(net, replace_dropout_with_identity=False).dropout) is nn.Dropout
    assert type(ipex.optimize(net.train(), optimizer=sgd(net))[0].dropout) is nn.Dropout


@pytest.mark.parametrize("pack", [lambda x: x, lambda x: (x,), lambda x: {"x": x}])
def test_a_sample_input_is_captured_at_once(net, images, pack):
    with xpufuse.record() as calls:
        ipex.optimize(net.eval(), sample_input=pack(images))
    assert "conv2d" in {call.operator for call in calls}


def test_a_sample_input_does_not_train_the_norms(net, images):
    model, _ = ipex.optimize(net, optimizer=sgd(net), sample_input=images)
    torch.testing.assert_close(model.state_dict(), net.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dtype_halves_an_eval_models_weights_but_not_its_checkpoint(dtype):
    stock = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 4)).eval()
    model = pickle.loads(pickle.dumps(ipex.optimize(stock, dtype)))
    assert {model[0].weight.dtype, model[2].bias.dtype} == {dtype}
    assert model[1].weight.dtype == stock[0].weight.dtype == torch.float32
    saved = nn.ModuleDict({"inner": model}).state_dict()
    assert list(saved) == [f"inner.{name}" for name in stock.state_dict()]
    torch.testing.assert_close(saved["inner.0.weight"], stock[0].weight.to(dtype).float())


def test_dtype_keeps_ties_and_spares_what_a_norm_shares():
    stock = nn.Sequential(nn.Embedding(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)).eval()
    stock[2].weight, stock[2].bias = stock[0].weight, stock[1].bias
    model = ipex.optimize(stock, torch.bfloat16)
    assert model[2].weight is model[0].weight
    assert (model[2].weight.dtype, model[2].bias.dtype) == (torch.bfloat16, torch.float32)
    saved = model.state_dict()
    assert saved["0.weight"].data_ptr() == saved["2.weight"].data_ptr()
