"""TRL's trainers, which call the backbone and score the tokens by themselves."""

import math
import sys
import warnings
import weakref

import pytest
import torch
from judging import DEVICE, kernels_of

import xpufuse
from xpufuse import llm
from xpufuse.capture.forward import settings_of
from xpufuse.errors import FallbackWarning
from xpufuse.runtime.autocast import autocast_dtype
from xpufuse.runtime.collector import paused_collector
from xpufuse.testing.conformance.tolerance import require_accurate

utils = pytest.importorskip("trl.trainer.utils")
if not hasattr(utils, "_ChunkedLogProbFunction"):
    pytest.skip("this TRL computes the logits", allow_module_level=True)

import datasets  # noqa: E402
import peft  # noqa: E402
import tokenizers  # noqa: E402
import transformers  # noqa: E402
import trl  # noqa: E402
from trl.kernels import ChunkedLogProbFunction  # noqa: E402

WORDS = ["<zero>", "<pad>", "<end>", *"abcdefghijklmnopqrstu"]
FIELDS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


@pytest.fixture(autouse=True)
def trl_as_imported(monkeypatch):
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", ChunkedLogProbFunction)


def tiny(name="Llama", **options):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 1, "bos_token_id": None, "eos_token_id": 2}
    config = getattr(transformers, f"{name}Config")(**sizes, **heads, **tokens, **options)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).train()


@pytest.fixture
def batch():
    tokens = torch.randint(len(WORDS), (2, 9)).to(DEVICE)
    tokens[0, 5] = 0  # As TRL writes an ignored label.
    labels = tokens.clone()
    labels[:, :3] = labels[1, 7:] = -100
    return {"input_ids": tokens, "labels": labels, "fused_lm_head": True}


def scored(model, **options):
    utils.add_fused_lm_head(model, **options)
    return model


def results(model, batch):
    model.zero_grad()
    out = model(**batch)
    (out.loss + out.entropy.square().sum()).backward()
    grads = torch.cat([each.grad.flatten() for each in model.parameters()])
    return {**{name: out[name] for name in FIELDS}, "gradients": grads}


def from_the_logits(model, batch, temperature):
    logits = model(batch["input_ids"]).logits[:, :-1] / temperature
    labels = batch["labels"][:, 1:]
    log_probs, counts = logits.log_softmax(-1), labels != -100
    chosen = log_probs.gather(-1, labels.clamp(min=0)[..., None])[..., 0] * counts
    entropy = -(log_probs.exp() * log_probs).sum(-1) * counts
    (entropy.square().sum() - chosen.sum() / counts.sum()).backward()
    return {
        "log_probs": chosen,
        "entropy": entropy,
        "log_sum_sq_probs": (2 * log_probs).logsumexp(-1) * counts,
        "mean_logits": logits.mean(-1) * counts,
        "gradients": torch.cat([each.grad.flatten() for each in model.parameters()]),
    }


def uses_our_operator(model, batch):
    with xpufuse.record() as calls, torch.no_grad():
        model(**batch)
    return "linear_log_probs" in kernels_of(calls)


@pytest.fixture
def uncaptured(monkeypatch):
    """For the tests of the output layer alone, which a trace of the backbone would only delay."""
    from xpufuse.capture.capture import ABANDONED, Capture

    monkeypatch.setattr(Capture, "run", lambda *_, **__: ABANDONED)


@pytest.mark.parametrize(
    ("name", "options", "is_optimized_first"),
    [("Gemma2", {"final_logit_softcapping": 2.0}, True), ("Granite", {"logits_scaling": 3}, False)],
)
def test_every_field_and_gradient(name, options, is_optimized_first, batch):
    head = {"temperature": 0.7, "outputs": FIELDS}
    exact = from_the_logits(tiny(name, **options).double(), batch, 0.7)
    stock = results(scored(tiny(name, **options), **head), batch)
    model = tiny(name, **options)
    if is_optimized_first:
        scored(xpufuse.optimize(model), **head)
    else:
        xpufuse.optimize(scored(model, **head))
    with xpufuse.record() as calls:
        ours = results(model, batch)
    assert {"linear_log_probs", "linear_log_probs_backward", "gated_mlp"} <= kernels_of(calls)
    assert torch.equal(ours["is_top1"], stock["is_top1"])
    for field, expected in exact.items():
        require_accurate(field, ours[field], stock[field], expected)


