"""PEFT's adapters on a model that llm.optimize() has changed: merging, and switching."""

import copy
import functools
import gc
import weakref

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import assert_generate_alike, generate, prompt, tiny
from torch.testing import assert_close

import xpufuse
from xpufuse import ArgumentError, llm
from xpufuse.llm.decoding import decoder
from xpufuse.llm.requantizing import requantize
from xpufuse.testing.conformance.quantized_problems import Layer

pytestmark = pytest.mark.filterwarnings("ignore:Merging rounds")

LAYERS = ["q_proj", "down_proj"]
ADAPTERS = {
    "lora": peft.LoraConfig(r=4, target_modules=LAYERS),
    "dora": peft.LoraConfig(r=4, target_modules=LAYERS, use_dora=True),
    "ia3": peft.IA3Config(target_modules=LAYERS, feedforward_modules=LAYERS[1:]),
    "conv1d": peft.LoraConfig(r=4, target_modules=["c_attn", "c_fc"], fan_in_fan_out=True),
}


def adapted(weights="nf4", adapter="lora", dtype=None):
    base = tiny("gpt2" if adapter == "conv1d" else "llama", num_hidden_layers=1)
    model = peft.get_peft_model(
        llm.optimize(base, dtype, weights), copy.deepcopy(ADAPTERS[adapter])
    )
    for each in model.parameters():
        if each.requires_grad:
            each.data += 0.05 * torch.randn_like(each)
    return model.eval()


def values(model):
    """Of all the quantized weights, as one vector."""
    weights = [each for each in model.parameters() if isinstance(each, llm.QuantizedWeight)]
    return torch.cat([each.dequantize(torch.float32).flatten() for each in weights])


def share_kept(change, update):
    return float((change * update).sum() / update.square().sum())


def logits(model):
    return model(**prompt()).logits


@settings(max_examples=25, derandomize=True, database=None, deadline=None)
@given(
    kind=st.sampled_from(["int8", "int4", "nf4"]),
    group_size=st.sampled_from([7, 32, 128]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    steps=st.sampled_from([0.03, 0.3, 30]),
)
def test_requantizing_keeps_the_format_and_a_change_of_any_size(kind, group_size, flags, steps):
    factors = 1.0 if kind == "nf4" or not flags[2] else -1.0
    weight, before = Layer(kind, 300, 200, group_size, *flags[:2], factors=factors).on("cpu")
    step = (before.max() - before.min()) / (255 if kind == "int8" else 15)
    update = torch.randn(300, 200, generator=torch.Generator().manual_seed(0)) * steps * step
    state, result = torch.get_rng_state(), requantize(weight, update)
    assert torch.get_rng_state().equal(state)
    assert share_kept(result.dequantize() - before, update) == pytest.approx(1, abs=0.1)
    assert (result.dequantize() - before - update).std() < step * (0.5 + steps / 2)
    for name in ("kind", "group_size", "symmetric", "is_reordered", "stored_bytes"):
        assert getattr(result, name) == getattr(weight, name)
    assert requantize(weight, torch.zeros_like(update)).dequantize().equal(before)


@pytest.mark.parametrize(
    ("weights", "adapter", "safe"),
    [
        ("int8", "lora", False),
        ("int4", "lora", True),
        ("nf4", "dora", False),
        ("int4", "dora", True),
        ("int8", "ia3", False),
        ("nf4", "conv1d", False),
    ],
)
def test_a_merged_model_keeps_the_update_and_is_saved(weights, adapter, safe, tmp_path):
    model = adapted(weights, adapter)
    before, expected = values(model), logits(model)
    exact = llm.dequantize(copy.deepcopy(model)).merge_and_unload(safe_merge=safe)
    assert_close(logits(exact), expected, rtol=1e-4, atol=1e-4)

    with pytest.warns(UserWarning, match=r"llm\.dequantize"):
        merged = model.merge_and_unload(safe_merge=safe)
    names = [name for name, each in merged.named_parameters() if type(each) is llm.QuantizedWeight]
    wanted = torch.cat([exact.get_parameter(name).flatten() for name in names])
    assert share_kept(values(merged) - before, wanted - before) == pytest.approx(1, abs=0.1)

    for name, each, load in [
        ("rounded", merged, lambda folder: llm.load(folder, head="int8")),
        ("exact", exact, transformers.AutoModelForCausalLM.from_pretrained),
    ]:
        each.save_pretrained(tmp_path / name)
        assert_close(logits(load(tmp_path / name).to(each.device)), logits(each))
    assert_generate_alike(merged, llm.dequantize(copy.deepcopy(merged)), new=2)


@pytest.mark.parametrize("adapter", ["lora", "dora"])
def test_unmerging_gives_back_the_very_weights(adapter):
    model = adapted("int4", adapter, torch.bfloat16)
    before = values(model)
    model.add_adapter("other", peft.LoraConfig(target_modules=LAYERS, init_lora_weights=False))
    model.merge_adapter(["other"])
    model.merge_adapter(["default"])
    assert not values(model).equal(before)
    with pytest.raises(ArgumentError, match="unmerge_adapter"):
        llm.dequantize(model)
    model.float().unmerge_adapter()
    assert values(model).equal(before)
    assert {each.dtype for each in model.parameters()} == {torch.float32}
    assert values(model.unload()).equal(before)


@torch.no_grad()
def test_disabling_a_merged_adapter_unmerges_it():
    model = adapted()
    with model.disable_adapter():
        expected = logits(model)
    model.merge_adapter()
    with model.disable_adapter():
        assert_close(logits(model), expected)


def test_unmerging_keeps_weights_that_were_loaded_meanwhile():
    model, other = adapted("int8"), adapted("int8")
    before = values(other)
    for each in (model, other):
        each.merge_adapter()
    model.load_state_dict(other.state_dict())
    model.unmerge_adapter()
    assert_close(values(model), before, rtol=0, atol=0.02)


@pytest.mark.parametrize("safe", [False, True])
def test_a_broken_adapter_leaves_its_layer_as_it_was(safe):
    model = adapted()
    before, layer = values(model), model.base_model.model.model.layers[0].self_attn.q_proj
    layer.lora_B["default"].weight.data[0] = torch.nan
    with pytest.raises(ValueError, match=r"NaN|nan"):
        model.merge_adapter(safe_merge=safe)
    assert values(model).equal(before)
    assert not layer.merged


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("option", ["modules_to_save", "target_modules"])
def test_a_quantized_output_layer_is_trained_and_saved(option, tmp_path):
    base = llm.optimize(tiny(num_hidden_layers=1), weights="nf4")
    options = {"target_modules": ["q_proj"], option: ["lm_head"]}
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(**options))
    logits(model).square().mean().backward()
    assert all(each.grad is not None for each in model.parameters() if each.requires_grad)
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path)
    assert_close(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model))


