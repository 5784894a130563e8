"""Replays of a whole model, and calls of several tokens, give stock's results."""

import copy
import inspect

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import (
    DEVICE,
    VOCABULARY,
    assert_generate_alike,
    generate,
    objections,
    prompt,
    stock_and_optimized,
    tiny,
)
from torch import nn

from xpufuse import llm
from xpufuse.llm.decoding import recording, static


@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt"])
@pytest.mark.parametrize("options", [{}, {"batch": 3}, {"num_beams": 2}])
def test_a_token_is_one_replay(kind, options, replays):
    stock, model = stock_and_optimized(kind, num_hidden_layers=3)
    assert_generate_alike(model, stock, **options)
    assert replays == [1] * 4


@pytest.mark.parametrize("kind", ["mistral", "gemma3_text"])
@pytest.mark.parametrize(
    "options", [{"batch": 2}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}]
)
def test_a_sliding_window_is_replayed_until_it_is_full(kind, options, replays):
    layers = {"layer_types": ["sliding_attention", "full_attention"]} if kind != "mistral" else {}
    stock, model = stock_and_optimized(kind, sliding_window=12, **layers)
    for new in (10, 3):
        ours, theirs = (generate(each, new=new, **options) for each in (model, stock))
        torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)
        for pair in zip(ours.past_key_values.layers, theirs.past_key_values.layers, strict=True):
            torch.testing.assert_close(*(each.keys for each in pair), rtol=1e-4, atol=1e-4)
            assert len({(type(x), int(x.get_seq_length()), frozenset(vars(x))) for x in pair}) == 1
    assert replays


def test_attention_to_an_unpadded_sequence_has_no_mask(monkeypatch):
    stock, model = stock_and_optimized()
    calls, attend = [], static._attend
    monkeypatch.setattr(static, "_attend", lambda *x, **y: calls.append(x) or attend(*x, **y))
    recording._recent.clear()
    assert_generate_alike(model, stock)
    assert calls


@pytest.mark.parametrize("name", ["model.layers.0", "model.embed_tokens", "model", "lm_head"])
def test_a_hook_suspends_the_replays_until_it_is_removed(name, replays):
    stock, model = stock_and_optimized()
    generate(model, new=2)

    def scale_a_weight(of):
        return lambda *_: of.model.layers[1].mlp.up_proj.weight.mul_(1.1) is None or None

    hooks = [x.get_submodule(name).register_forward_hook(scale_a_weight(x)) for x in (stock, model)]
    assert_generate_alike(model, stock, new=3)
    assert (replays, objections(model)) == ([1], set())
    assert "hook" in model.forward.objection
    for each in hooks:
        each.remove()
    assert_generate_alike(model, stock, new=3)
    assert replays == [1] * 3


def test_the_models_own_hooks_run_around_a_replay(replays):
    stock, model = stock_and_optimized()
    for each in (stock, model):
        each.register_forward_hook(lambda _, __, out: setattr(out, "logits", -out.logits))
    assert_generate_alike(model, stock)
    assert replays == [1] * 4


def test_hidden_states_suspend_the_replays_only_meanwhile(replays):
    stock, model = stock_and_optimized()
    generate(model, new=2)
    ours, theirs = (generate(x, output_hidden_states=True).hidden_states for x in (model, stock))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    replays.clear()
    assert_generate_alike(model, stock)
    assert replays == [1] * 4


def test_a_change_to_a_later_block_has_its_effect(replays):
    stock, model = stock_and_optimized(num_hidden_layers=3)
    for change in (
        lambda layers: setattr(layers[2].self_attn, "scaling", 0.01),
        lambda layers: layers[1].mlp.register_forward_hook(lambda _, __, out: -out),
        lambda layers: layers[1].mlp._forward_hooks.clear(),
        lambda layers: layers.insert(0, layers.pop(2)),
    ):
        generate(model, length=1, new=3)
        for each in (stock, model):
            change(each.model.layers)
        assert_generate_alike(model, stock, length=1, new=3)
    assert replays


