"""Prepared calls: when a plan is reused, what it holds, and that it does what the Python did."""

import gc
import inspect
import random
import subprocess
import sys
import threading
import weakref
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import xpufuse
from xpufuse import _plans
from xpufuse import functional as X
from xpufuse.runtime.plans import count_plans, forget_plans, prepared
from xpufuse.runtime.recorder import each_time, setting
from xpufuse.runtime.saving import exposing
from xpufuse.testing.conformance import checks
from xpufuse.testing.conformance.harness import evaluate
from xpufuse.testing.conformance.rehearsal import understudy
from xpufuse.testing.conformance.writes import ATTENTION, no_gradient_arrives

pytestmark = pytest.mark.usefixtures("cpu")

# Every operator gives that check its problems.
PROBLEMS = ATTENTION | {
    check.name.rpartition("/")[2]: check.arguments[0]
    for check in checks()
    if check.body is no_gradient_arrives
}
PACKAGE = str(Path(xpufuse.__file__).parent)


def counted(function):
    """The function prepared, and a list with an item for each time that its Python ran."""
    runs = []

    def counting(*args, **kwargs):
        runs.append(None)
        return function(*args, **kwargs)

    return prepared(counting), runs


@contextmanager
def lowering():
    """Collects the functions of the operators' Python that run in the block."""
    names = []

    def note(frame, event, _):
        file = frame.f_code.co_filename
        if event == "call" and file.startswith((f"{PACKAGE}/ops", f"{PACKAGE}/runtime/choice")):
            names.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        yield names
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("mixed", [False, True], ids=["fp32", "autocast"])
@pytest.mark.parametrize("forced", [False, True], ids=["chosen", "forced"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_warm_call_decides_nothing_and_repeats_the_cold_one(name, forced, mixed):
    problem = PROBLEMS[name]
    tensors, call = problem.sample("cpu"), torch.autocast("cpu", enabled=mixed)(problem.fused)

    def run(given):
        torch.manual_seed(0)
        with xpufuse.force_kernels(forced), xpufuse.record() as calls:
            return evaluate(call, given), calls

    forget_plans()
    expected, reported = run(tensors)
    forget_plans()
    run({key: understudy(each) for key, each in tensors.items()})
    with lowering() as names:
        results, calls = run(tensors)
    torch.testing.assert_close(results, expected, rtol=0, atol=0, check_stride=True)
    assert calls == reported
    assert not {"choose", "run_forward", "run_backward"} & set(names)


def tensor_of(facts):
    shape, order, dtype, offset, kind = (facts[each] for each in TENSOR_FACTS)
    flat = torch.randn(offset + 2 * shape[0] * shape[1]).to(dtype)[offset:]
    strides = {"rows": (shape[1], 1), "columns": (1, shape[0]), "gaps": (2 * shape[1], 2)}[order]
    x = flat.as_strided(shape, strides)
    return {"plain": x, "trains": x.detach().requires_grad_(), "negated": x._neg_view()}[kind]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


TENSOR_FACTS = {
    "shape": [(4, 6), (6, 4), (4, 7)],
    "order": ["rows", "columns", "gaps"],
    "dtype": [torch.float32, torch.bfloat16, torch.float16, torch.float64],
    "offset": [0, 1],
    "kind": ["plain", "trains", "negated"],
}
OPTIONS = [
    *(None, True, False, 0, 1, 1.0, "a", "b", torch.float32, torch.bfloat16, torch.device("cpu")),
    *((), [], (1,), [1], (1, 2), (2, 1), ((1,), 2), ((1, 2),), {"a": 1}, {"b": 1}),
]
STATES = {
    "grad": [nullcontext, torch.no_grad, torch.inference_mode],
    "cast": [
        nullcontext,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.autocast("cpu", torch.float16),
    ],
    "threads": [lambda: threads(1), lambda: threads(2)],
    "switch": [
        nullcontext,
        lambda: xpufuse.force_kernels(False),
        lambda: xpufuse.split_fp32(False),
        xpufuse.check_finite,
    ],
    "watcher": [
        nullcontext,
        BaseTorchFunctionMode,
        lambda: FlopCounterMode(display=False),
        forward_ad.dual_level,
    ],
}
FACTS = {
    **TENSOR_FACTS,
    **STATES,
    "mask": ["absent", "same", "other"],
    "option": OPTIONS,
    "keyword": ["first", "second"],
}


@pytest.mark.parametrize("seed", range(8))
def test_a_plan_is_never_reused_for_a_call_that_differs(seed):
    dice = random.Random(seed)

    def attempt(function, picks):
        facts = {name: FACTS[name][at] for name, at in picks.items()}
        x = tensor_of(facts)
        mask = {"absent": None, "same": x, "other": tensor_of(facts)}[facts["mask"]]
        with ExitStack() as stack:
            for name in STATES:
                stack.enter_context(facts[name]())
            out = function(x, mask, **{facts["keyword"]: facts["option"]})
            torch.testing.assert_close(out, X.softmax.__wrapped__(x, mask=mask), rtol=0, atol=0)

    for name, values in FACTS.items():
        first = {each: dice.randrange(len(FACTS[each])) for each in FACTS}
        # A call that has a plan: one that is watched or checked, or not a kernel's, may have none.
        first |= {"kind": dice.randrange(2), "watcher": 0, "switch": dice.randrange(3)}
        first["dtype"] = dice.randrange(3)
        for other in set(range(len(values))) - {first[name]}:
            function, runs = counted(lambda x, mask, **_: X.softmax(x, mask=mask))
            attempt(function, first)
            with xpufuse.record() as calls:
                attempt(function, first)
            assert len(runs) == 1, first
            attempt(function, first | {name: other})
            # PyTorch's own calls take a negated tensor as they take a plain one.
            is_alike = (name, first[name], other, calls[0].backend) == ("kind", 0, 2, "torch")
            assert len(runs) == (1 if is_alike else 2), (first, name, other)


def test_what_the_dispatch_keys_say_is_read_again_when_they_change():
    assert _plans.FINDS_DISPATCH_KEYS or sys.platform != "linux"
    function, runs = counted(lambda x, y: X.softmax(x) * y)
    x, y = torch.randn(2, 4, 6)
    for watched in (
        lambda: torch.func.vmap(lambda z: function(x, y) + z)(x),
        lambda: make_fx(lambda z: function(x, y) + z)(x),
    ):
        function(x, y)
        runs.clear()
        watched()
        function(x, y)
        assert len(runs) == 1


def test_a_plan_follows_a_retirement_and_a_setting():
    flags, x = {"double": False}, torch.randn(4, 6)
    function, runs = counted(lambda x: X.softmax(x) * (2 if setting(flags.get, "double") else 1))
    once = function(x)
    flags["double"] = True
    torch.testing.assert_close(function(x), 2 * once)
    flags["double"] = False
    with xpufuse.record() as calls:
        torch.testing.assert_close(function(x), once)
        xpufuse.runtime.backends.loaded["cpu"].retired |= {("softmax", "fused")}
        torch.testing.assert_close(function(x), once)
    assert [call.implementation for call in calls] == ["fused", "reference"]
    assert len(runs) == 3


NUMBERS = {
    "eps": (
        lambda x, n: X.layer_norm(x, x.shape[-1:], eps=n),
        lambda x, n: F.layer_norm(x, x.shape[-1:], eps=n),
    ),
    "scale": (lambda x, n: X.softmax(x, scale=n), lambda x, n: (x * n).softmax(-1)),
    "attention": (
        lambda x, n: X.scaled_dot_product_attention(x, x, x, scale=n),
        lambda x, n: F.scaled_dot_product_attention(x, x, x, scale=n),
    ),
    "chain": (
        lambda x, n: X.pointwise(x, [("mul", n), ("leaky_relu", n), ("add", n)]),
        lambda x, n: F.leaky_relu(x * n, n) + n,
    ),
    "momentum": (
        lambda x, n: X.batch_norm(x, *(s := x.new_ones(2, 3)), None, None, True, n) * s.sum(),
        lambda x, n: F.batch_norm(x, *(s := x.new_ones(2, 3)), None, None, True, n) * s.sum(),
    ),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_one_plan_serves_every_value_of_a_number(name):
    torch.manual_seed(0)
    x, grad = torch.randn(2, 2, 3, 8, 16)
    plans = []
    forget_plans()
    for number in (0.5, 0.25, 0.75):
        ours, exact = (
            evaluate(lambda t, f=f, n=number: f(t["x"], n), {"x": x.to(dtype), "grad": grad})
            for f, dtype in zip(NUMBERS[name], (torch.float32, torch.float64), strict=True)
        )
        torch.testing.assert_close(ours, exact, check_dtype=False, rtol=1e-4, atol=1e-4)
        plans.append(count_plans())
    assert plans == [2, 2, 2]


def test_a_number_that_is_compared_or_computed_with_is_guarded():
    class Holder:
        def __init__(self, number):
            self.number = number

        def __call__(self, x):
            return x * self.number

    x = torch.ones(3)
    for function in (
        lambda x, n: x + 1 if n > 0 else x - 1,
        lambda x, n: x * (1 - n),
        lambda x, n: x * int(n),
        lambda x, n: x + 1 if n else x,
        lambda x, n: each_time(Holder(n))(x),
    ):
        warm = prepared(function)
        for number in (2.0, 2.0, -3.0, 0.0, 2.0, 5.5):
            assert torch.equal(warm(x, number), function(x, number))


def test_a_call_that_returns_its_input_for_one_number_is_not_reused_for_another():
    function, x = prepared(lambda x, p: F.dropout(x, p) + x), torch.ones(5)
    assert [function(x, p).sum() for p in (0.0, 1.0, 0.0)] == [10, 5, 10]


def test_a_call_that_asks_autograd_about_a_tensor_gets_no_plan():
    function = prepared(lambda x: x + (x.grad_fn is None))
    leaf = torch.zeros((), requires_grad=True)
    assert [function(each) for each in (leaf, leaf * 1)] == [1, 0]


def test_calls_that_never_repeat_stop_being_recorded_and_the_cache_is_bounded():
    forget_plans()
    function, x = prepared(lambda x, n, k: x * (1 - n) * k), torch.ones(1)
    for step in range(200):
        function(x, step / 7, 1)
    assert count_plans() <= 16
    for size in range(5000):
        for _ in range(3):
            function(x, 0.0, size)
    assert 2000 < count_plans() <= _plans.MOST_PLANS


def test_a_call_that_reads_a_value_runs_its_python_every_time():
    for read in (lambda x: x * x.sum().item(), lambda x: x[x > 0] * 1, lambda x: -x if x[0] else x):
        function, runs = counted(read)
        for x in torch.tensor([[1.0, 2.0], [0.0, 3.0], [-1.0, 0.0]]):
            assert torch.equal(function(x.clone()), read(x))
        assert len(runs) == 3


def test_a_bad_label_is_refused_by_a_warm_call():
    logits, labels = torch.randn(4, 10), torch.tensor([1, 2, 3, 4])
    X.cross_entropy(logits, labels)
    with lowering() as names, pytest.raises(IndexError, match=r"target holds \[10\]"):
        X.cross_entropy(logits, labels + 6)
    assert "choose" not in names


def test_a_plan_holds_no_tensor_and_frees_temporaries_after_their_last_use():
    seen = []
    note = each_time(lambda tensor: seen.append(weakref.ref(tensor)))
    check = each_time(lambda _: seen.append(seen[-1]() is None))

    @prepared
    def function(x, mean, variance):
        note(first := x + 1)
        second = X.batch_norm(first.detach(), mean, variance, training=True)
        del first
        check(second)
        return second * x

    for _ in range(2):
        tensors = [torch.randn(8, 4, requires_grad=True), torch.zeros(4), torch.ones(4)]
        references = [weakref.ref(each) for each in tensors]
        function(*tensors).sum().backward()
        X.batch_norm(*tensors, training=True).sum().backward()
        del tensors
        assert seen[-1] is True
        assert [each() for each in references] == [None] * 3


def test_a_function_may_keep_its_weights_and_they_die_with_it():
    weight, x = torch.randn(48, 32), torch.randn(3, 32)

    def layers(weight):
        runs = []

        def function(x):
            runs.append(None)
            hidden = X.linear(x, weight[:32], activation="relu")
            return X.linear(X.rms_norm(hidden, [32], 1 + weight[0]), weight[16:])

        return function, runs

    function, runs = layers(weight)
    step = prepared(function, keeps_tensors=True)
    step(torch.randn(3, 32))
    weight.mul_(2)
    result = step(x)
    assert len(runs) == 1
    assert torch.equal(result, function(x))
    # Without that permission there is no plan.
    plain = prepared(function)
    plain(x), plain(x)
    assert len(runs) == 4

    function.cycle, reference = step, weakref.ref(weight)
    del weight, function, step, plain
    gc.collect()
    assert reference() is None


def test_a_result_whose_strides_change_is_laid_out_as_the_plan_expects():
    transposes = []

    class Flipping(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.t().contiguous().t() if transposes else x.clone()

    def flip(x):
        if torch.overrides.has_torch_function((x,)):
            return torch.overrides.handle_torch_function(flip, (x,), x)
        return Flipping.apply(x)

    function, runs = counted(lambda x: X.softmax(flip(x)))
    x = torch.randn(5, 7)
    expected = function(x)
    transposes.append(True)
    assert torch.equal(function(x), expected)
    assert len(runs) == 1


def test_what_a_graph_exposes_is_a_part_of_the_signature():
    labels, function = torch.tensor([1, 2, 3]), exposing(X.cross_entropy, frozenset())
    for _ in range(2):
        for is_exposed in (False, True):
            logits = torch.randn(3, 9, requires_grad=True) * 1
            loss = function([logits] if is_exposed else [], logits, labels)
            saved = loss.grad_fn.saved_tensors[0]
            assert (saved.data_ptr() != logits.data_ptr()) == is_exposed
        loss = X.cross_entropy(logits, labels)
        assert loss.grad_fn.saved_tensors[0].data_ptr() != logits.data_ptr()


def test_hooks_on_saved_tensors_run_once_and_may_call_operators():
    x, packed = torch.randn(4, 8, requires_grad=True), []

    def pack(tensor):
        packed.append(X.softmax(tensor.detach()))
        return tensor.detach()

    forget_plans()
    for calls in (1, 2, 3):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            X.softmax(x)
        assert len(packed) == calls


def test_small_temporaries_share_one_allocation():
    def layers(x, weight):
        skip = X.linear(x, weight)
        for _ in range(4):
            x = X.linear(X.softmax(x), weight, activation="gelu", residual=skip)
        return x

    step, weight = prepared(layers), torch.randn(24, 24)
    step(torch.randn(5, 24), torch.randn(24, 24))
    x = torch.randn(5, 24)
    assert torch.equal(step(x, weight), layers(x, weight))
    with torch.profiler.profile(profile_memory=True) as profile:
        step(x, weight), step(x, weight)
    events = profile.profiler.kineto_results.events()
    # The profiler needs a plan of its own, which then makes the result and one more.
    assert sum(event.nbytes() > 0 for event in events) == 9 + 2


def test_a_declined_product_leaves_the_casts_to_autocast():
    x, weight = torch.randn(2, 3), torch.randn(3, 3, requires_grad=True)
    with xpufuse.force_kernels(False), torch.autocast("cpu"):
        outs = [X.linear(x, weight, residual=x[0]) for _ in range(3)]
        stock = F.linear(x, weight)
    nodes = [out.grad_fn.next_functions[0][0] for out in outs] + [stock.grad_fn]
    assert len({node.next_functions[1][0].next_functions[0][0] for node in nodes}) == 1


def test_a_default_device_does_not_stop_plans():
    function, runs = counted(X.softmax)
    with torch.device("meta"):
        x = torch.randn(3, 5, device="cpu")
        outs = [function(x) for _ in range(3)]
        assert torch.empty(0).is_meta
    torch.testing.assert_close(outs[-1], x.softmax(-1))
    assert len(runs) == 1


def test_ctrl_c_anywhere_in_a_first_call_leaves_no_mode_and_no_wrong_plan():
    x, weight = torch.randn(3, 8, requires_grad=True), torch.randn(8, 8)
    expected, calls = F.linear(x, weight).relu(), 0

    def interrupt(frame, *_):
        nonlocal calls
        code = frame.f_code
        calls -= code.co_filename.startswith(PACKAGE) and code.co_name != "<genexpr>"
        if calls == 0:
            raise KeyboardInterrupt

    for limit in range(1, 10_000):
        forget_plans()
        calls = limit
        sys.settrace(interrupt)
        with suppress(KeyboardInterrupt):
            X.linear(x, weight, activation="relu")
        sys.settrace(None)
        assert not torch.overrides._get_current_function_mode_stack()
        assert torch._C._is_torch_function_enabled() and torch.is_grad_enabled()
        torch.testing.assert_close(X.linear(x, weight, activation="relu"), expected)
        if calls > 0:
            break
    assert 50 < limit < 9000


def test_threads_share_a_plan():
    weight, wrong = torch.randn(64, 64), []

    def work(x):
        expected = F.linear(x, weight).relu()
        for _ in range(200):
            if not torch.allclose(X.linear(x, weight, activation="relu"), expected, atol=1e-4):
                wrong.append(x)

    workers = [threading.Thread(target=work, args=(x,)) for x in torch.randn(4, 32, 64)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert not wrong


def test_the_profiler_names_a_warm_call():
    x = torch.randn(4, 8)
    X.softmax(x)
    with torch.profiler.profile() as profile:
        for _ in range(3):
            X.softmax(x)
    assert sum(event.name == "xpufuse::softmax" for event in profile.events()) == 3


@pytest.mark.slow
def test_plans_work_where_torch_has_no_dlpack_table():
    script = """
import sys, pytest, torch
if hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    del torch.Tensor.__dlpack_c_exchange_api__
sys.exit(pytest.main([sys.argv[1], "-qx", "-m", "not slow", "-k", "forced-autocast or differs"]))
"""
    done = subprocess.run([sys.executable, "-c", script, __file__], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_prepared_function_keeps_its_signature_and_documentation():
    assert [*inspect.signature(X.linear).parameters][:3] == ["x", "weight", "bias"]
    assert X.linear.__doc__.startswith("activation(x")
