"""A few cases of the survey, which `python -m benchmarks.survey` runs whole, and its judging."""

import copy

import pytest
import torch
from benchmarks.survey.architecture import Checkpointing
from benchmarks.survey.case import Case, lost_fusion, run_case
from benchmarks.survey.catalogue import ARCHITECTURES
from benchmarks.survey.judging import differences
from benchmarks.survey.trial import Fusion, Trial
from judging import DEVICE, traces_transformers
from torch.nn.utils import parameters_to_vector

import xpufuse

pytest.importorskip("timm")
pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

NONE, NON_REENTRANT, REENTRANT = Checkpointing


@pytest.mark.parametrize(
    ("name", "precision", "kinds"),
    [
        pytest.param("llama", "fp32", [NON_REENTRANT], marks=traces_transformers),
        pytest.param("gpt2", "bf16", [REENTRANT], marks=traces_transformers),
        pytest.param("mixtral", "fp32", [], marks=traces_transformers),
        ("resnet", "bf16", []),
        ("efficientnet", "fp32", [NON_REENTRANT]),
        ("timm_vit", "fp32", []),
        ("conditional_unet", "fp32", []),
    ],
)
def test_it_trains_like_stock_and_stays_fused(name, precision, kinds):
    pytest.importorskip(ARCHITECTURES[name].library)
    plain = run_case(Case(name, precision, NONE), DEVICE)
    assert not plain.failures
    fusion = plain.fusion["train again"]
    assert {"linear", "linear_backward", "sgd"} <= {
        *fusion.forward,
        *fusion.backward,
        *fusion.optimizer,
    }
    for kind in kinds:
        assert not run_case(Case(name, precision, kind), DEVICE, plain).failures


def test_the_survey_sees_a_small_error_behind_dropout(monkeypatch):
    monkeypatch.setattr(xpufuse, "optimize", lambda *_, **__: None)
    trial = Trial(ARCHITECTURES["bert"], torch.float32, NON_REENTRANT, DEVICE)
    step = trial.step(is_training=True)
    assert not differences([step], trial)
    # The second is zero but for rounding.
    for layer, error in ("query", 1e-7), ("key", 1e-8):
        name = f"bert.encoder.layer.0.attention.self.{layer}.bias.grad"
        wrong = step._replace(ours=step.ours | {name: step.ours[name] + error})
        (found,) = differences([wrong], trial)
        assert name in found
    del step.ours[name]
    assert differences([step], trial) == [f"only one side has {name}"]


def test_the_survey_sees_lost_fusion():
    whole = Fusion(1.0, ["linear", "batch_norm", "softmax"], ["linear_backward"], [])
    plain = {"train": whole, "evaluate": Fusion(1.0, ["linear", "softmax"], [], [])}
    assert not lost_fusion(plain, {})
    recomputed = whole._replace(forward=["linear"], backward=["linear"] * 3 + whole.backward)
    assert lost_fusion({"train": recomputed, "train again": whole._replace(share=0.8)}, plain) == [
        "train: 2 calls for 4, without 1 batch_norm, 1 softmax",
        "train again: 80% of the products' FLOPs are captured",
    ]


def change_in_training(model, tokens):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    before = parameters_to_vector(model.parameters()).detach()
    for _ in range(3):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return parameters_to_vector(model.parameters()).detach() - before


def test_lora_added_afterwards_with_checkpointing():
    peft = pytest.importorskip("peft")
    tokens = torch.randint(3, 64, (2, 12))
    config = peft.LoraConfig(target_modules=["query", "dense"], init_lora_weights=False)
    stock = ARCHITECTURES["bert"].build()
    ours = xpufuse.optimize(copy.deepcopy(stock))
    ours(tokens)
    changes = []
    for model in (ours, stock):
        torch.manual_seed(0)
        ARCHITECTURES["bert"].checkpoint(model, False)
        model = peft.get_peft_model(model, copy.deepcopy(config))
        changes.append(change_in_training(model, tokens))
    assert (changes[0] - changes[1]).norm() < 1e-3 * changes[1].norm()


@traces_transformers
def test_generation_captures_no_layer_on_its_own_and_saving_works(graphs, tmp_path):
    model = ARCHITECTURES["gpt2"].build().eval()
    prompts = [torch.randint(3, 64, (1, length)) for length in (3, 6, 9)]

    def continuations():
        return [model.generate(each, min_new_tokens=6, max_new_tokens=6) for each in prompts]

    expected = continuations()
    xpufuse.optimize(model)
    torch.testing.assert_close(continuations(), expected)
    # Two projections, the MLP and the head, each for the first prompt and then for any.
    assert 0 < len(graphs) <= 4 * 2
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(
        type(model).from_pretrained(tmp_path).state_dict(), model.state_dict()
    )