@pytest.fixture
def operator_calls(monkeypatch):
    """The target of each call of linear_log_probs, and the dtype that autocast gives it."""
    seen, operator = [], xpufuse.functional.linear_log_probs

    def watched(x, weight, target, *args, **kwargs):
        seen.append((target, autocast_dtype(x)))
        return operator(x, weight, target, *args, **kwargs)

    monkeypatch.setattr(xpufuse.functional, "linear_log_probs", watched)
    return seen


def test_only_the_labelled_tokens_are_scored(batch, uncaptured, operator_calls):
    out = scored(xpufuse.optimize(tiny()))(**batch)
    ((target, _),), labels = operator_calls, batch["labels"]
    assert torch.equal(target[target != -100], labels[labels != -100])
    assert out.entropy is None


def test_a_quantized_output_layer(batch, uncaptured):
    stock, model = (scored(llm.optimize(tiny(), weights="int8")) for _ in range(2))
    assert uses_our_operator(xpufuse.optimize(model), batch)
    torch.testing.assert_close(model(**batch).log_probs, stock(**batch).log_probs)


def test_other_models_and_restored_ones_are_left_to_trl(batch, uncaptured):
    model, other = scored(xpufuse.optimize(tiny())), scored(tiny())
    assert uses_our_operator(model, batch)
    assert not uses_our_operator(other, batch)
    assert not uses_our_operator(xpufuse.restore(model), batch)


def test_trl_may_be_imported_after_the_first_call(batch, uncaptured, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, utils.__name__)
        model = xpufuse.optimize(tiny())
        model(batch["input_ids"])
    assert utils._ChunkedLogProbFunction is ChunkedLogProbFunction
    assert uses_our_operator(scored(model), batch)


@pytest.mark.parametrize("option", ["support_ids", "score_ids"])
def test_options_that_we_lack_are_left_to_trl(option, batch, uncaptured):
    batch[option] = torch.stack([batch["input_ids"], (batch["input_ids"] + 1) % len(WORDS)], -1)
    model = scored(xpufuse.optimize(tiny()))
    assert not uses_our_operator(model, batch)
    torch.testing.assert_close(dict(model(**batch)), dict(scored(tiny())(**batch)))


@pytest.mark.parametrize("stays_fp32", [False, True])
def test_the_output_layer_follows_the_dtype(stays_fp32, batch, uncaptured, operator_calls):
    model = xpufuse.optimize(tiny(), dtype=torch.bfloat16)
    out = scored(model, cast_lm_head_to_fp32=stays_fp32)(**batch)
    assert out.log_probs.dtype == torch.float32
    assert [dtype for _, dtype in operator_calls] == [None if stays_fp32 else torch.bfloat16]


class WithAnotherArgument(ChunkedLogProbFunction):
    @staticmethod
    def forward(ctx, *args, smoothing=0.1):
        return ChunkedLogProbFunction.forward(ctx, *args)


class WithAnotherMeaning(ChunkedLogProbFunction):
    @staticmethod
    def backward(ctx, *grads):
        grad_hidden, *others = ChunkedLogProbFunction.backward(ctx, *grads)
        return grad_hidden * 1.1, *others


@pytest.mark.parametrize(
    ("function", "reason"), [(WithAnotherArgument, "arguments"), (WithAnotherMeaning, "differ")]
)
def test_a_later_trl_keeps_its_own_meaning(function, reason, batch, uncaptured, monkeypatch):
    monkeypatch.setattr(utils, "_ChunkedLogProbFunction", function)
    model = scored(xpufuse.optimize(tiny()))
    with pytest.warns(FallbackWarning, match=reason) as warned:
        assert not any(uses_our_operator(model, batch) for _ in range(2))
    assert len(warned) == 1


@pytest.fixture
def tokenizer():
    words = tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<zero>")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<end>"
    )


def texts(**lengths):
    generator = torch.Generator().manual_seed(0)

    def text(length):
        tokens = torch.randint(3, len(WORDS), (length,), generator=generator)
        return "".join(f" {WORDS[each]}" for each in tokens)

    rows = [{name: text(each + at % 2) for name, each in lengths.items()} for at in range(4)]
    return datasets.Dataset.from_list(rows)


