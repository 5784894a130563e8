"""Products with quantized weights, whose codes and scales a recording reads where they lie."""

import weakref
from functools import partial

import pytest
import torch
from comparing import DEVICE, Net, Subject, assert_replayed, compare, counting
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import ROWS, batch, step, train, warm_up

from xpufuse.llm.quantizers import quantize

WIDTH = 128
inputs = partial(batch, ROWS, WIDTH)


def quantized(kind):
    return nn.Parameter(quantize(batch(WIDTH, WIDTH) / 8, kind), requires_grad=False)


def _forward(net, x):
    hidden = (net.first(x) + net.up(net.down(x)) * 0.5).tanh()
    return net.last(net.norm(hidden)).sin() + net.first(hidden)


def _build():
    layers = {name: nn.Linear(WIDTH, WIDTH) for name in ("first", "last")}
    adapter = {"down": nn.Linear(WIDTH, 8, bias=False), "up": nn.Linear(8, WIDTH, bias=False)}
    net = Net(_forward, norm=nn.LayerNorm(WIDTH), **layers, **adapter).to(DEVICE)
    net.first.weight, net.last.weight = quantized("nf4"), quantized("int8")
    return net


QLORA = Subject(_build)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_training(is_checkpointed):
    if is_checkpointed and torch.__version__ < "2.8":
        pytest.skip("nothing is replayed under a checkpoint")

    def script(model):
        if is_checkpointed:
            model.forward = partial(checkpoint, model.forward, use_reentrant=False)
        return train(model, inputs)

    counts = compare(QLORA, script)
    assert_replayed(counts)
    assert counts["recordings"] == 2 + is_checkpointed


def test_a_weight_that_is_overwritten_or_replaced():
    def script(model):
        yield from warm_up(model, inputs)
        model.first.weight.copy_(quantized("nf4"))
        yield step(model, inputs())
        for kind in ("nf4", "int4"):
            model.first.weight = quantized(kind)
            yield from warm_up(model, inputs)

    assert compare(QLORA, script)["forward"] == 2 + 1 + 2 + 2


def test_the_recordings_do_not_hold_the_weights():
    model = QLORA.optimized(is_kept=False)
    with counting() as counts:
        list(warm_up(model, inputs))
    codes = weakref.ref(model.last.weight.codes.untyped_storage())
    del model
    assert counts["backward"]
    assert codes() is None
