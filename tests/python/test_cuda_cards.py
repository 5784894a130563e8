"""The NVIDIA back end judges each card by itself. The library and the cards are pretended."""

import copy
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
import transformers

import xpufuse
from xpufuse import llm
from xpufuse.runtime import backends
from xpufuse.runtime.backends.cuda import CudaBackend
from xpufuse.runtime.plans import forget_plans
from xpufuse.testing.conformance.cases import OPERATORS
from xpufuse.testing.conformance.harness import evaluate
from xpufuse.testing.conformance.optimizers import RECIPES
from xpufuse.testing.conformance.training import Run

CPU = -1  # The index that a CPU tensor gives.
OPTIMIZERS = xpufuse.optim, torch.optim


class Library:
    """It has no operators, so a call that does not fall back fails."""

    def __init__(self, *cards):
        self.cards, self.contexts = cards, []

    def check_device(self, index):
        if self.cards[index] == "old":
            raise RuntimeError(f"device {index} is too old")

    def Allocator(self, allocate, index, queue):
        def make_stream(*settings):
            self.check_device(index)
            self.contexts.append(index)
            if self.cards[index] == "without code":
                raise RuntimeError(f"device {index} cannot load the kernels")

        return SimpleNamespace(make_stream=make_stream)


@pytest.fixture
def load(monkeypatch):
    def with_cards(*cards):
        monkeypatch.setitem(sys.modules, "xpufuse._cuda", Library(*cards))
        with monkeypatch.context() as patch:
            patch.setattr(torch.version, "cuda", "13.0")
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "current_device", lambda: 0)
            patch.setattr(torch.cuda, "device_count", lambda: len(cards))
            patch.setattr(torch.cuda, "get_device_name", cards.__getitem__)
            return CudaBackend()

    forget_plans()
    yield with_cards
    forget_plans()


def test_a_card_is_asked_at_its_first_tensor_and_refused_alone(load):
    backend = load("old", "good", "without code", "unused")
    assert (backend.detail, backend.kernels.contexts) == ("good", [])
    tensors = [SimpleNamespace(get_device=lambda index=index: index) for index in range(3)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reasons = [backend.why_not(each) for each in tensors * 2]
    assert reasons == ["device 0 is too old", None, "device 2 cannot load the kernels"] * 2
    assert backend.kernels.contexts == [1, 2]
    assert [each.category for each in caught] == [xpufuse.FallbackWarning] * 2
    assert reasons[2] in str(caught[1].message)


def test_without_any_card_that_is_new_enough_there_is_no_back_end(load):
    with pytest.raises(ImportError, match="device 0 is too old"):
        load("old", "old")


def test_everything_on_a_refused_card_is_pytorchs_after_one_warning(load, monkeypatch):
    monkeypatch.setitem(backends.loaded, "cpu", load("good", "without code"))
    with warnings.catch_warnings(record=True) as caught, xpufuse.force_kernels():
        warnings.simplefilter("always")
        for problem in OPERATORS.values():
            with xpufuse.record() as calls:
                evaluate(problem.fused, problem.sample("cpu"))
            assert {call.backend for call in calls} == {"torch"}
        for recipe in RECIPES.values():
            runs = [Run(each, recipe, "cpu", torch.float32, exact=False) for each in OPTIMIZERS]
            ours, stock = (run.outcome(run.train(run.optimizer())) for run in runs)
            torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    (warning,) = caught
    assert f"device {CPU} cannot load the kernels" in str(warning.message)


def test_a_language_model_generates_on_a_refused_card(load, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    torch.manual_seed(0)
    stock, prompt = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[3, 9, 4]])
    monkeypatch.setitem(backends.loaded, "cpu", load("good", "without code"))
    model = llm.optimize(copy.deepcopy(stock))
    with pytest.warns(xpufuse.FallbackWarning, match="cannot load the kernels"):
        tokens = model.generate(prompt, max_new_tokens=4)
    assert torch.equal(tokens, stock.generate(prompt, max_new_tokens=4))
