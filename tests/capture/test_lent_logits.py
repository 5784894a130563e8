"""Outside a graph, cross-entropy copies a cast of the logits only if something can reach it."""

import pytest
import torch
import torch.nn.functional as F
from judging import DEVICE, kernels_of

import xpufuse
from xpufuse.capture.losses.head import Head
from xpufuse.runtime.torch_internals import holders_of

counts_holders = pytest.mark.skipif(holders_of(torch.ones(1)) is None, reason="an older PyTorch")


def loss_of(wide, labels):
    return F.cross_entropy(wide.view(-1, 40), labels)


def dropped(wide, labels):
    return loss_of(wide, labels), None


def returned(wide, labels):
    return loss_of(wide, labels), wide


def written_after(wide, labels):
    loss = loss_of(wide, labels)
    wide.data.zero_()
    return loss, None


def written_as_out(wide, labels):
    dtype = wide.dtype
    loss = loss_of(wide, labels)
    with torch.no_grad():
        torch.neg(torch.ones(3, 5, 40, dtype=dtype, device=DEVICE), out=wide)
    return loss, None


def written_through_an_alias(wide, labels):
    alias = wide.detach()
    loss = loss_of(wide, labels)
    alias.zero_()
    return loss, None


def differentiated_inside(wide, labels):
    loss = loss_of(wide, labels)
    (grad,) = torch.autograd.grad(loss, wide, create_graph=True)
    return loss + grad.square().sum(), wide


def used_twice(wide, labels):
    return loss_of(wide, labels) + loss_of(wide, labels.flip(0)), wide


USES = (
    *(dropped, returned, written_after, written_as_out),
    *(written_through_an_alias, differentiated_inside, used_twice),
)


def run(use, x, labels):
    head = Head(torch.nn.Identity(), keep_logits=True)
    return head.watch(lambda: use(head.logits(x, x.clone).float(), labels))


@pytest.fixture
def problem():
    x = torch.randn(3, 5, 40, device=DEVICE).half().requires_grad_()
    return x, torch.randint(40, (15,), device=DEVICE)


@pytest.mark.parametrize("use", USES)
def test_the_gradient_is_stocks_after_any_write(use, problem):
    x, labels = problem
    exact = x.detach().double().requires_grad_()
    (expected,) = torch.autograd.grad(use(exact.clone(), labels)[0], exact)
    with xpufuse.record() as calls:
        loss, wide = run(use, x, labels)
    assert "cross_entropy" in kernels_of(calls)
    if wide is not None:
        assert type(wide) is torch.Tensor
        wide.detach().zero_()
    for retain_graph in (True, False):
        (found,) = torch.autograd.grad(loss, x, retain_graph=retain_graph)
        torch.testing.assert_close(found, expected.half())
    assert wide is None or not wide.any()


@counts_holders
def test_a_write_that_nothing_saw_is_an_error(problem):
    def use(wide, labels):
        loss = loss_of(wide, labels)
        with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
            wide.zero_()
        return loss, None

    with pytest.raises(RuntimeError, match="logits were overwritten"):
        run(use, *problem)[0].backward()


@counts_holders
def test_a_cast_that_is_dropped_is_not_copied(problem):
    addresses = []

    def use(wide, labels):
        addresses.append(wide.data_ptr())
        return dropped(wide, labels)

    loss, _ = run(use, *problem)
    assert [loss.grad_fn.saved_tensors[0].data_ptr()] == addresses