def test_a_change_outside_the_blocks_has_its_effect(replays):
    stock, model = stock_and_optimized()
    for change in (
        lambda each: setattr(each.model.rotary_emb, "attention_scaling", 2.0),
        lambda each: setattr(each.model.rotary_emb, "inv_freq", each.model.rotary_emb.inv_freq * 3),
        lambda each: setattr(each.lm_head.weight, "data", -each.lm_head.weight.data),
        lambda each: setattr(each.model, "norm", nn.Tanh().eval()),
    ):
        generate(model, new=2)
        for each in (stock, model):
            change(each)
        assert_generate_alike(model, stock, new=3)
    assert len(replays) == 4 * 3


def _scaled_by(before, after):
    """A model's forward, whose logits depend on the call's mask and cache."""

    def forward(self, **given):
        factor = before(given["attention_mask"], given["past_key_values"])
        out = transformers.LlamaForCausalLM.forward(self, **given)
        out.logits = out.logits * factor * after(given["past_key_values"])
        return out

    return forward


# The batch size, and what is read before and after the blocks.
READERS = {
    "mask's length": (2, lambda mask, _: mask.shape[1], lambda _: 1),
    "mask's end": (2, lambda mask, _: mask[:, -1, None, None], lambda _: 1),
    "length as a number": (1, lambda _, cache: len(range(cache.get_seq_length())), lambda _: 1),
    "later length": (1, lambda *_: 1, lambda cache: cache.get_seq_length()),
    "keys": (1, lambda *_: 1, lambda cache: cache.layers[0].keys.sum()),
}


@pytest.mark.parametrize(("batch", "before", "after"), READERS.values(), ids=READERS)
@torch.no_grad()
def test_a_model_that_could_notice_the_room_is_not_replayed(batch, before, after, replays):
    results, inputs = [], prompt(batch, length=6)
    for model in stock_and_optimized(num_hidden_layers=1):
        model.__class__ = type("Own", (type(model),), {"forward": _scaled_by(before, after)})
        options = {"past_key_values": transformers.DynamicCache()}
        for start, end in (0, 4), (4, 5), (5, 6):
            options["attention_mask"] = inputs["attention_mask"][:, :end]
            results.append(model(input_ids=inputs["input_ids"][:, start:end], **options).logits)
    torch.testing.assert_close(results[:3], results[3:], rtol=1e-4, atol=1e-4)
    assert model.forward.objection
    assert not (replays or objections(model))


LONG_ROPE = {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8}


@pytest.mark.parametrize(("kind", "factors"), [("dynamic", {}), ("longrope", LONG_ROPE)])
def test_frequencies_that_follow_the_length_have_their_effect(kind, factors, recordings, replays):
    scaling = {"rope_type": kind, "factor": 4.0, "original_max_position_embeddings": 7, **factors}
    stock = tiny(rope_scaling=scaling, max_position_embeddings=28 if factors else 7)
    model = llm.optimize(copy.deepcopy(stock))
    assert_generate_alike(model, stock)
    assert sum(recordings.values()) == 2 * 4
    branches = "if seq_len > original_max" in inspect.getsource(transformers.modeling_rope_utils)
    assert len(replays) == (0 if branches or kind == "dynamic" else 4), model.forward.objection


@pytest.mark.parametrize("options", [{"return_dict": False}, {"inputs_embeds": True}])
@torch.no_grad()
def test_other_forms_of_call_are_replayed(options, replays):
    results = []
    for model in stock_and_optimized(num_hidden_layers=1):
        cache = transformers.DynamicCache()
        for ids in prompt(length=3)["input_ids"].split(1, 1):
            embedded = {"inputs_embeds": model.model.embed_tokens(ids)}
            given = embedded if "inputs_embeds" in options else {"input_ids": ids, **options}
            out = model(**given, past_key_values=cache)
            assert out[1] is cache
        results.append(out)
    torch.testing.assert_close(results[0][0], results[1][0], rtol=1e-4, atol=1e-4)
    assert (type(results[0]), len(results[0]), replays) == (type(out), len(out), [1, 1])


@torch.no_grad()
def test_a_model_that_stops_changing_is_replayed(replays):
    _, model = stock_and_optimized(num_hidden_layers=1)
    for model.model.layers[0].self_attn.scaling in (0.1, 0.2, 0.3, 0.4, 0.5):
        model(prompt()["input_ids"])
    generate(model, new=2)
    assert replays == [1]


