"""Torch's private names come through one look-up, and a torch that lacks one still runs models."""

import ast
import copy
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import xpufuse
from xpufuse.capture import capture, dynamo
from xpufuse.capture.tracer import hazards
from xpufuse.runtime import private_names

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "python" / "xpufuse"
DECLARING = {"runtime/torch_internals.py", "capture/dynamo.py"}
# Of Python, accelerate, transformers and PEFT.
OF_OTHERS = {"_asdict", "_fields", "_getframe", "_make", "_reconstruct", "_replace"}
OF_OTHERS |= {"_active_collector", "_original_forward"}
X = torch.randn(4, 8)


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) and not name.startswith("_xpufuse")


def parts_of_declared():
    return {part for name in private_names.declared for part in name.split(".")}


def defined_in(tree):
    """The attributes that its classes give their instances."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef):
            for each in node.body:
                targets = getattr(each, "targets", [getattr(each, "target", None)])
                yield from (getattr(name, "id", None) for name in targets)
                yield getattr(each, "name", None)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield ast.unparse(node).removeprefix("self.")


def reached_in(tree, ours, with_strings):
    """Private imports of torch, and private attributes that are not ours."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for parts in ((prefix + each.name).split(".") for each in node.names):
                if parts[0] == "torch" and any(map(is_private, parts)):
                    yield node.lineno, ".".join(parts)
        elif isinstance(node, ast.Attribute) and is_private(node.attr):
            root = ast.unparse(node).partition(".")[0]
            is_torchs = root in ("torch", "nn", "F", "Tensor")
            # We have attributes of our own with the names of some of Module's.
            is_torchs |= root not in ("self", "super()") and node.attr in parts_of_declared()
            if is_torchs or node.attr not in ours:
                yield node.lineno, node.attr
        elif with_strings and isinstance(node, ast.Call) and len(node.args) > 1:
            name = (getattr(node.args[1], "values", None) or node.args[1:])[0]  # Of an f-string.
            text = str(getattr(name, "value", ""))
            is_look_up = ast.unparse(node.func) in ("getattr", "hasattr", "setattr")
            if is_look_up and (text == "_" or is_private(text)) and text not in ours:
                yield node.lineno, text


def test_private_names_are_reached_only_where_they_are_declared():
    trees = {
        path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text())
        for path in PACKAGE.rglob("*.py")
    }
    ours = OF_OTHERS | {name for tree in trees.values() for name in defined_in(tree)}
    strays = [
        f"{path}:{line} {name}"
        for path, tree in trees.items()
        for line, name in reached_in(tree, ours, with_strings=path not in DECLARING)
        # Torch 2.5 has no table of sizes to ask about.
        if not (path in DECLARING and name in parts_of_declared() | {"_CODE_STATE"})
    ]
    assert strays == []


@pytest.mark.parametrize(
    "code",
    [
        "from torch._dynamo import config",
        "from torch.utils import _pytree",
        "import torch._ops",
        "torch._C",
        "module._modules",
        "getattr(tensor, '_version')",
        "getattr(torch.jit, f'_{name}')",
    ],
)
def test_that_search_finds(code):
    assert [*reached_in(ast.parse(code), OF_OTHERS, with_strings=True)]


def test_the_names_that_the_bindings_read_are_declared():
    sources = [path for path in (ROOT / "src" / "bindings").rglob("*") if path.is_file()]
    names = {name for path in sources for name in re.findall(r'"(_[a-z]\w+)"', path.read_text())}
    assert "_storage_address" in names
    assert names - OF_OTHERS - parts_of_declared() == set()


def test_this_torch_has_every_required_name():
    assert private_names.missing == []


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has loaded torch")
def test_each_name_is_removed_in_turn():
    script = Path(__file__).with_name("without_names.py")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr
    lines = run.stdout.splitlines()
    failures = "\n".join(line for line in lines if not line.endswith(": ok"))
    assert not failures, failures
    assert {line.removesuffix(": ok") for line in lines} > private_names.declared.keys()


@pytest.fixture
def gone(monkeypatch):
    """A required name of Dynamo's, found missing after the import."""
    monkeypatch.setattr(private_names, "declared", {})
    monkeypatch.setattr(private_names, "_warned_of", set())
    yield lambda: private_names.required("torch._dynamo.utils.no_such_name")
    private_names.missing.clear()


def test_a_language_model_is_quantized_and_generates_by_its_own_code(gone):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    stock, prompt = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[1, 5, 7]])
    pickled = pickle.dumps(xpufuse.llm.optimize(copy.deepcopy(stock)))
    expected = stock.generate(prompt, max_new_tokens=3)
    gone()
    with pytest.warns(xpufuse.FallbackWarning, match="no_such_name") as caught:
        for model in (pickle.loads(pickled), xpufuse.llm.optimize(copy.deepcopy(stock))):
            with xpufuse.record() as calls:
                assert torch.equal(model.generate(prompt, max_new_tokens=3), expected)
            assert calls == []
        xpufuse.llm.optimize(stock, torch.bfloat16, "int8")
    assert sum(each.category is xpufuse.FallbackWarning for each in caught) == 1
    assert isinstance(stock.model.layers[0].mlp.up_proj.weight, xpufuse.llm.QuantizedWeight)
    assert stock(prompt).logits.dtype == torch.bfloat16


def test_as_a_back_end_it_recomputes_a_checkpoint_with_the_same_dropout(gone):
    def dropped(x):
        return checkpoint(lambda x: x * torch.dropout(x, 0.5, True), x, use_reentrant=False)

    gone()
    x = torch.ones(64, requires_grad=True)
    with pytest.warns(xpufuse.FallbackWarning, match="no_such_name"):
        out = torch.compile(dropped, backend="xpufuse")(x)
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], 2 * out)


class Broken(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        torch._dynamo.graph_break()
        return x.tanh()


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (hazards, "why_not_operator"),
        (hazards, "why_not_call"),
        (dynamo, "redirect_call"),
        (dynamo, "resumed_code"),
        (dynamo, "graphs_on"),
        (dynamo, "set_up"),
        (dynamo, "guarded_code"),
        (dynamo, "compiled"),
    ],
)
def test_a_field_that_dynamo_no_longer_has_fails_the_capture(monkeypatch, owner, name):
    monkeypatch.setitem(capture.CONFIG, "suppress_errors", True)
    monkeypatch.setattr(owner, name, lambda *_: object().renamed_field)
    model = Broken(8, 8)
    expected = model(X)
    xpufuse.optimize(model)
    with pytest.warns(xpufuse.FallbackWarning, match="renamed_field") as caught:
        for _ in range(2):
            torch.testing.assert_close(model(X), expected)
    assert sum(each.category is xpufuse.FallbackWarning for each in caught) == 1
