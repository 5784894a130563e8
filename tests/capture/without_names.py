"""A script that hides torch's private names from xpufuse, each time in a process of its own.

Torch itself needs them, so they are hidden from our look-up. It prints a line for each.
"""

import copy
import gc
import importlib
import importlib.util
import inspect
import io
import multiprocessing
import os
import pickle
import sys
import traceback
import warnings
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from functools import partial
from importlib.machinery import SourceFileLoader

import torch
from torch import nn

# The package runs later, so that its look-up can be changed first.
xpufuse = importlib.util.module_from_spec(importlib.util.find_spec("xpufuse"))
sys.modules["xpufuse"] = xpufuse
private_names = importlib.import_module("xpufuse.runtime.private_names")

torch.set_num_threads(1)
torch.manual_seed(0)
X = torch.randn(4, 8)
MODEL = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 4))


def in_a_fork(function, *args):
    """Its result, or the traceback of its error."""
    receiver, sender = multiprocessing.Pipe(duplex=False)
    if (child := os.fork()) == 0:
        try:
            with redirect_stdout(io.StringIO()):
                sender.send(function(*args))
        except BaseException:
            sender.send(traceback.format_exc())
        finally:
            os._exit(0)
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return "the process died"
    finally:
        os.waitpid(child, 0)


def import_xpufuse():
    if not hasattr(xpufuse, "optimize"):
        with warnings.catch_warnings(action="error"):
            xpufuse.__spec__.loader.exec_module(xpufuse)


def hide(*names):
    find = private_names._find
    private_names._find = lambda name, *sample: (
        private_names._ABSENT if name in names else find(name, *sample)
    )


@contextmanager
def warned_once_of(name):
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    ours = [str(each.message) for each in caught if each.category is xpufuse.FallbackWarning]
    assert len(ours) == bool(name), ours
    assert all(name in each and str(torch.__version__) in each for each in ours), ours


def trained(model, optimizer):
    out = model(X)
    out.sum().backward()
    gradients = [each.grad for each in model.parameters()]
    optimizer.step()
    optimizer.zero_grad()
    return out, gradients, [*model.parameters()]


def with_optimizer(kind=torch.optim.Adam):
    model = copy.deepcopy(MODEL)
    return model, kind(model.parameters())


STOCK = trained(*with_optimizer())
STOCK_IN_BF16 = torch.autocast("cpu", torch.bfloat16)(MODEL)(X).float()
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def survey():
    """The names, those that the import itself reads, a pickle, and the loaded modules.
    Ours come with their loaders."""
    import_xpufuse()
    early = {*private_names.declared}
    importlib.import_module("xpufuse.ipex")
    model = xpufuse.optimize(copy.deepcopy(MODEL), dtype=torch.bfloat16)
    xpufuse.report(model)
    assert private_names.missing == []
    modules = dict.fromkeys(sys.modules)
    for name, module in sys.modules.items():
        if name.startswith("xpufuse") and isinstance(module.__loader__, SourceFileLoader):
            modules[name] = module.__loader__
    return private_names.declared, early, pickle.dumps(model), modules


def without_required(name, is_early, pickled):
    hide(name)
    import_xpufuse()
    with warned_once_of(name), xpufuse.force_kernels(), xpufuse.record() as calls:
        model, optimizer = xpufuse.optimize(*with_optimizer(), step_in_backward=True)
        assert_equal(trained(model, optimizer), STOCK)
        assert_equal(pickle.loads(pickled)(X), STOCK_IN_BF16)
        assert name in xpufuse.report(model).summary
        xpufuse.restore(model, optimizer)
        assert calls == []
        linear = xpufuse.functional.linear(X, *MODEL[0].parameters())
        assert_equal(linear, MODEL[0](X))
        quantizes_or_says_why_not(name)
    # The operators need none of Dynamo's names.
    assert ({call.backend for call in calls} == {"torch"}) == is_early


def quantizes_or_says_why_not(name):
    x = torch.randn(2, 32, requires_grad=True)
    try:
        weight = xpufuse.llm.quantize(torch.randn(4, 32), "int8")
        out, expected = nn.functional.linear(x, weight), x @ weight.dequantize().T
    except RuntimeError as error:
        assert name in str(error)
        return
    ours, theirs = ((each, torch.autograd.grad(each.sum(), x)) for each in (out, expected))
    torch.testing.assert_close(ours, theirs)


