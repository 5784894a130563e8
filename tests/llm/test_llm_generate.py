"""generate() after llm.optimize(), beside the stock model's."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from tiny_models import (
    DEVICE,
    assert_generate_alike,
    dequantized,
    generate,
    objections,
    prompt,
    stock_and_optimized,
    tiny,
)

import xpufuse
from xpufuse import llm

STRATEGIES = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 20},
    "beams": {"num_beams": 3},
    "padded batch": {"batch": 3},
    "static cache": {"batch": 2, "cache_implementation": "static", "disable_compile": True},
    "past the cache's spare room": {"length": 250, "new": 10},
    "prompt of one token": {"length": 1},
    "prompt lookup": {"prompt_lookup_num_tokens": 2, "length": 30, "new": 12},
}


@pytest.mark.parametrize("options", STRATEGIES.values(), ids=STRATEGIES)
def test_every_strategy_gives_stocks_tokens(options, recordings):
    stock, model = stock_and_optimized()
    assert_generate_alike(model, stock, **options)
    assert recordings
    assert not objections(model)


def test_assisted_decoding(recordings):
    stock, model = stock_and_optimized()
    assistant = llm.optimize(copy.deepcopy(stock), weights="int4")
    assistant.generation_config.assistant_confidence_threshold = 0
    assisted = generate(model, new=12, assistant_model=assistant)
    assert assisted.sequences.tolist() == generate(stock, new=12).sequences.tolist()
    assert sum(recordings.values()) > 12


@pytest.mark.parametrize(
    ("kind", "attention", "changes"),
    [
        ("llama", "eager", {}),
        ("gpt2", "sdpa", {"scale_attn_by_inverse_layer_idx": True}),
        ("mistral", "sdpa", {"sliding_window": 7}),
        ("qwen3", "sdpa", {}),
        ("gemma2", "eager", {"sliding_window": 7}),
        ("gpt_neox", "sdpa", {}),
    ],
)
def test_other_architectures_are_recognised(kind, attention, changes, recordings):
    stock, model = stock_and_optimized(kind, attention, **changes)
    assert_generate_alike(model, stock, batch=2)
    assert sum(recordings.values()) == 2 * 4
    assert not objections(model)


def test_an_unrecognised_model_runs_unchanged_and_quietly(recordings, capfd):
    stock, model = stock_and_optimized("bloom")
    assert_generate_alike(model, stock, new=8)
    assert not recordings
    assert "Traceback" not in capfd.readouterr().err


def test_new_prompt_lengths_reuse_the_recordings(recordings):
    stock, model = stock_and_optimized()
    for length in (2, 9, 40):
        assert_generate_alike(model, stock, length=length)
    assert list(recordings.values()) == [3 * 4] * 2


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.parametrize("weights", ["int8", "int4", "nf4"])
def test_quantized_models_compute_with_their_own_values(kind, weights, recordings):
    stock = tiny(kind, tie_word_embeddings=True)
    model = llm.optimize(copy.deepcopy(stock), weights=weights)
    kinds = [each.kind for each in model.parameters() if isinstance(each, llm.QuantizedWeight)]
    assert kinds == [weights] * (14 if kind == "llama" else 8) + ["int8"]
    assert type(model.get_input_embeddings().weight) is torch.nn.Parameter
    assert_generate_alike(model, dequantized(model, stock), batch=2)
    assert recordings


def test_padded_groups_are_recorded(recordings):
    stock = tiny()
    model = llm.optimize(copy.deepcopy(stock), weights="int4", group_size=20)
    assert_generate_alike(model, dequantized(model, stock))
    assert recordings
    assert not objections(model)


def test_a_replay_makes_the_kernel_calls_of_its_graph_without_python(monkeypatch):
    model = llm.optimize(tiny(), weights="int4", head=None)
    with xpufuse.force_kernels(), xpufuse.record() as calls:
        one_by_one = generate(model)
    ours = {call.operator for call in calls if call.backend != "torch"}
    assert ours >= {"rms_norm", "rotary_embedding", "quantized_linear"}

    with xpufuse.force_kernels():
        generate(model)
        kernels = xpufuse.runtime.backends.backend_for(DEVICE).kernels
        for name in dir(kernels) if DEVICE == "cpu" else ():  # A graph may be recorded anew.
            if name.startswith(("quantized_", "rotary", "row_norm", "write_paged")):
                monkeypatch.delattr(kernels, name)
        torch.testing.assert_close(generate(model).logits, one_by_one.logits, rtol=0, atol=0)


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_as_accurate_as_stocks(autocast, recordings):
    stock = tiny(initializer_range=0.05)
    model = llm.optimize(copy.deepcopy(stock), torch.bfloat16)
    assert {each.dtype for each in model.parameters()} == {torch.bfloat16}
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32

    def last_logits(each):
        tokens = prompt()["input_ids"]
        cache = each(tokens).past_key_values
        return each(tokens[:, :1], past_key_values=cache).logits.double()

    with torch.no_grad():
        exact = last_logits(stock.bfloat16().double())
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            ours, theirs = last_logits(model), last_logits(stock.bfloat16())
    assert (ours - exact).norm() < 2 * (theirs - exact).norm()
    assert recordings


def test_adapters_stay_exact_and_keep_their_effect(recordings, replays):
    stock = tiny()
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    stock = peft.get_peft_model(stock, settings).eval()
    model = llm.optimize(copy.deepcopy(stock), weights="nf4")
    assert {type(each) for each in model.parameters() if each.requires_grad} == {torch.nn.Parameter}
    stock = dequantized(model, stock)
    assert_generate_alike(model, stock)
    with model.disable_adapter(), stock.disable_adapter():
        assert_generate_alike(model, stock)
    assert (len(recordings), len(replays)) == (4, 8)


def test_copies_have_weights_and_recordings_of_their_own(recordings):
    stock, model = stock_and_optimized()
    generate(model)
    file = io.BytesIO()
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model.model.layers[0].mlp.up_proj.weight.data.zero_()
    for each in copies:
        assert_generate_alike(each, stock)
    assert len(recordings) == 6


def test_threads_share_a_model():
    stock, model = stock_and_optimized()
    lengths = range(2, 8)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda length: generate(model, length=length, new=10), lengths))
    for length, ours in zip(lengths, results, strict=True):
        theirs = generate(stock, length=length, new=10)
        torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)


def test_collecting_attention_weights_suspends_the_replays_only_meanwhile(recordings):
    stock, model = stock_and_optimized(attention="eager")
    generate(model)
    ours, theirs = (generate(each, output_attentions=True).attentions for each in (model, stock))
    torch.testing.assert_close(ours, theirs)
    assert sum(recordings.values()) == 2 * 4
    assert_generate_alike(model, stock)
    assert sum(recordings.values()) > 2 * 4


def test_experts_that_stay_unquantized_draw_a_warning():
    model = tiny()
    model.model.layers[0].mlp.experts = torch.nn.Parameter(torch.ones(81, 128, 64))
    with pytest.warns(UserWarning, match="90% of the blocks' weights .* stay unquantized"):
        llm.optimize(model, weights="int8")


@pytest.mark.slow
def test_explaining_a_model_leaves_it_decoding(replays):
    stock, model = stock_and_optimized(num_hidden_layers=1)
    assert xpufuse.explain(model, prompt()["input_ids"]).fused
    assert_generate_alike(model, stock)
    assert replays == [1] * 4


def test_training_is_unchanged():
    stock, model = stock_and_optimized()
    tokens = prompt(length=1)["input_ids"]
    for each in (stock, model):
        each(tokens).logits.square().sum().backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)
    assert model.state_dict().keys() == stock.state_dict().keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": "int3"}, "weights is 'int3' but must be 'int8', 'int4', 'nf4' or None"),
        ({"dtype": "int4"}, "dtype is 'int4' but must be torch.float32"),
        ({"weights": "int4", "group_size": 0}, r"q_proj\.weight: .*group_size is 0"),
        ({"weights": "int4"}, r"layers\.1\.mlp\.up_proj\.weight: .* the value inf"),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(arguments, message):
    model = tiny()
    model.model.layers[1].mlp.up_proj.weight.data[3, 4] = torch.inf
    with pytest.raises(xpufuse.ArgumentError, match=message):
        llm.optimize(model, **arguments)
    assert {type(each) for each in model.parameters()} == {torch.nn.Parameter}
