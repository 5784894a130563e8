"""A norm with an activation keeps its bias in its statistics, and makes no copy of it."""

import pytest
import torch
import torch.nn.functional as F

import xpufuse
from xpufuse import functional

NORMS = {
    "batch_norm": lambda space, x, w, b, **k: space.batch_norm(x, None, None, w, b, True, **k),
    "group_norm": lambda space, x, w, b, **k: space.group_norm(x, 3, w, b, **k),
}


def two_derivatives(out, leaves):
    first = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
    return *first, *torch.autograd.grad(sum(each.square().sum() for each in first), leaves)


@pytest.mark.parametrize("name", NORMS)
def test_two_derivatives_after_the_bias_is_overwritten(name):
    generator = torch.Generator().manual_seed(0)
    shapes = (3, 6, 5), (6,), (6,)
    leaves = [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]
    wide = [each.detach().double().requires_grad_() for each in leaves]
    with xpufuse.force_kernels(), torch.profiler.profile() as profile:
        out = NORMS[name](functional, *leaves, activation="silu")
    names = {event.name for event in profile.events()}
    assert f"xpufuse::{name}" in names and "aten::copy_" not in names

    leaves[2].detach().fill_(torch.nan)
    expected = two_derivatives(F.silu(NORMS[name](F, *wide)), wide)
    for found, exact in zip(two_derivatives(out, leaves), expected, strict=True):
        assert (found - exact).norm() < 1e-5 * exact.norm()
