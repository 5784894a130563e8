"""A graph would replay Adam's bias correction of one step for ever, so PyTorch refuses that."""

from types import SimpleNamespace

import pytest
import torch

import xpufuse
from xpufuse.optim import in_backward
from xpufuse.optim.adam import AdamRule
from xpufuse.optim.early_steps import TRIAL_STEPS

pytestmark = pytest.mark.usefixtures("cpu")


@pytest.fixture(params=["cuda", "xpu", "mtia"])
def stream(request, monkeypatch):
    """Of an accelerator that only says whether it is capturing."""
    stream = SimpleNamespace(capturing=False)
    module = getattr(torch, request.param)
    monkeypatch.setattr(torch, "get_device_module", lambda *_: module)
    monkeypatch.setattr(module, "is_initialized", lambda: True)
    monkeypatch.setattr(
        module, "is_current_stream_capturing", lambda: stream.capturing, raising=False
    )
    return stream


def parameter_with_gradient(**options):
    parameter = torch.ones(4, 6, requires_grad=True, **options)
    parameter.grad = torch.ones_like(parameter)
    return parameter


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize(
    ("dtype", "fused"),
    [(torch.float32, None), (torch.float32, True), (torch.float64, None)],
    ids=["kernel", "fused", "reference"],
)
def test_adam_is_refused_and_changes_nothing(stream, name, dtype, fused):
    parameter = parameter_with_gradient(dtype=dtype)
    optimizer = getattr(xpufuse.optim, name)([parameter], fused=fused)
    optimizer.step()
    before = parameter.detach().clone()
    stream.capturing = True
    with pytest.raises(RuntimeError, match="needs capturable=True"):
        optimizer.step()
    assert torch.equal(parameter, before)
    assert optimizer.state[parameter]["step"] == 1


def test_every_group_must_be_capturable(stream):
    groups = [
        {"params": [parameter_with_gradient()], "capturable": capturable}
        for capturable in (True, False)
    ]
    optimizer = xpufuse.optim.Adam(groups)
    stream.capturing = True
    with pytest.raises(RuntimeError, match="needs capturable=True"):
        optimizer.step()
    assert not optimizer.state


def test_a_step_in_backward_is_refused(stream):
    model = torch.nn.Linear(6, 4)
    optimizer = xpufuse.optim.Adam(model.parameters())
    in_backward.enable(model, optimizer)
    for _ in range(TRIAL_STEPS):
        model(torch.ones(2, 6)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    stream.capturing = True
    with pytest.raises(RuntimeError, match="needs capturable=True"):
        model(torch.ones(2, 6)).sum().backward()
    assert optimizer.state[model.weight]["step"] == TRIAL_STEPS


@pytest.mark.parametrize("capturable_from_the_start", [True, False])
def test_only_a_count_on_the_device_is_captured(stream, capturable_from_the_start):
    parameter = parameter_with_gradient(device="meta")
    optimizer = xpufuse.optim.Adam([parameter], capturable=capturable_from_the_start)
    (group,) = optimizer.param_groups
    optimizer.state[parameter] = AdamRule(optimizer, group).first_state(parameter, {})
    group["capturable"] = stream.capturing = True
    if capturable_from_the_start:
        AdamRule(optimizer, group)
        assert optimizer.state[parameter]["step"].is_meta
    else:
        with pytest.raises(RuntimeError, match="would replay one step number"):
            optimizer.step()


def test_sgd_counts_nothing_and_is_let_through(stream):
    parameter = parameter_with_gradient()
    stream.capturing = True
    xpufuse.optim.SGD([parameter], lr=0.5).step()
    assert parameter.eq(0.5).all()
