"""Small random models of transformers, and ways to run them."""

import copy
import os

import torch
import transformers

from xpufuse import llm
from xpufuse.llm.layers import blocks_of

# `make test-cuda` sets it, for the tests of generation.
DEVICE = os.environ.get("XPUFUSE_TEST_DEVICE", "cpu")
VOCABULARY = 96
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    # Large enough for every layer to change the logits.
    "initializer_range": 0.2,
}


def tiny(kind="llama", attention=None, **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.to(DEVICE).eval()


def stock_and_optimized(kind="llama", attention=None, **changes):
    stock = tiny(kind, attention, **changes)
    return stock, llm.optimize(copy.deepcopy(stock))


def dequantized(model, stock):
    """A copy of `stock` with the model's values."""
    plain = copy.deepcopy(stock)
    for name, value in model.named_parameters():
        if isinstance(value, llm.QuantizedWeight):
            owner = plain.get_submodule(name.removesuffix(".weight"))
            owner.weight = torch.nn.Parameter(value.dequantize())
    return plain


def prompt(batch=1, length=5):
    """Rows after the first are padded on the left."""
    tokens = torch.randint(
        3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(1)
    )
    mask = (torch.arange(length) >= torch.arange(batch)[:, None]).long()
    return {"input_ids": (tokens * mask).to(DEVICE), "attention_mask": mask.to(DEVICE)}


def generate(model, batch=1, length=5, new=5, **options):
    torch.manual_seed(2)
    settings = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False} | options
    return model.generate(
        **prompt(batch, length), **settings, output_logits=True, return_dict_in_generate=True
    )


def assert_generate_alike(model, stock, **options):
    ours, theirs = generate(model, **options), generate(stock, **options)
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)


def objections(model):
    """Why single tokens ran the blocks' own code."""
    return {block.forward.objection for block in blocks_of(model)} - {None}