def without_optional(names, captures):
    hide(*names)
    import_xpufuse()
    with warned_once_of(None), xpufuse.force_kernels(), xpufuse.record() as calls:
        model, optimizer = with_optimizer(xpufuse.optim.Adam)
        torch.testing.assert_close(
            xpufuse.functional.linear(X, *model[0].parameters()), model[0](X)
        )
        if captures:
            xpufuse.optimize(model)
        torch.testing.assert_close(trained(model, optimizer), STOCK)
        assert not captures or xpufuse.report(model).fused["linear + gelu"] == 1
    assert {call.operator for call in calls if call.backend != "torch"} >= {"linear", "adam"}


def operators_without(names):
    """Every operator and optimizer, against fp64."""
    hide(*names)
    import_xpufuse()
    from xpufuse.testing.conformance.check import Target
    from xpufuse.testing.conformance.harness import floor_for
    from xpufuse.testing.random_cases import FAMILIES, case_for
    from xpufuse.testing.random_cases.judging import draws_for, judge

    with warned_once_of(names[0]), xpufuse.record() as calls:
        assert_equal(trained(*with_optimizer(xpufuse.optim.Adam)), STOCK)
        for family in (each for each in FAMILIES if "quantized" not in each):
            case, target = case_for(family, 3), Target("cpu", "cpu")
            results = [case.compare(target, 0, nullcontext())]
            count = draws_for([exact.numel() for _, _, exact in results[0].values()])
            results += (case.compare(target, draw, nullcontext()) for draw in range(1, count))
            judge(results, case.nearby_errors(target), floor_for([]))
    assert {call.backend for call in calls} == {"torch"}


def interfaces_without(names, pickled):
    hide(*names)
    import_xpufuse()
    with warnings.catch_warnings(action="error"):
        from xpufuse import ipex

    with warned_once_of(names[0]), xpufuse.record() as calls:
        assert_equal(pickle.loads(pickled)(X), STOCK_IN_BF16)
        model, optimizer = with_optimizer()
        assert_equal(trained(*ipex.optimize(model, optimizer=optimizer)), STOCK)
        assert_equal(ipex.optimize(model.eval(), torch.bfloat16)(X), STOCK_IN_BF16)
        assert_equal(torch.compile(model, backend="xpufuse")(X), STOCK[0])
        assert names[0] in xpufuse.explain(model, X).notes[0]
        xpufuse.optimize(model, dtype=torch.bfloat16)
        for each in (model, copy.deepcopy(model), torch.compile(model, backend="eager")):
            assert_equal(each(X), STOCK_IN_BF16)
        assert_equal(xpufuse.restore(model)(X), STOCK[0])
    assert calls == []


def prepare_for_forks(modules):
    """Does once what each fork would do alike."""
    for name in modules:
        if not name.startswith("xpufuse") or name == "xpufuse.runtime.revision":
            with suppress(ImportError):
                importlib.import_module(name)
    get_code = SourceFileLoader.get_code
    codes = {name: get_code(each, name) for name, each in modules.items() if each}
    SourceFileLoader.get_code = lambda loader, name: codes.get(name) or get_code(loader, name)
    torch.compile(copy.deepcopy(MODEL), backend="eager")(X)
    inspect.getmodule(compile("", "nowhere", "exec"))  # It resolves every module's path.
    gc.disable()
    gc.freeze()


def main():
    declared, early, pickled, modules = in_a_fork(survey)
    prepare_for_forks(modules)

    def check(title, function, *args):
        print(f"{title}: {in_a_fork(function, *args) or 'ok'}", flush=True)

    def check_each(names):
        for name in names:
            if declared[name]:
                check(name, without_required, name, name in early, pickled)
            else:
                check(name, without_optional, [name], name not in early)

    required = [name for name, is_required in declared.items() if is_required]
    check("operators", operators_without, required)
    check("interfaces", interfaces_without, required, pickled)
    check("captures", without_optional, declared.keys() - required, True)
    # These are half of the import, and only a compiler or a mode reads what they register.
    torch.library.register_fake = torch.library.register_autograd = lambda *_, **__: None
    check_each(name for name in declared if name in early)
    import_xpufuse()
    check_each(name for name in declared if name not in early)


if __name__ == "__main__":
    main()
    os._exit(0)  # Taking torch down again is slow.
