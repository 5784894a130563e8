"""An optimized model is still the user's model."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from judging import Net, assert_same_results, fused, judge, kernels_of, results
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import xpufuse
from xpufuse.capture import backend, capture, dynamo

X = torch.randn(6, 16, generator=torch.Generator().manual_seed(0))


def mlp():
    return nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16), nn.Tanh())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.inner = nn.LayerNorm(16), mlp()

    def forward(self, x):
        return x + self.inner(self.norm(x))


def stack():
    return nn.Sequential(*(Block() for _ in range(8)))


def runs_kernels(model, x=X):
    with xpufuse.record() as calls:
        model(x)
    return "linear" in kernels_of(calls)


def assert_alike(ours, stock):
    exact = results(copy.deepcopy(stock).double(), [X], torch.float64)
    assert_same_results(results(ours, [X]), results(stock, [X]), exact)


def test_the_same_objects_come_back_with_their_parameters_and_ties():
    model = mlp()
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    parameters, keys = list(model.parameters()), list(model.state_dict())
    result = xpufuse.optimize(model, optimizer=optimizer)
    assert result[0] is model
    assert result[1] is optimizer
    with xpufuse.record() as calls:
        model(X).sum().backward()
        optimizer.step()
    assert kernels_of(calls) == {"linear", "linear_backward", "adam"}
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys
    assert type(model) is nn.Sequential
    assert list(inspect.signature(model.forward).parameters) == ["input"]


@pytest.mark.parametrize("make", [mlp, stack])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_optimized_and_has_its_own_weights(make, clone):
    model = xpufuse.optimize(make())
    before = model(X)
    twin = clone(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert runs_kernels(twin)
    assert torch.equal(twin(X), before)
    assert not torch.equal(model(X), before)


def test_it_follows_dtype_and_mode():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.5))
    stock = copy.deepcopy(model)
    xpufuse.optimize(model)
    for change in (nn.Module.train, nn.Module.eval, nn.Module.double, nn.Module.train):
        outputs = []
        for each in (model, stock):
            torch.manual_seed(0)
            outputs.append(change(each)(X.to(each[0].weight.dtype)))
        torch.testing.assert_close(*outputs)


def _double_output(model):
    model[0].register_forward_hook(lambda module, args, out: out * 2)


def _shift_input(model):
    model[1].register_forward_pre_hook(lambda module, args: (args[0] + 1,))


def _scale_gradient(model):
    model[2].register_full_backward_hook(lambda module, grads, _: (grads[0] * 3,))


def _replace_forward(model):
    model[1].forward = torch.cos


def _replace_layer(model):
    model[1] = nn.Softsign()


@pytest.mark.parametrize("is_late", [False, True], ids=["before", "after"])
@pytest.mark.parametrize(
    "change",
    [
        _double_output,
        _shift_input,
        _scale_gradient,
        _replace_forward,
        _replace_layer,
        lambda model: parametrizations.weight_norm(model[0]),
        lambda model: model[2].requires_grad_(False),
        lambda model: model[0].weight.data.mul_(2),
    ],
)
def test_a_change_to_the_model_has_its_effect(change, is_late):
    model = mlp()
    stock = copy.deepcopy(model)
    change(stock)
    if is_late:
        results(xpufuse.optimize(model), [X])
    change(model)
    assert_alike(model if is_late else xpufuse.optimize(model), stock)


def test_pruning_after_the_first_call():
    model = xpufuse.optimize(mlp())
    model(X)
    prune.l1_unstructured(model[0], "weight", 0.5)
    model(X).sum().backward()
    assert torch.equal(model[0].weight_orig.grad != 0, model[0].weight_mask.bool())


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_sees_every_call_until_it_is_removed(everywhere):
    model, seen = xpufuse.optimize(mlp()), []
    model(X)

    def hook(module, args, out):
        if module is model[0]:
            seen.append(out)

    register = nn.modules.module.register_module_forward_hook
    with (register if everywhere else model[0].register_forward_hook)(hook):
        model(X)
        model(X)
    model(X)
    assert len(seen) == 2
    torch.testing.assert_close(seen[1], model[0](X))


@pytest.mark.parametrize("make", [mlp, stack])
def test_new_batch_sizes_stop_making_graphs(make, graphs):
    model = xpufuse.optimize(make())
    for size in range(1, 40):
        assert runs_kernels(model, torch.randn(size, 16))
    assert len(graphs) <= 4


def test_a_deep_stack_is_captured_once(graphs):
    explanation, _ = judge(stack(), X)
    assert fused(explanation) == ["layer_norm", "linear + gelu", "linear + tanh + add"] * 8
    assert len(graphs) == 1


def test_many_models_do_not_use_up_one_limit(monkeypatch):
    monkeypatch.setitem(capture.CONFIG, dynamo.RECOMPILE_LIMIT, 2)
    for width in range(8, 13):
        assert runs_kernels(xpufuse.optimize(nn.Linear(16, width)))


def test_what_cannot_be_captured_runs_unchanged():
    def function(m, x):
        y = m.first(x)
        return m.second(y if y.sum().item() > 0 else -y)

    explanation, _ = judge(Net(function, first=mlp(), second=mlp()), X)
    assert fused(explanation) == ["linear + gelu", "linear + tanh"] * 2
    assert any("A graph ends early" in note for note in explanation.notes)


def test_a_sequential_is_captured_around_a_child_that_cannot_be():
    opaque = Net(torch.compiler.disable(lambda m, x: -x))
    explanation, _ = judge(nn.Sequential(mlp(), opaque, mlp()), X)
    assert fused(explanation) == ["linear + gelu", "linear + tanh"] * 2


def test_a_bad_input_gets_a_plain_error_and_the_next_call_is_fused(monkeypatch, capfd):
    monkeypatch.setitem(capture.CONFIG, "suppress_errors", True)
    model = xpufuse.optimize(mlp())
    with pytest.raises(RuntimeError, match="6x5 and 16x16"):
        model(torch.randn(6, 5))
    assert capfd.readouterr().err == ""
    assert runs_kernels(model)


def test_a_failed_capture_warns_and_runs_unchanged(monkeypatch):
    monkeypatch.setitem(capture.CONFIG, "suppress_errors", True)
    monkeypatch.setattr(backend, "rewrite", lambda *_: 1 / 0)
    model = mlp()
    expected = model(X)
    with pytest.warns(xpufuse.FallbackWarning, match="model runs unchanged.*division by zero"):
        assert torch.equal(xpufuse.optimize(model)(X), expected)


def test_lazy_layers():
    model = xpufuse.optimize(nn.Sequential(nn.LazyLinear(8), nn.ReLU()))
    torch.testing.assert_close(model(X), model[0](X).relu())
    if torch.__version__ < "2.6":
        pytest.xfail("lazy layers get no kernel")
    assert runs_kernels(model)


def test_lazy_layers_in_different_graphs_draw_their_own_weights():
    def function(m, x):
        x = m.first(x).relu()
        dynamo.graph_break()
        return m.second(x)

    def initialized(prepare):
        torch.manual_seed(0)
        model = prepare(Net(function, first=nn.LazyLinear(16), second=nn.LazyLinear(16)))
        model(X)
        return model.state_dict(), torch.get_rng_state()

    torch.testing.assert_close(initialized(xpufuse.optimize), initialized(lambda model: model))


@pytest.mark.skipif(
    not hasattr(torch._dynamo.config, "invalidate_compile_context_weakrefs"),
    reason="this Dynamo keeps weak references",
)
def test_a_parameter_can_be_swapped_after_a_call():
    model, other = xpufuse.optimize(mlp()), mlp()
    model(X)
    for pair in zip(model.parameters(), copy.deepcopy(other).parameters(), strict=True):
        torch.utils.swap_tensors(*pair)
    torch.testing.assert_close(model(X), other(X))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_with_the_same_dropout(reentrant):
    inner = nn.Sequential(*mlp(), nn.Dropout(0.5))
    net = Net(lambda m, x: checkpoint(m.inner, x, use_reentrant=reentrant), inner=inner)
    expected = results(copy.deepcopy(net), [X])
    with xpufuse.record() as calls:
        torch.testing.assert_close(results(xpufuse.optimize(net), [X]), expected)
    assert [call.operator for call in calls].count("linear") == 4


def test_second_derivatives_and_torch_func():
    def penalty(model):
        x = X.clone().requires_grad_()
        (grad,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), model[0].weight), torch.vmap(model)(X)

    model = mlp()
    expected = penalty(model)
    torch.testing.assert_close(penalty(xpufuse.optimize(model)), expected)
    assert runs_kernels(model)


def test_calls_from_several_threads():
    model = mlp()
    batches = [torch.randn(size, 16) for size in (2, 3, 4, 5) * 3]
    expected = list(map(model, batches))
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(xpufuse.optimize(model), batches)), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_dtype_is_autocast_over_fp32_master_weights(dtype):
    model = mlp()
    stock = copy.deepcopy(model)
    exact = results(copy.deepcopy(model).double(), [X], torch.float64)
    stock.forward = lambda x: torch.autocast("cpu", dtype)(nn.Sequential.forward)(stock, x).float()
    xpufuse.optimize(model, dtype=dtype)
    assert_same_results(results(model, [X]), results(stock, [X]), exact)
    assert torch.equal(model(X), model(X).to(dtype).float())
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    with torch.autocast("cpu", dtype):
        assert model(X).dtype == dtype


def test_a_region_without_gradients_is_not_fused_across():
    def function(m, x):
        y = m.layer(x)
        with torch.no_grad():
            y.mul_(2).add_(1)
        return y

    explanation, _ = judge(Net(function, layer=nn.Linear(16, 16)), X)
    assert fused(explanation) == []


@pytest.mark.parametrize("optimize_first", [False, True])
def test_as_a_backend_of_torch_compile(optimize_first, graphs):
    model = xpufuse.optimize(mlp()) if optimize_first else mlp()
    compiled = torch.compile(model, backend="xpufuse", fullgraph=True)
    with xpufuse.record() as calls:
        out = compiled(X)
    assert [call.operator for call in calls if call.backend != "torch"] == ["linear"] * 2
    sites = [node.meta["site"].pattern for node in graphs[0].graph.nodes if "site" in node.meta]
    assert sites == ["linear + gelu", "linear + tanh"]
    torch.testing.assert_close(out, model(X))


@pytest.mark.skipif(torch.__version__ < "2.6", reason="Dynamo cannot trace a mode")
@pytest.mark.parametrize("optimize_first", [False, True])
def test_with_torch_compile_in_either_order(optimize_first):
    model = mlp()
    expected = results(copy.deepcopy(model), [X])
    compiled = torch.compile(
        xpufuse.optimize(model) if optimize_first else model, backend="aot_eager", fullgraph=True
    )
    assert optimize_first or xpufuse.optimize(compiled) is compiled
    with xpufuse.record() as calls:
        found = results(compiled, [X])
    assert kernels_of(calls) == {"linear", "linear_backward"}
    torch.testing.assert_close(list(found.values()), list(expected.values()))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "export",
    [
        pytest.param(
            lambda model: torch.jit.trace(model, X),
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="it was removed"),
        ),
        lambda model: torch.export.export(model, (X,), strict=False).module(),
        pytest.param(
            lambda model: torch.export.export(model, (X,), strict=True).module(),
            marks=pytest.mark.skipif(torch.__version__ < "2.7", reason="it does not say so"),
        ),
    ],
)
def test_an_exported_model_is_plain_pytorch(export):
    model = xpufuse.optimize(mlp())
    exported = export(model)
    assert not runs_kernels(exported)
    torch.testing.assert_close(exported(X), model(X))


def test_explain_prints_names_and_reasons_and_changes_nothing(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    layers = {"[bold]": nn.Linear(16, 16), "act": nn.ReLU(), "head": nn.Linear(16, 4)}
    model = nn.Sequential(nn.BatchNorm1d(16), nn.Dropout())
    for name, layer in {**layers, "softmax": nn.Softmax(1)}.items():
        model.add_module(name, layer)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    xpufuse.explain(model, X)
    lines = capsys.readouterr().out.splitlines()
    assert any("[bold]" in line and "linear + relu" in line and "cpu" in line for line in lines)
    assert any("head" in line and "softmax follows" in line for line in lines)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not runs_kernels(model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": F.relu}, "model is a function"),
        ({"optimizer": "adam"}, "optimizer is a str"),
        ({"dtype": torch.int8}, "dtype is torch.int8"),
        ({"step_in_backward": True}, "needs the optimizer"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(xpufuse.ArgumentError, match=message):
        xpufuse.optimize(**{"model": mlp(), **arguments})


def test_a_python_too_new_for_torch_is_named(monkeypatch):
    monkeypatch.setattr("torch._dynamo.eval_frame.is_dynamo_supported", lambda: False)
    with pytest.raises(RuntimeError, match="use a newer torch or an older Python"):
        xpufuse.optimize(mlp())
