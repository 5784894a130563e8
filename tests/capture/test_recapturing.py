"""A failure costs only its kind of call, numbers may change, and torch.compile is left alone."""

import copy
import gc
import logging.handlers
import math
import re
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from judging import Net, refusals
from torch import nn
from torch.utils.checkpoint import checkpoint

import xpufuse
from xpufuse.capture import backend, capture, dynamo
from xpufuse.capture.running import graphs_run_by
from xpufuse.capture.tracer import cache_misses

X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))

leaves_no_marks = pytest.mark.skipif(
    not dynamo.UNTRACED_FOR_NOW, reason="this Dynamo marks all code that it is shown"
)


@pytest.fixture
def traces(monkeypatch):
    """The name of each function that Dynamo is asked to trace."""
    seen, converted = [], cache_misses._converted

    def counted(watch, convert):
        seen.append(watch.trace.code.co_name)
        return converted(watch, convert)

    monkeypatch.setattr(cache_misses, "_converted", counted)
    return seen


def net(function, **attributes):
    model = Net(function, first=nn.Linear(8, 8), second=nn.Linear(8, 8))
    vars(model).update(attributes)
    return model


def graphs_of(model, *inputs):
    """The patterns of each graph that a call runs."""
    found = []

    def run(graph, *args):
        found.append([n.meta["site"].pattern for n in graph.graph.nodes if "site" in n.meta])
        return graph.forward(*args)

    with graphs_run_by(run):
        model(*inputs)
    return [each for each in found if each]


def layers(m, x):
    return m.second(F.gelu(m.first(x))).relu()


WHOLE, PARTS = [["linear + gelu", "linear + relu"]], [["linear"], ["linear"]]


def checked(m, x):
    if x.dim() != 2 or not m.is_ready:
        raise ValueError("not now")
    return layers(m, x)


@pytest.mark.parametrize("cause", ["input", "attribute"])
def test_the_models_own_error_costs_only_the_calls_that_raise_it(cause, traces):
    model = xpufuse.optimize(net(checked, is_ready=cause == "input"))
    for step in range(3):
        traces.clear()
        with pytest.raises(ValueError, match="not now"):
            model(X[0] if cause == "input" else X)
        assert bool(traces) == (step == 0)
    line = checked.__code__.co_firstlineno + 2
    if torch.__version__ >= "2.8":  # Before that, Dynamo does not say which error it is.
        assert f"the code raises ValueError (test_recapturing.py:{line})" in refusals(model)
    model.is_ready = True
    assert graphs_of(model, X) == WHOLE


def in_a_loop(m, x):
    for layer, activation in (m.first, F.gelu), (m.second, F.relu):
        x = activation(layer(x))
    return x


MODELS = {
    "plain": lambda: net(layers),
    "loop": lambda: net(in_a_loop),
    "sequential": lambda: nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.ReLU()),
}


@pytest.mark.parametrize("kind", MODELS)
def test_a_hook_that_printed_costs_nothing_once_it_is_removed(kind, capsys, traces):
    model = xpufuse.optimize(MODELS[kind]())
    hook = next(model.children()).register_forward_hook(lambda *_: print("called"))
    model(X)
    traces.clear()
    assert sum(map(len, graphs_of(model, X))) == 2
    assert (capsys.readouterr().out, traces) == ("called\n" * 2, [])
    assert re.fullmatch(r"the code prints \(test_recapturing.py:\d+\)", refusals(model))
    hook.remove()
    assert graphs_of(model, X) == WHOLE


@pytest.mark.parametrize("where", ["in a pass", "after the trace"])
def test_a_failure_in_eval_leaves_training_fused(where, monkeypatch, traces):
    def failing(original):
        def call(*args, **kwargs):
            if not model.training and traces == ["run_own_code"]:
                raise ZeroDivisionError("only in eval")
            return original(*args, **kwargs)

        return call

    monkeypatch.setitem(capture.CONFIG, "suppress_errors", True)
    if where == "in a pass":
        monkeypatch.setattr(backend, "rewrite", failing(backend.rewrite))
    else:
        guards = torch._dynamo.guards.CheckFunctionManager
        monkeypatch.setattr(guards, "__init__", failing(guards.__init__))
    model = xpufuse.optimize(net(lambda m, x: layers(m, x + m.training)))
    with pytest.warns(xpufuse.FallbackWarning, match="only in eval"):
        model.eval()(X)
    traces.clear()
    assert (graphs_of(model, X), traces) == (PARTS, [])
    assert re.search(r"ZeroDivisionError: only in eval \(judging.py:\d+\)", refusals(model))
    assert graphs_of(model.train(), X) == WHOLE


