"""A pickle names only what is public, and the released ones open."""

import copy
import io
import pickle
import pkgutil
from pathlib import Path

import pytest
import torch
import transformers
from judging import kernels_of
from torch import nn

import xpufuse
from xpufuse import ipex, llm, pickles

RELEASED = Path(__file__).parent / "released"
X = torch.randn(2, 1, 8, generator=torch.Generator().manual_seed(0))


class OwnAdamW(torch.optim.AdamW):
    pass


def block():
    return nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))


def called_stack(**options):
    model = nn.Sequential(*(block() for _ in range(8)), nn.Linear(8, 8))
    xpufuse.optimize(model, **options)(X)
    return model


def reloaded(value):
    """The copy, and the names of ours that it took to make it."""
    names = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("xpufuse"):
                names.add(f"{module}.{name}")
            return super().find_class(module, name)

    return Unpickler(io.BytesIO(pickle.dumps(value))).load(), names


def assert_fused(model, expected, x=X):
    with xpufuse.record() as calls:
        torch.testing.assert_close(model(x), expected)
    assert "linear" in kernels_of(calls)


def test_a_called_model_keeps_its_settings_and_shares_its_blocks_graph(graphs):
    model = called_stack(dtype=torch.bfloat16, fold_batch_norm=False)
    count = len(graphs)
    twin, names = reloaded(model)
    assert names == {"xpufuse.unpickle"}
    assert twin.forward.settings == model.forward.settings
    assert_fused(twin, model(X))
    assert len(graphs) == 2 * count


def test_a_deep_copy_of_a_called_model_needs_no_new_graph(graphs):
    model = called_stack()
    count = len(graphs)
    assert_fused(copy.deepcopy(model), model(X))
    assert len(graphs) == count


def test_a_block_that_is_pickled_on_its_own_is_plain():
    one = called_stack()[3]
    twin, names = reloaded(one)
    assert not names
    torch.testing.assert_close(twin(X), one(X))


@pytest.mark.parametrize(
    ("kind", "name"),
    [(torch.optim.SGD, "optim.SGD"), (torch.optim.Adam, "optim.Adam"), (OwnAdamW, "unpickle")],
)
@pytest.mark.parametrize("in_backward", [False, True])
def test_an_optimizer(kind, name, in_backward):
    model = block()
    pair = xpufuse.optimize(model, kind(model.parameters()), step_in_backward=in_backward)
    model(X).sum().backward()
    pair[1].step()
    (_, optimizer), names = reloaded(pair)
    assert names == {"xpufuse.unpickle", f"xpufuse.{name}"}
    assert type(optimizer) is type(pair[1])
    torch.testing.assert_close(optimizer.state_dict()["state"], pair[1].state_dict()["state"])


def test_a_model_whose_weights_ipex_has_cast():
    twin, names = reloaded(ipex.optimize(block().eval(), torch.bfloat16))
    assert names == {"xpufuse.unpickle"}
    assert twin[1].weight.dtype == torch.bfloat16
    assert twin.state_dict()["1.weight"].dtype == torch.float32


def test_a_quantized_language_model(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}
    config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    model = llm.optimize(transformers.LlamaForCausalLM(config).eval(), weights="int8")
    options = {"inputs": torch.tensor([[1, 2, 3]]), "max_new_tokens": 3, "do_sample": False}
    tokens = model.generate(**options)
    twin, names = reloaded(model)
    assert names == {"xpufuse.unpickle", "xpufuse.llm.QuantizedWeight"}
    assert type(twin.model.layers[0].forward) is type(model.model.layers[0].forward)
    assert torch.equal(twin.generate(**options), tokens)
    twin.save_pretrained(tmp_path)
    assert "gptq" in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize(
    "make", [lambda: xpufuse.optimize(block()), lambda: llm.quantize(torch.randn(16, 32), "int8")]
)
def test_a_newer_format_is_refused(make, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(pickles, "FORMAT", 99)
        data = pickle.dumps(make())
    with pytest.raises(pickle.UnpicklingError, match=r"format 99 .* upgrade xpufuse"):
        pickle.loads(data)


@pytest.mark.parametrize("name", ["optimized.pt", "ipex.pt"])
def test_a_released_pickle_trains_on(name):
    expected = torch.load(RELEASED / "expected.pt", weights_only=True)
    model, optimizer = torch.load(RELEASED / name, weights_only=False)
    optimizer.zero_grad()
    with xpufuse.record() as calls:
        model(expected["x"]).square().mean().backward()
        optimizer.step()
    assert kernels_of(calls) == {"linear", "linear_backward", "adam"}
    torch.testing.assert_close(model(expected["x"]), expected[name])


@torch.no_grad()
@pytest.mark.parametrize("file", ["called.pt", "format_1.pt", "format_2.pt"])
def test_released_pickles_of_models_that_were_called(file):
    stored = torch.load(RELEASED / file, weights_only=False)
    x = stored.pop("x")
    for each in (stored, reloaded(stored)[0]):
        assert_fused(*each["stack"], x)
        assert not each["stack"][0].forward.settings.keep_logits
        model, expected = each["bfloat16"]
        assert_fused(model, expected, x)
        assert {value.dtype for value in model.state_dict().values()} == {torch.float32}
        model, expected = each["decoding"]
        assert type(model.layers[0].forward).__name__ == "BlockForward"
        torch.testing.assert_close(model.float()(x), expected)


@pytest.mark.parametrize(
    "name", ["llm.saving:_save_pretrained", "optim.adoption:_blank", "optim.sgd:SGD"]
)
def test_the_other_names_in_released_pickles(name):
    assert callable(pkgutil.resolve_name(f"xpufuse.{name}"))
