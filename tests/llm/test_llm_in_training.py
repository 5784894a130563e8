"""Under xpufuse.optimize(), generate() decodes its tokens, and all other calls stay captured."""

import copy
import functools
import pickle
import weakref

import peft
import pytest
import torch
import transformers
from tiny_models import DEVICE, VOCABULARY, assert_generate_alike, generate, prompt, tiny
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import xpufuse
from xpufuse.capture.forward import region_of
from xpufuse.llm.decoding import decoder
from xpufuse.testing import captured_flops

pytestmark = pytest.mark.filterwarnings("error::xpufuse.FallbackWarning")

# Captured block by block, and whole.
DEEP, SHALLOW = 6, 1


@functools.cache
def _originals(depth):
    stock = tiny(num_hidden_layers=depth)
    return stock, xpufuse.optimize(copy.deepcopy(stock))


def pair(depth=DEEP):
    """Copies share their graphs, which spares each test a capture."""
    return copy.deepcopy(_originals(depth))


def decoded(model):
    return {each.kind: each.decoded for each in xpufuse.report(model).regions if each.decoded}


@pytest.fixture
def attempts(monkeypatch):
    """The class of each module that is traced."""
    kinds, attempt = [], decoder._attempt
    monkeypatch.setattr(decoder, "_attempt", lambda *x: kinds.append(x[1].key[0]) or attempt(*x))
    return kinds


def test_tokens_are_replayed_and_the_prompt_is_captured(replays, longer_recordings):
    stock, model = pair()
    for options in ({}, {"do_sample": True}, {"num_beams": 2}):
        assert_generate_alike(model, stock, batch=2, **options)
    assert (replays, longer_recordings) == ([1] * 12, {})
    report = xpufuse.report(model)
    groups = {each.kind: (each.captured, each.decoded) for each in report.regions}
    assert groups["LlamaForCausalLM"] == (0, 12)
    assert groups["LlamaDecoderLayer"] == (3 * DEEP * (torch.__version__ >= "2.6"), 0)
    assert report.captured_share > 0.9 or torch.__version__ < "2.6"
    assert not report.unreached_layers


@pytest.mark.parametrize("depth", [DEEP, SHALLOW])
def test_a_cache_goes_on_with_several_tokens_or_with_gradients(depth, replays):
    results, tokens = [], prompt(batch=2)["input_ids"]
    for model in pair(depth):
        cache = generate(model, batch=2, new=3).past_key_values
        with torch.no_grad():
            several = model(tokens, past_key_values=cache).logits
            model(tokens[:, 2:3], past_key_values=cache)
        model(tokens[:, 3:4], past_key_values=cache).logits.square().mean().backward()
        results.append([several, *(each.grad for each in model.parameters())])
    assert_close(*results, rtol=1e-4, atol=1e-4)
    assert replays == [1] * 3


def test_a_profile_counts_the_blocks_products():
    _, model = pair()
    with captured_flops() as flops:
        generate(model, batch=2, new=3)
    assert decoded(model) == {"LlamaDecoderLayer": 2 * DEEP}
    assert flops.share > 0.99 or torch.__version__ < "2.6"
    # For each of two sequences, the prompt's five tokens and two more.
    weights = sum(each.numel() for each in model.model.layers.parameters() if each.dim() == 2)
    assert flops.total >= 2 * weights * 2 * 7


def test_a_loop_like_grpo_records_once_and_samples_from_the_new_weights(attempts, replays):
    stock, model = pair()
    for step in range(3):
        for each in (stock, model):
            each.train().gradient_checkpointing_enable()
            each.gradient_checkpointing_disable()
            each.generation_config = copy.deepcopy(each.generation_config)
            for weight in each.parameters():
                weight.grad = weight.detach().sin() * (step + 1)
            torch.optim.SGD(each.parameters(), lr=0.02).step()
        assert_generate_alike(model, stock, batch=2, new=3, do_sample=True)
    assert (len(attempts), len(replays)) == (1 + DEEP, 6)

    for each in (stock, model):  # Among the hooks that checkpointing has left.
        each.model.embed_tokens.register_forward_hook(lambda _, __, out: -out)
    assert_generate_alike(model, stock, batch=2, new=3)
    assert decoded(model) == {"LlamaForCausalLM": 6, "LlamaDecoderLayer": 2 * DEEP}
    assert any("has a hook" in each for each in xpufuse.report(model).notes)