def test_sizes_and_counts():
    stock = peft.get_peft_model(tiny(), copy.deepcopy(ADAPTERS["lora"]))
    model = llm.optimize(copy.deepcopy(stock), weights="nf4", head=None)
    count = len(values(model))
    for buffers in (True, False):
        saved = stock.get_memory_footprint(buffers) - model.get_memory_footprint(buffers)
        assert saved == count * (32 - 4.5) / 8
    assert model.num_parameters() == stock.num_parameters()
    assert model.get_nb_trainable_parameters() == stock.get_nb_trainable_parameters()


def with_adapters(count, **options):
    config = peft.LoraConfig(r=4, target_modules=LAYERS, init_lora_weights=False, **options)
    stock = peft.get_peft_model(tiny(num_hidden_layers=1), config, "0")
    for name in range(1, count):
        stock.add_adapter(str(name), copy.deepcopy(config))
    return stock.eval(), llm.optimize(copy.deepcopy(stock))


def test_switching_between_adapters_records_each_once(recordings, replays):
    stock, model = with_adapters(2)
    for _ in range(3):
        for name in "01":
            for each in (stock, model):
                each.train().set_adapter(name)
                each.eval()
            assert_generate_alike(model, stock, new=3)
        with model.disable_adapter(), stock.disable_adapter():
            assert_generate_alike(model, stock, new=3)
    assert (list(recordings.values()), len(replays)) == ([6, 6, 6], 18)


def test_a_list_that_replaced_an_equal_one_is_watched(recordings):
    stock, model = with_adapters(2)
    for names in (["0"], ["0"]):
        for each in (stock, model):
            each.base_model.set_adapter(names)
        assert_generate_alike(model, stock, new=2)
    assert list(recordings.values()) == [2]
    names[0] = "1"
    assert_generate_alike(model, stock, new=2)


def test_few_states_are_kept_and_no_deleted_adapter(monkeypatch):
    monkeypatch.setattr(decoder, "MOST_STATES", 2)
    _, model = with_adapters(3)
    block, made = model.base_model.model.model.layers[0], []
    for name in "012":
        model.set_adapter(name)
        generate(model, length=1, new=2)
        made.append(weakref.ref(block.forward.decoder._states[0]))
    gc.collect()
    assert [each() is None for each in made] == [True, False, False]
    deleted = weakref.ref(block.self_attn.q_proj.lora_A["1"].weight)
    model.delete_adapter("1")
    generate(model, length=1, new=2)
    gc.collect()
    assert deleted() is None


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_loop_that_generates_in_training_mode_records_once(dropout, recordings):
    """As GRPO does."""
    stock, model = with_adapters(1, lora_dropout=dropout)
    for _ in range(3):
        assert_generate_alike(model.train(), stock.train(), new=3)
        for each in (stock, model):
            each.gradient_checkpointing_enable({"use_reentrant": True})
            with torch.no_grad(), each.disable_adapter():
                logits(each)
            torch.manual_seed(0)
            logits(each).square().mean().backward()
            torch.optim.SGD(each.parameters(), lr=0.01).step()
            each.gradient_checkpointing_disable()
    assert sum(recordings.values()) == 6
    assert len(recordings) <= 2  # The first checkpointing adds an attribute.


def test_restore_ends_the_recordings_even_under_a_trainers_wrapper(recordings, replays):
    model = llm.optimize(tiny(num_hidden_layers=1), weights="int4")
    before = values(model)
    model.forward = functools.update_wrapper(functools.partial(model.forward), model.forward)
    expected = generate(model, new=2).logits
    assert_close(generate(xpufuse.restore(model), new=2).logits, expected, rtol=1e-4, atol=1e-4)
    assert (recordings.total(), replays) == (1, [1])
    assert "forward" not in vars(model.model.layers[0])
    assert values(model).equal(before)


def test_kbit_preparation_turns_checkpointing_on():
    model = llm.optimize(tiny(num_hidden_layers=1), torch.bfloat16, "nf4")
    plain = llm.dequantize(copy.deepcopy(model))
    assert peft.prepare_model_for_kbit_training(model).is_gradient_checkpointing
    assert {(each.dtype, each.requires_grad) for each in model.parameters()} == {
        (torch.bfloat16, False)
    }
    assert not peft.prepare_model_for_kbit_training(plain).is_gradient_checkpointing
