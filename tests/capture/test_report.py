"""report() and the warning, after real training steps."""

import copy
import random
import threading
import warnings
import weakref
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import xpufuse
from xpufuse.capture import backend, capture, idle_regions
from xpufuse.capture.reports import ledger, tally
from xpufuse.runtime.collector import paused_collector
from xpufuse.testing import captured_flops

WIDTH = 16


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))


class Stack(nn.Module):
    """`finish` is code around the blocks."""

    def __init__(self, finish=lambda self, x: self.head(x), call=lambda block, x: block(x)):
        super().__init__()
        self.blocks = nn.ModuleList(mlp() for _ in range(12))
        self.head, self.finish, self.call = nn.Linear(WIDTH, 2048), finish, call

    def forward(self, x):
        for block in self.blocks:
            x = self.call(block, x)
        return self.finish(self, x)


class Hazard(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.weight = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.eye(WIDTH))

    def forward(self, x):
        for _ in range(3):
            x = F.linear(x * random.random(), self.weight)
        return self.small(x)


def train(model, steps=3, call=None, dtype=torch.float32):
    """Returns the warnings."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(steps):
            (call or model)(torch.randn(8, WIDTH, dtype=dtype, requires_grad=True)).sum().backward()
    return [str(each.message) for each in seen if each.category is xpufuse.FallbackWarning]


@contextmanager
def global_hook():
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        yield


def test_a_model_that_is_not_optimized_or_not_called(capsys):
    model = mlp()
    assert not xpufuse.report(model).is_optimized
    assert "Sequential is not optimized" in capsys.readouterr().out
    report = xpufuse.report(xpufuse.optimize(model))
    assert (report.is_optimized, report.was_called, report.captured_share) == (True, False, None)
    assert "no call has reached it" in capsys.readouterr().out
    assert not xpufuse.report(xpufuse.restore(model)).is_optimized
    assert train(model) == []
    with pytest.raises(xpufuse.ArgumentError, match="report: model is a str"):
        xpufuse.report("model")


def test_all_is_well(capsys):
    model = Stack()
    _, optimizer = xpufuse.optimize(model, torch.optim.AdamW(model.parameters()))
    assert train(model) == []
    wrapper = nn.ModuleDict({"inner": model})
    xpufuse.explain(model, torch.randn(8, WIDTH))  # Its call is not a real one.
    report = xpufuse.report(wrapper)
    assert (report.captured_share, report.has_fused_step) == (1, True)
    assert [(x.kind, len(x.names), x.captured, x.unchanged) for x in report.regions] == [
        ("Stack", 1, 0, {tally.STACK: 3}),
        ("Sequential", 12, 36, {}),
        ("Linear", 1, 3, {}),
    ]
    assert report.fused == {"linear + gelu": 36}
    assert report.operators.total() == 25
    assert all(name == "linear" and ran.endswith("on cpu") for name, ran in report.operators)
    assert report.uncaptured_layers == report.unreached_layers == []
    printed = capsys.readouterr().out
    assert all(each in printed for each in ("100% of", "12 × Sequential", "AdamW's step is fused"))
    optimizer.param_groups[0]["differentiable"] = True
    assert xpufuse.report(model).has_fused_step is False


def test_a_small_model_goes_idle_without_a_warning():
    model = mlp()
    with xpufuse.force_kernels(False):
        _, _optimizer = xpufuse.optimize(model, torch.optim.Adagrad(model.parameters()))
        assert train(model, 2 * idle_regions.FIRST_VERDICT) == []
    report = xpufuse.report(model)
    assert (report.captured_share, report.has_fused_step) == (0.5, False)
    assert report.regions[0].unchanged == {tally.IDLE: idle_regions.FIRST_VERDICT}
    assert all("too small" in ran_in for _, ran_in in report.operators)
    assert report.uncaptured_layers == ["0", "2"]


def functions_of(model):
    return lambda x: F.linear(F.linear(x, model[0].weight), model[2].weight)


TROUBLES = {
    "global module hook": (mlp, global_hook),
    "dispatch mode": (mlp, lambda: FlopCounterMode(display=False)),
    "random number .*test_report.py:": (Hazard, nullcontext),
    "code around its submodules": (
        lambda: Stack(lambda self, x: F.linear(x, self.head.weight)),
        nullcontext,
    ),
}


@pytest.mark.parametrize("reason", TROUBLES)
def test_one_warning_gives_the_reason(reason):
    make, context = TROUBLES[reason]
    model = xpufuse.optimize(make())
    with context():
        with pytest.warns(xpufuse.FallbackWarning, match=f"{reason}.*xpufuse.report") as seen:
            for _ in range(4):
                model(torch.randn(8, WIDTH)).sum().backward()
        assert [each.category for each in seen].count(xpufuse.FallbackWarning) == 1
        assert train(model.eval()) == []
        with captured_flops() as flops:
            model(torch.randn(8, WIDTH))
    assert xpufuse.report(model).captured_share == pytest.approx(flops.share)
    assert flops.share < 0.5


def test_float64_warns():
    (message,) = train(xpufuse.optimize(mlp().double()), dtype=torch.float64)
    assert "float64" in message


@pytest.mark.parametrize("calls_a_layer", [False, True])
def test_weights_that_train_without_a_call_warn(calls_a_layer):
    model = xpufuse.optimize(nn.ModuleList([mlp(), nn.Linear(WIDTH, 2)]))
    last = model[1] if calls_a_layer else nn.Identity()
    (message,) = train(model, call=lambda x: last(functions_of(model[0])(x)))
    assert "no call that we can capture reaches most of it" in message
    assert xpufuse.report(model).unreached_layers[:2] == ["0.0", "0.2"]


def test_a_failed_capture_is_the_one_warning(monkeypatch):
    monkeypatch.setitem(capture.CONFIG, "suppress_errors", True)
    monkeypatch.setattr(backend, "rewrite", lambda *_: 1 / 0)
    model = xpufuse.optimize(Stack())
    (message,) = train(model)
    assert "division by zero" in message and "xpufuse.report" in message
    report = xpufuse.report(model)
    assert report.captured_share == 0
    assert any("division by zero" in why for each in report.regions for why in each.refusals)


def test_no_warning_where_nothing_trains_or_the_trouble_has_passed():
    model = xpufuse.optimize(mlp())
    with global_hook(), warnings.catch_warnings(action="error"):
        for mode in torch.no_grad, nullcontext:
            for _ in range(3):
                with mode():
                    model(torch.randn(8, WIDTH))
    assert xpufuse.report(model).regions[0].unchanged == {tally.GLOBAL_HOOK: 6}
    xpufuse.optimize(model)
    with FlopCounterMode(display=False):
        assert train(model, 1) == []
    assert train(model) == []
    assert xpufuse.report(model).captured_share == 0.75


def test_no_warning_for_unused_layers_or_under_the_users_compile():
    model = xpufuse.optimize(nn.ModuleList([Stack(), mlp()]))
    assert train(model, call=model[1]) == []
    model = xpufuse.optimize(mlp())
    assert train(model, call=torch.compile(model, backend="eager")) == []


@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3)])
def test_a_recurrent_layer_lowers_the_share_without_a_warning(kind, gates):
    model = xpufuse.optimize(nn.ModuleList([nn.Linear(WIDTH, WIDTH), kind(WIDTH, WIDTH)]))
    assert train(model, call=lambda x: model[1](model[0](x))[0]) == []
    assert xpufuse.report(model).captured_share == 1 / (1 + 2 * gates)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_the_model(reentrant):
    model = xpufuse.optimize(mlp())

    def call(x):
        return checkpoint(model, x, use_reentrant=reentrant)

    assert train(model, call=call) == []
    assert xpufuse.report(model).captured_share == 1
    xpufuse.optimize(model)
    with global_hook():
        assert len(train(model, call=call)) == 1


@pytest.mark.parametrize("seed", range(4))
def test_the_share_is_that_of_the_strict_measure(seed):
    """With convolutions and attention in the code around the blocks."""
    draw = random.Random(seed)
    stride, channels = draw.randint(1, 3), draw.choice([4, 5])

    def finish(_, x):
        images = F.conv2d(x.expand(2, 4, -1, -1), torch.ones(channels, 4, 3, 3), stride=stride)
        images = F.conv_transpose2d(images.relu(), torch.ones(channels, 3, 2, 2), stride=stride)
        return F.scaled_dot_product_attention(images, images, images)

    model = xpufuse.optimize(Stack(finish))
    model(x := torch.randn(draw.randint(4, 9), WIDTH))
    with captured_flops() as flops:
        model(x)
    assert 0 < xpufuse.report(model).captured_share == flops.share < 1


def test_only_the_first_call_of_a_kind_is_watched(monkeypatch):
    watched, watch = [], ledger.watch
    monkeypatch.setattr(ledger, "watch", lambda run: watched.append(None) or watch(run))
    model = xpufuse.optimize(mlp())
    train(model, 20)
    assert len(watched) == 1
    assert not any(each._post_accumulate_grad_hooks for each in model.parameters())


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_validating_on_nested_tensors_prints_nothing(capfd):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True)
    model = nn.TransformerEncoder(layer, 8).eval()
    x, padding = torch.randn(2, 4, WIDTH), torch.arange(4) >= torch.tensor([[4], [2]])
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        found = xpufuse.optimize(model)(x, src_key_padding_mask=padding)
        model.layers[0](torch.nested.nested_tensor([x[0], x[1, :2]]))
    torch.testing.assert_close(found, expected)
    assert capfd.readouterr().err == ""


def test_a_child_that_is_put_in_before_any_call_can_warn():
    model = xpufuse.optimize(nn.Module())
    model.net = mlp()
    with pytest.warns(xpufuse.FallbackWarning, match="no call that we can capture"):
        F.linear(torch.ones(WIDTH), model.net[0].weight).sum().backward()


def test_a_profiler_of_the_users_around_or_inside_the_first_call():
    def finish(self, x):
        with torch.autograd.profiler.profile() as profile:
            x = x @ x.T
        assert "aten::mm" in [each.name for each in profile.function_events]
        return x

    assert train(xpufuse.optimize(Stack(finish)), 2) == []
    model = xpufuse.optimize(mlp())
    with torch.autograd.profiler.profile():
        train(model, 2)
    assert xpufuse.report(model).captured_share is None
    train(model, 1)
    assert xpufuse.report(model).captured_share == 1


def test_an_error_in_a_watched_call_leaves_no_profiler_on():
    model = xpufuse.optimize(Stack(lambda *_: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        model(torch.randn(8, WIDTH))
    assert not torch.autograd._profiler_enabled()


def test_threads_and_copies_and_a_deleted_model():
    model = xpufuse.optimize(mlp())
    train(model, 1)
    twin, errors = copy.deepcopy(model), []

    def work():
        try:
            for _ in range(10):
                twin(torch.randn(8, WIDTH, requires_grad=True))
                xpufuse.report(twin)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    assert errors == []
    assert xpufuse.report(twin).captured_share == 1
    assert xpufuse.report(model).regions[0].captured == 1
    with paused_collector():
        references = weakref.ref(model), weakref.ref(model[0].weight)
        del model
        assert [each() for each in references] == [None, None]