def test_an_assistants_changing_settings_make_no_new_recordings(recordings):
    _, model = stock_and_optimized(num_hidden_layers=1)
    for model.generation_config.num_assistant_tokens in range(1, 4):
        generate(model, new=2)
    assert list(recordings.values()) == [3]


def test_like_blocks_and_prompts_of_all_lengths_share_one_graph(longer_recordings):
    stock, model = stock_and_optimized()
    for length in (2, 9, 40, 300):
        assert_generate_alike(model, stock, length=length, new=1)
    assert list(longer_recordings.values()) == [4, 4]
    assert len({each.program for each in longer_recordings}) == 1


def test_an_assistants_tokens_are_checked_in_one_replay(replays):
    stock, model = stock_and_optimized()
    assistant = copy.deepcopy(stock)
    assistant.generation_config.update(assistant_confidence_threshold=0, num_assistant_tokens=2)
    assert_generate_alike(model, stock, new=12, assistant_model=assistant)
    assert sum(each > 1 for each in replays) >= 3
    assert not objections(model)


@pytest.fixture(scope="module")
def models():
    return stock_and_optimized()


@settings(derandomize=True, max_examples=12, deadline=None, database=None)
@given(
    steps=st.lists(st.tuples(st.sampled_from([1, 1, 2, 3, 90]), st.integers(0, 2)), max_size=8),
    padding=st.integers(0, 1),
)
@torch.no_grad()
def test_any_sequence_of_calls_and_crops(models, steps, padding):
    caches = transformers.DynamicCache(), transformers.DynamicCache()
    for tokens, cropped in [(4, 0), *steps]:
        ids = torch.randint(VOCABULARY, (2, tokens), device=DEVICE)
        mask = torch.ones(2, caches[0].get_seq_length() + tokens, device=DEVICE)
        mask[1, :padding] = 0
        logits = [
            model(ids, attention_mask=mask, past_key_values=cache).logits[:, -1]
            for model, cache in zip(models, caches, strict=True)
        ]
        torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)
        for cache in caches if 0 < cropped <= tokens else ():
            cache.crop(-cropped)
    assert not (objections(models[1]) or models[1].forward.objection)


class Block(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.layer = body, nn.Linear(8, 8)

    def forward(self, x):
        return self.body(self.layer(x))


BODIES = {
    "several or one": (lambda y: y.cumsum(1) if y.shape[1] > 1 else -y, True),
    "length as an argument": (
        lambda y: y + torch.arange(y.shape[1], device=y.device)[:, None],
        True,
    ),
    "later tokens": (lambda y: y + y[:, 50:].sum(1, keepdim=True), True),
    "threshold": (lambda y: y if y.shape[1] > 4 else -y, False),
    "part's length": (lambda y: y if y[:, 1:].shape[1] == 1 else -y, False),
    "chunks": (lambda y: torch.cat([each.flip(1) for each in y.split(50, 1)], 1), False),
}


@pytest.mark.parametrize(("body", "is_recorded"), BODIES.values(), ids=BODIES)
@torch.no_grad()
def test_a_prompt_is_recorded_only_if_that_serves_every_length(body, is_recorded):
    stock = nn.ModuleList([Block(body)]).to(DEVICE).eval()
    model = llm.optimize(copy.deepcopy(stock))
    for tokens in (2, 8, 70):
        x = torch.randn(2, tokens, 8, device=DEVICE)
        torch.testing.assert_close(model[0](x), stock[0](x))
    assert bool(objections(model)) != is_recorded


@torch.no_grad()
def test_blocks_that_differ_in_a_number_do_not_share_a_graph():
    stock = (
        nn.ModuleList([Block(lambda y, by=by: y * by) for by in (1, 2, 2, 0.5)]).to(DEVICE).eval()
    )
    model, x = llm.optimize(copy.deepcopy(stock)), torch.randn(1, 1, 8, device=DEVICE)
    torch.testing.assert_close([each(x) for each in model], [each(x) for each in stock])
    assert not objections(model)
