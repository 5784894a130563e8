"""Each recipe trains as it does without its one line, and nearly all of its products are ours."""

import re

import hub
import pytest
import torch
import torchvision
from pages import RECIPES, tokens_of
from torch.optim.optimizer import register_optimizer_step_post_hook

import xpufuse
from xpufuse.testing import captured_flops

# Enough to be captured block by block, as the real models are.
DEPTH = 6
THE_LINE = re.compile(r"^xpufuse\.optimize\(.*\)$", re.MULTILINE)


def recipes():
    for token in tokens_of(RECIPES):
        if token.type == "heading_open":
            title = None
        elif token.type == "inline":
            title = title or token.content
        elif token.type == "fence":
            yield pytest.param(token.content, id=title)


def small_resnet(**options):
    model = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, **options)
    model.layer3 = model.layer4 = torch.nn.Identity()
    model.fc = torch.nn.Linear(128, model.fc.out_features)
    return model


def trained(code):
    """Each step's loss, and the first step's gradients as one vector."""
    losses, gradients, backward = [], [], torch.Tensor.backward

    def noting_loss(loss, *args, **kwargs):
        losses.append(loss.detach())
        backward(loss, *args, **kwargs)

    def note_gradients(optimizer, *_):
        found = [each.grad for group in optimizer.param_groups for each in group["params"]]
        if found := [each.flatten() for each in found if each is not None]:
            gradients.append(torch.cat(found))

    torch.manual_seed(0)
    with pytest.MonkeyPatch.context() as patch, register_optimizer_step_post_hook(note_gradients):
        patch.setattr(torch.Tensor, "backward", noting_loss)
        exec(code, {"__name__": "recipe"})
    return torch.stack(losses), gradients[0]


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.6", reason="TRL and Dynamo need more")
@pytest.mark.filterwarnings("error::xpufuse.FallbackWarning")
@pytest.mark.parametrize("code", [*recipes()])
def test_a_recipe(code, offline, monkeypatch):
    monkeypatch.setattr(torchvision.models, "resnet18", small_resnet)
    hub.save_those_named_in(code, DEPTH)
    stock, count = THE_LINE.subn("", code)
    assert count == 1
    expected_losses, expected_gradient = trained(stock)
    with xpufuse.force_kernels(), captured_flops() as flops:
        losses, gradient = trained(code)
    assert flops.share >= 0.9
    assert len(losses) == 2
    torch.testing.assert_close(losses, expected_losses, rtol=1e-4, atol=1e-5)
    assert (gradient - expected_gradient).norm() < 1e-4 * expected_gradient.norm()
