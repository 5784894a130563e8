"""A replay never freezes Python that would have done something else at a later token."""

import contextvars
import copy
import itertools
import random
import sys
import threading
import time
import types

import numpy as np
import pytest
import torch
from tiny_models import objections
from torch import nn

import xpufuse
from xpufuse import llm

SCALE = 1.0
VARIABLE = contextvars.ContextVar("scale", default=1.0)
world = types.SimpleNamespace()


class Block(nn.Module):
    gain, calls = 1.0, 0

    def __init__(self, body):
        super().__init__()
        self.body, self.layer = body, nn.Linear(8, 8)
        self.nested, self.flags = ({"scale": 1.0},), set()

    def forward(self, x):
        return self.body(self, self.layer(x))


def _reset():
    random.seed(0)
    np.random.seed(0)
    vars(world).update(scale=1.0, log=[], count=itertools.count(), array=np.ones(1))
    vars(world).update(local=threading.local(), generator=np.random.default_rng(0))
    Block.calls = 0


def _assigns_a_global(_, y):
    global SCALE
    SCALE = SCALE + 1
    return y * SCALE


def _counts_in_its_class(block, y):
    type(block).calls += 1
    return y * block.calls


def _recovers(_, y):
    try:
        return torch.linalg.cholesky(torch.diag_embed(y.sum(-1))) + y
    except torch.linalg.LinAlgError:
        return -y


def _closure():
    scale = 1.0

    def change(_, value):
        nonlocal scale
        scale = value

    return lambda _, y: y * scale, change


def _setting(owner, name):
    return lambda _, value: setattr(owner(), name, value)


# The block's body, and what the caller changes between tokens.
WATCHED = {
    "global": (lambda _, y: y * SCALE, _setting(lambda: sys.modules[__name__], "SCALE")),
    "global's attribute": (lambda _, y: y * world.scale, _setting(lambda: world, "scale")),
    "class attribute": (lambda block, y: y * block.gain, _setting(lambda: Block, "gain")),
    "closure": _closure(),
    "context variable": (lambda _, y: y * VARIABLE.get(), lambda _, value: VARIABLE.set(value)),
    "dict in a tuple": (
        lambda block, y: y * block.nested[0]["scale"],
        lambda block, value: block.nested[0].update(scale=value),
    ),
    "set": (lambda block, y: y * len(block.flags), lambda block, value: block.flags.add(value)),
    "torch's draws": (lambda _, y: y + torch.rand_like(y) + torch.randn(8), None),
    "dropout": (lambda _, y: nn.functional.dropout(y.relu(), 0.5) + y, None),
    "attention's dropout": (
        lambda _, y: nn.functional.scaled_dot_product_attention(*[y[None]] * 3, dropout_p=0.5)[0],
        None,
    ),
    "default dtype": (
        lambda _, y: nn.functional.silu(y + torch.full((8,), 0.1)),
        lambda _, value: torch.set_default_dtype(torch.float32 if value % 2 else torch.bfloat16),
    ),
}
REFUSED = {
    "random": (lambda _, y: y * random.sample(range(8), 1)[0], None),
    "numpy's draws": (lambda _, y: y * np.random.rand(), None),
    "numpy's generator": (lambda _, y: y * world.generator.random(), None),
    "iterator": (lambda _, y: y * next(world.count), None),
    "clock": (lambda _, y: y * (time.monotonic() > 0), None),
    "log": (lambda _, y: world.log.append(y) or y * len(world.log), None),
    "print": (lambda _, y: print("token") or y, None),
    "assigned global": (_assigns_a_global, None),
    "assigned class attribute": (_counts_in_its_class, None),
    "handler": (_recovers, None),
    "array": (lambda _, y: y * float(world.array[0]), lambda _, value: world.array.fill(value)),
    "thread's own": (lambda _, y: y * world.local.gain, _setting(lambda: world.local, "gain")),
}


@pytest.mark.parametrize("name", WATCHED | REFUSED)
@torch.no_grad()
def test_python_has_its_effect_at_every_token(name, recordings, monkeypatch, capsys):
    body, change = (WATCHED | REFUSED)[name]
    stock = nn.ModuleList([Block(body)]).eval()
    model, tokens, results = llm.optimize(copy.deepcopy(stock)), torch.randn(9, 1, 1, 8), []
    for (block,) in (stock, model):
        _reset()
        monkeypatch.setitem(globals(), "SCALE", 1.0)
        torch.manual_seed(1)
        outs = []
        for index, x in enumerate(tokens):
            if change and index % 3 == 0:
                change(block, index + 1.0)
            outs.append(block(x))
        results.append((outs, capsys.readouterr().out))
    torch.testing.assert_close(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]
    assert sum(recordings.values()) == (len(tokens) if name in WATCHED else 0)
    assert bool(objections(model)) == (name in REFUSED)


@torch.no_grad()
def test_a_global_that_changes_at_every_token_is_recorded_ever_more_seldom(recordings):
    (block,) = llm.optimize(nn.ModuleList([Block(lambda _, y: y * world.scale)]).eval())
    x = torch.ones(1, 1, 8)
    for world.scale in range(31):
        torch.testing.assert_close(block(x), block.layer(x) * world.scale)
    assert len(recordings) == 5


@torch.no_grad()
def test_a_function_mode_sees_every_token():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, _, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return result * 2 if func is nn.functional.linear else result

    (block,) = llm.optimize(nn.ModuleList([Block(lambda _, y: y)]).eval())
    x = torch.ones(1, 1, 8)
    plain = block(x)
    with Doubling():
        doubled = block(x)
    torch.testing.assert_close(doubled, plain * 2)


@torch.no_grad()
def test_autocast_and_forced_kernels_have_recordings_of_their_own(recordings):
    (block,) = llm.optimize(nn.ModuleList([Block(lambda _, y: y)]).eval())
    x = torch.ones(8, 1, 8)
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float32):
        with torch.autocast("cpu", dtype) if dtype != torch.float32 else torch.device("cpu"):
            torch.testing.assert_close(block(x), block.layer(x))
    with xpufuse.force_kernels():
        block(x)
    assert list(recordings.values()) == [2, 1, 1, 1]