def test_a_generation_config_that_the_forward_reads_is_watched(replays):
    class Tempered(transformers.LlamaForCausalLM):
        @functools.wraps(transformers.LlamaForCausalLM.forward)
        def forward(self, **inputs):
            out = super().forward(**inputs)
            out.logits = out.logits * self.generation_config.max_length
            return out

    stock, model = pair()
    for length in (2, 3):
        for each in (stock, model):
            each.__class__ = Tempered
            each.generation_config = transformers.GenerationConfig(max_length=length)
        ours, theirs = (generate(each, batch=2, new=2).logits for each in (model, stock))
        assert_close(ours, theirs, rtol=1e-4, atol=1e-3)
    assert len(replays) == 2


def test_adapters_with_dropout_can_be_switched_off(attempts, replays):
    config = peft.LoraConfig(r=4, lora_dropout=0.5, init_lora_weights=False, task_type="CAUSAL_LM")
    stock = peft.get_peft_model(tiny(num_hidden_layers=DEEP), config).train()
    model = xpufuse.optimize(copy.deepcopy(stock))
    for _ in range(2):
        assert_generate_alike(model, stock, length=1, new=3, do_sample=True)
        with model.disable_adapter(), stock.disable_adapter():
            assert_generate_alike(model, stock, length=1, new=3)
    assert (attempts.count(transformers.LlamaForCausalLM), len(replays)) == (2, 8)


@pytest.mark.parametrize("is_ours", [True, False], ids=["dtype", "autocast"])
def test_in_16_bits_a_token_is_as_close_to_fp32_as_stocks(is_ours, recordings):
    stock, model = pair()
    if is_ours:
        xpufuse.optimize(model, dtype=torch.bfloat16)

    @torch.no_grad()
    def logits(model, is_cast):
        cache, tokens = transformers.DynamicCache(), prompt(length=3)["input_ids"].T
        with torch.autocast(DEVICE, torch.bfloat16, enabled=is_cast):
            return torch.cat([model(x[None], past_key_values=cache).logits for x in tokens])

    for _ in range(2):
        exact, theirs, ours = logits(stock, False), logits(stock, True), logits(model, not is_ours)
        assert ours.dtype == (torch.float32 if is_ours else torch.bfloat16)
        assert 1e-3 < (ours - exact).norm() < 2 * (theirs - exact).norm()
        for weight in (*stock.parameters(), *model.parameters()):
            weight.data.mul_(0.7)
    assert recordings.total() == 2 * 3 * DEEP


def test_what_the_recorder_declines_runs_as_before():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_heads": 2, "num_layers": 5}
    config = transformers.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    stock = transformers.T5ForConditionalGeneration(config).to(DEVICE).eval()
    model = xpufuse.optimize(copy.deepcopy(stock))
    assert_generate_alike(model, stock, batch=2, new=3)
    assert not decoded(model)
    assert any("T5Block has not decoded" in each for each in xpufuse.report(model).notes)


def test_copies_and_pickles_decode_with_their_own_weights(replays):
    stock, model = pair()
    generate(model, batch=2, new=1)  # Only the prompt, for which Dynamo marks the parameters.
    size = len(pickle.dumps(model))
    generate(model, batch=2, new=2)
    data = pickle.dumps(model)
    assert len(data) == size
    assert b"xpufuse.llm" not in data
    twins = [copy.deepcopy(model), pickle.loads(data)]
    shallow = copy.copy(model)
    shallow._modules = shallow._modules | {"lm_head": copy.deepcopy(stock.lm_head)}
    model.lm_head.weight.data.zero_()
    for twin in (*twins, shallow):
        assert_generate_alike(twin, stock, batch=2, new=2)
    assert len(replays) == 4


@pytest.mark.parametrize("undo", [xpufuse.restore, xpufuse.optimize])
def test_the_recordings_go_with_their_optimization(undo):
    _, model = pair()
    generate(model, batch=2, new=2)
    decoders = [region_of(each).decoder for each in (model, *model.model.layers)]
    assert all(each._states for each in decoders)
    undo(model)
    assert not any(each._states for each in decoders)


def test_weights_are_freed_at_once(without_collection):
    def storages(module):
        return [StorageWeakRef(each.untyped_storage()) for each in module.parameters()]

    generate(pair()[1], batch=2, new=2)  # Dynamo's traces are cycles.
    model = pair()[1]
    generate(model, batch=2, new=3)
    old = storages(model)
    model.half().float()
    assert all(each.expired() for each in old)

    generate(model, batch=2, new=3)
    old = storages(model.model.norm)
    model.model.norm.weight = torch.nn.Parameter(model.model.norm.weight.detach().clone())
    generate(model, batch=2, new=1)
    assert all(each.expired() for each in old)

    generate(model, batch=2, new=3)
    old, modules = storages(model), [weakref.ref(each) for each in model.modules()]
    del model
    assert not any(each() is not None for each in modules)
    assert all(each.expired() for each in old)
