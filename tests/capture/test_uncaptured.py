"""Python that Dynamo would get wrong has its effect, and the layers around it are still fused."""

import contextlib
import functools
import random

import numpy as np
import pytest
import torch
from judging import Net, explained, fused
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import xpufuse


def layer():
    return nn.Sequential(nn.Linear(4, 4), nn.GELU())


def net(function):
    torch.manual_seed(0)
    model = Net(function, first=layer(), second=layer())
    model.log, model.generator, model.array = [], random.Random(1), np.arange(4.0)
    model.table = functools.lru_cache(lambda size: torch.randn(size))
    return model


def batch(step):
    """Every other one starts with a negative number."""
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(step))
    x[0, 0] = (-1) ** step
    return x


def history(model):
    """The numbers and the Python values that can be seen over some steps."""
    random.seed(0)
    np.random.seed(0)
    numbers, values = [], []
    for step in range(4):
        model.zero_grad()
        try:
            out = model(batch(step))
            model.log.append(step)
            out.square().sum().backward()
            numbers += [out, *(each.grad for each in model.parameters())]
        except Exception as error:
            values.append((step, type(error)))
        values += [torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")]
        values += [torch.get_autocast_dtype("cpu"), torch.backends.cuda.flash_sdp_enabled()]
    draws = random.random(), np.random.rand(), model.generator.random(), torch.rand(()).item()
    return numbers, (values, model.log, model.array.tolist(), draws)


def assert_as_stock(function):
    expected = history(net(function))
    model = xpufuse.optimize(net(function))
    found = history(model)
    torch.testing.assert_close(found[0], expected[0], rtol=1e-4, atol=1e-4)
    assert found[1] == expected[1]
    return explained(model, batch(0))


def factor(x):
    return torch.linalg.cholesky(torch.eye(4) * x[0, 0])


def scaled_by(number):
    return lambda m, x: m.first(x) * number(m)


def shuffled(m):
    random.shuffle(order := [1, 2, 3, 4])
    return order[0]


def dropped_layers(m, x):
    x = m.first(x) * random.random()
    for each in (m.first, m.second):
        x = each(x) if random.random() < 2 else x
    return x


def counted_in_numpy(m, x):
    m.array += 1
    return m.first(x) * float(m.array[0])


def jitter(m, x):
    try:
        try:
            root = factor(x)
        except KeyError:
            root = None
    except (TypeError, torch.linalg.LinAlgError):
        root = factor(x + 2)
    return m.first(x) @ root


@contextlib.contextmanager
def logged(m):
    try:
        yield
    except RuntimeError:
        m.log.append("caught")


class Swallowing:
    def __enter__(self):
        pass

    def __exit__(self, kind, *_):
        return kind is not None


def under(manager):
    def function(m, x):
        root = torch.eye(4)
        with manager(m):
            root = factor(x).float()
        return m.first(x) @ root

    return function


def cleaned_up(m, x):
    try:
        return m.first(x) @ factor(x)
    finally:
        m.log.append("finally")


def logged_before(fail):
    def function(m, x):
        m.log.append("before")
        return m.first(x) * fail(x).sum()

    return function


def asserted(m, x):
    assert x[0, 0] > 0
    return m.first(x)


def hooked(m, x):
    y = m.first(x)
    y.register_hook(lambda grad: grad * (m.log[-1] if m.log else 7))
    return m.second(y)


CASES = {
    "sample": (scaled_by(lambda m: random.sample(range(8), 1)[0]), "random number"),
    "shuffle": (scaled_by(shuffled), "random number"),
    "instance": (scaled_by(lambda m: m.generator.sample(range(8), 1)[0]), "random number"),
    "map": (scaled_by(lambda m: sum(map(random.randrange, [8, 8]))), "random number"),
    "numpy's random": (scaled_by(lambda m: np.random.rand()), "random number"),
    "dropped layers": (dropped_layers, "random number"),
    "numpy": (counted_in_numpy, "NumPy's arithmetic"),
    "lru_cache": (scaled_by(lambda m: m.table(4)), "lru_cache"),
    "jitter": (jitter, "miss its handler"),
    "suppress": (under(lambda m: contextlib.suppress(RuntimeError)), "miss its handler"),
    "contextmanager": (under(logged), None),
    "__exit__": (under(lambda m: Swallowing()), "miss its handler"),
    "finally": (cleaned_up, "skip a clean-up"),
    "no_grad": (under(lambda m: torch.no_grad()), None),
    "autocast": (under(lambda m: torch.autocast("cpu", torch.float16)), None),
    "sdpa_kernel": (under(lambda m: sdpa_kernel(SDPBackend.MATH)), None),
    "effect, cholesky": (logged_before(factor), "undo the Python"),
    "effect, index": (logged_before(lambda x: x[(x[0, :1] < 0) * 7]), "undo the Python"),
    "assert": (asserted, None),
    "hook": (hooked, "hook"),
}


@pytest.mark.parametrize("case", CASES)
def test_it_does_as_stock_and_the_layers_are_fused(case):
    function, why = CASES[case]
    explanation = assert_as_stock(function)
    if torch.__version__ >= "2.8":  # Before that, Dynamo stops at some of these by itself.
        assert "linear + gelu" in fused(explanation)
        assert why is None or any(why in note for note in explanation.notes)


@pytest.mark.parametrize("seed", range(3))
def test_any_three_in_a_row(seed):
    a, b, c = (CASES[name][0] for name in random.Random(seed).sample(sorted(CASES), 3))
    assert_as_stock(lambda m, x: a(m, x) + b(m, x) + c(m, x))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


def test_a_function_of_the_users_has_its_second_derivative():
    def penalty(model):
        x = batch(0).requires_grad_()
        (grad,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), x)

    model = net(lambda m, x: Cube.apply(m.first(x)))
    expected = penalty(model)
    torch.testing.assert_close(penalty(xpufuse.optimize(model)), expected)


def harmless(m, x):
    try:
        x = m.first(x.T.T) / np.sqrt(x.size(-1))
    except KeyError:
        x = None
    try:
        return m.second(x)
    finally:
        m.calls = 1


def test_harmless_python_stays_in_one_graph(graphs):
    assert explained(net(harmless), batch(0)).notes == []
    assert len(graphs) == 1


def test_only_the_module_at_fault_runs_its_own_code_and_only_in_that_mode(graphs):
    sound = Net(lambda m, x: m.layer(x).relu(), layer=nn.Linear(4, 4))
    guarded = net(lambda m, x: jitter(m, x) if m.training else m.first(x))
    model = xpufuse.optimize(nn.Sequential(sound, guarded))
    states = random.getstate(), np.random.get_state()[1].tolist()
    explanation = explained(model, batch(1))
    assert fused(explanation) == ["linear + relu", "linear + gelu"]
    assert "test_uncaptured.py:" in explanation.notes[0]
    graphs.clear()
    model.eval()(batch(1))
    assert len(graphs) == 1
    explained(net(scaled_by(lambda m: random.random() + np.random.rand())), batch(0))
    assert states == (random.getstate(), np.random.get_state()[1].tolist())


def test_torch_compile_is_left_alone():
    xpufuse.optimize(layer())(batch(0))
    compiled = torch.compile(net(jitter), backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(batch(0)), net(jitter)(batch(0)))