def sft(model, options, **given):
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    data = texts(prompt=3, completion=4)
    config = trl.SFTConfig(**options)
    return trl.SFTTrainer(model, config, train_dataset=data, peft_config=lora, **given)


def dpo(model, options, **given):
    data = texts(prompt=3, chosen=4, rejected=2)
    return trl.DPOTrainer(model, args=trl.DPOConfig(**options), train_dataset=data, **given)


def grpo(model, options, **given):
    def reward(completions, **_):
        return [float(sum(map(ord, each)) % 7) for each in completions]

    config = trl.GRPOConfig(num_generations=4, max_completion_length=3, beta=0.1, **options)
    return trl.GRPOTrainer(model, reward, config, train_dataset=texts(prompt=3), **given)


@pytest.fixture
def trainer_of(tmp_path, tokenizer):
    """DPO and GRPO load their reference from the model's folder."""
    tiny().save_pretrained(tmp_path / "model")
    options = {"use_cpu": DEVICE == "cpu", "bf16": False, "max_steps": 2, "learning_rate": 1e-2}
    options |= {"per_device_train_batch_size": 4, "logging_steps": 1, "disable_tqdm": True}
    options |= {"output_dir": tmp_path / "output", "save_strategy": "no"}

    def make(method, prepare=lambda model: model, **given):
        transformers.set_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
        return method(prepare(model), options, processing_class=tokenizer, **given)

    return make


def logs_of(trainer):
    trainer.train()
    steps = [each for each in trainer.state.log_history if "loss" in each]
    steps[0].pop("rewards/accuracies", None)  # It compares two rewards that are 0 to rounding.
    return [{name: value for name, value in each.items() if "time" not in name} for each in steps]


@pytest.mark.parametrize(
    ("method", "is_optimized_first"), [(sft, False), (dpo, True), (grpo, True)]
)
def test_a_trainer_logs_what_stock_logs(method, is_optimized_first, trainer_of, request):
    if method is grpo:  # Each step of so short a model's generation would be traced.
        request.getfixturevalue("uncaptured")
        warnings.filterwarnings("ignore", ".*FLOPs captured")
    stock = logs_of(trainer_of(method))
    if is_optimized_first:
        trainer = trainer_of(method, xpufuse.optimize)
    else:
        xpufuse.optimize((trainer := trainer_of(method)).model)
    with xpufuse.record() as calls:
        ours = logs_of(trainer)
    for step, expected in zip(ours, stock, strict=True):
        assert step == pytest.approx(expected, rel=1e-3, abs=1e-5)
    # In each of two steps, by the policy and by its reference.
    scores = [each for each in calls if each.operator == "linear_log_probs"]
    assert len(scores) == (2 if method is sft else 4)
    assert all(each.implementation != "reference" for each in scores)
    if method is dpo:
        assert ours[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
        # The checkpoint calls the policy's block twice.
        assert [each.operator for each in calls].count("gated_mlp") == 2 * 3


def test_a_reference_follows_its_policy(trainer_of, uncaptured):
    trainer = trainer_of(dpo)
    for keep_logits in (True, False):
        xpufuse.optimize(trainer.model, keep_logits=keep_logits)
        trainer.evaluate(trainer.train_dataset)
        assert settings_of(trainer.ref_model.model).keep_logits is keep_logits
    xpufuse.restore(trainer.model)
    assert not any(map(settings_of, trainer.ref_model.modules()))


def test_a_reference_that_the_user_optimized_stays_as_it_is(trainer_of, uncaptured):
    reference = xpufuse.optimize(tiny(), keep_logits=False)
    trainer = trainer_of(dpo, xpufuse.optimize, ref_model=reference)
    trainer.evaluate(trainer.train_dataset)
    xpufuse.restore(trainer.model)
    assert settings_of(reference.model).keep_logits is False


def test_a_model_is_freed_at_once_before_any_trainer_is_imported(monkeypatch):
    monkeypatch.delitem(sys.modules, "transformers.trainer", raising=False)
    model, x = xpufuse.optimize(torch.nn.Linear(4, 4)), torch.ones(2, 4)
    model(x)
    with paused_collector():
        model(x)
        reference = weakref.ref(model)
        del model
        assert reference() is None