def test_past_the_limit_a_call_runs_in_parts_and_the_others_stay_whole(monkeypatch):
    monkeypatch.setitem(capture.CONFIG, dynamo.RECOMPILE_LIMIT, 2)
    model = xpufuse.optimize(Net(lambda m, x, s: layers(m, x + len(s)), **net(None)._modules))
    found = [graphs_of(model, X, name) for name in ("a", "bb", "ccc", "a")]
    assert found == [WHOLE, WHOLE, PARTS, WHOLE]
    assert "more than 2 kinds of call (judging.py:" in refusals(model)


def test_a_checkpoint_recomputes_a_refused_call_in_parts_and_a_captured_one_whole():
    def gradients(model):
        outputs = [checkpoint(model, X, each, use_reentrant=False) for each in (0, 1, 0, 1)]
        return torch.autograd.grad(sum(outputs).sum(), [*model.parameters()])

    def function(m, x, is_opaque):
        for _ in range(is_opaque):
            x = torch.compiler.disable(torch.neg)(x)
        return layers(m, x)

    model = net(function)
    expected = gradients(model)
    torch.testing.assert_close(gradients(xpufuse.optimize(model)), expected)


class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def half_way(self, x, *, activation=F.gelu):
        x = activation(self.first(x))
        torch._dynamo.graph_break()
        return x

    def forward(self, x):
        return self.second(self.half_way(x)).relu()


HALVES = [["linear + gelu"], ["linear + relu"]]


def users_graphs(model, *calls):
    """For each graph of the user's own torch.compile, whether it takes any size."""
    found = []

    def compiler(graph, inputs):
        found.append(any(isinstance(each, torch.SymInt) for each in inputs))
        return graph.forward

    compiled = torch.compile(model, backend=compiler)
    for x in calls:
        compiled(x)
    return found


def test_our_graphs_and_sizes_are_not_on_the_users_code(monkeypatch):
    monkeypatch.setitem(capture.CONFIG, dynamo.RECOMPILE_LIMIT, 2)
    for channels_last in (None, True, False):
        model = xpufuse.optimize(Broken(), channels_last=channels_last)
        assert graphs_of(model, X) == HALVES
    assert graphs_of(model, X[:3]) == HALVES
    assert dynamo.graphs_on(Broken.forward.__code__) == 0
    with torch._dynamo.config.patch({dynamo.RECOMPILE_LIMIT: 1, dynamo.TOTAL_LIMIT: 1}):
        assert users_graphs(Broken(), X) == [False, False]


@leaves_no_marks
def test_code_that_we_could_not_trace_is_not_marked_for_the_user():
    def function(m, x):
        for _ in range(2):
            if m.is_noisy:
                print()
            x = layers(m, x)
        return x

    xpufuse.optimize(net(function, is_noisy=True))(X)
    assert users_graphs(types.MethodType(function, net(None, is_noisy=False)), X) == [False]
    assert users_graphs(types.MethodType(layers, net(None)), X) == [False]


def test_the_users_limits_sizes_and_resets_do_not_touch_ours(graphs):
    with torch._dynamo.config.patch({dynamo.RECOMPILE_LIMIT: 2, dynamo.TOTAL_LIMIT: 2}):
        assert any(users_graphs(Broken(), X, X[:3], X[0]))
        dynamo.never_trace(Broken.half_way.__code__)
        model = xpufuse.optimize(Broken())
        assert graphs_of(model, X) == HALVES
        examples = [node.meta.get("example_value") for each in graphs for node in each.graph.nodes]
        assert not any(isinstance(each, torch.SymInt) for each in examples)
        assert graphs_of(model, X[:3]) == graphs_of(model, X[:1]) == HALVES
    torch._dynamo.reset()
    assert graphs_of(model, X) == HALVES


def test_a_deleted_models_graphs_go(graphs):
    model = xpufuse.optimize(Broken())
    model(X)
    references = [*map(weakref.ref, graphs)]
    del model, graphs[:]
    gc.collect()
    assert [each() for each in references] == [None, None]


def dropped_path(m, x):
    y = layers(m, x)
    if m.value == 0.0:
        return x + y
    return x + y * y.new_empty(len(y), 1).bernoulli_(1 - m.value).div_(1 - m.value)


def counted(m, x):
    m.calls += 1
    return layers(m, x).flip(0) / m.calls


CHANGING = {
    "temperature": lambda m, x, _: (layers(m, x).flip(0) / m.value).softmax(-1),
    "argument": lambda m, x, value: layers(m, x).flip(0) * (1 - value),
    "drop path": lambda m, x, _: dropped_path(m, x),
    "dropout": lambda m, x, _: layers(m, F.dropout(x, m.value)),
    "slope": lambda m, x, _: layers(m, F.leaky_relu(x, m.value)),
    "counter": lambda m, x, _: counted(m, x),
}


def assert_follows_a_schedule(function, traces, expected_graphs):
    stock = net(function, calls=0)
    model = xpufuse.optimize(copy.deepcopy(stock))
    for step in range(9):
        traces.clear()
        results = []
        for each in (model, stock):
            each.value = step / 17 + 0.1
            torch.manual_seed(step)
            out = each(X, each.value)
            results.append((out, torch.autograd.grad(out.square().sum(), [*each.parameters()])))
        torch.testing.assert_close(*results)
        assert model.calls == stock.calls
        assert not traces or step < (3 if expected_graphs is WHOLE else 6)
    model.value = 0.875
    found = graphs_of(model, X, 0.875)
    assert [[name for name in each if "linear" in name] for each in found] == expected_graphs
    return model


@pytest.mark.parametrize("case", CHANGING)
def test_a_number_that_changes_becomes_an_input(case, traces):
    is_input = dynamo.HAS_FLOAT_INPUTS or case == "counter"
    assert_follows_a_schedule(CHANGING[case], traces, WHOLE if is_input else PARTS)


FIXED = {
    "a size": lambda m, x, _: F.interpolate(layers(m, x)[None], scale_factor=1 + 4 * m.value),
    "Python's own": lambda m, x, _: layers(m, x).flip(0) * math.erf(m.value),
}


@pytest.mark.parametrize("case", FIXED)
def test_a_number_that_a_graph_must_know_leaves_the_parts_fused(case, traces):
    model = assert_follows_a_schedule(FIXED[case], traces, PARTS)
    assert "value changes, and a graph needs its value" in refusals(model)


def test_floats_that_differ_between_two_modules_stay_constants(graphs):
    def scaled(value):
        return net(lambda m, x: m.first(x) * m.value, value=value)

    model = xpufuse.optimize(nn.ModuleList([scaled(0.5), scaled(0.25)]))
    assert [graphs_of(each, X) for each in model] == [[["linear + mul"]]] * 2
    assert not any(node.target == "item" for each in graphs for node in each.graph.nodes)


def branching(m, x):
    return m.first(x) if x.sum() > 0 else m.second(x)


def read_in_a_loop(m, x):
    for layer in m.first, m.second:
        x = layer(x) * len(x.tolist())
    return x


@pytest.mark.parametrize(
    ("function", "reason", "line"),
    [
        (branching, "branches on a tensor", 1),
        (read_in_a_loop, "reads a tensor's value", 2),
        (lambda m, x: m.first(x).nonzero(), "shape depends on a tensor's values", 0),
    ],
)
def test_a_graph_break_has_one_plain_line(function, reason, line):
    model = xpufuse.optimize(net(function))
    model(X)
    line += function.__code__.co_firstlineno
    assert re.fullmatch(rf".*{reason} \(test_recapturing.py:{line}\)", refusals(model))


def test_dynamos_advice_is_not_logged(monkeypatch):
    tensor, handler = torch._dynamo.variables.tensor, logging.handlers.BufferingHandler(8)
    tensor.TensorVariable._warn_capture_scalar_outputs.cache_clear()
    monkeypatch.setattr(tensor.log, "handlers", [handler])
    xpufuse.optimize(net(lambda m, x: m.first(x) * x.sum().item()))(X)
    assert handler.buffer == []
