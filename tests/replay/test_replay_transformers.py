"""Deep stacks as transformers makes them: the blocks share a graph, and each has its recordings."""

import pytest
import torch
from comparing import DEVICE, Subject, compare
from training import descend, gradients

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.skipif(
    torch.__version__ < "2.6", reason="Dynamo cannot trace the masks and caches of transformers 5"
)

VOCABULARY, BLOCKS, STEPS = 40, 4, 4
SIZES = {"hidden_size": 16, "num_hidden_layers": BLOCKS, "num_attention_heads": 2}


def bert():
    config = transformers.BertConfig(vocab_size=VOCABULARY, intermediate_size=32, **SIZES)
    return transformers.BertForMaskedLM(config)


def gpt2():
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**tokens, **SIZES))


def llama_with_lora():
    sizes = {"intermediate_size": 32, "num_key_value_heads": 1, **SIZES}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes))
    adapters = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, adapters)


# BERT's encoder holds only its blocks, so it is one segment, and the embeddings are another.
@pytest.mark.parametrize(
    ("build", "segments"), [(bert, 2), (gpt2, BLOCKS), (llama_with_lora, BLOCKS)]
)
def test_training_keeps_each_steps_logits_and_cache(build, segments):
    def script(model):
        for _ in range(STEPS):
            tokens = torch.randint(VOCABULARY, (2, 8)).to(DEVICE)
            model.zero_grad()
            out = model(input_ids=tokens, labels=tokens)
            out.loss.backward()
            descend(model)
            cache = getattr(out.get("past_key_values"), "layers", ())
            yield out.loss, out.logits, [(x.keys, x.values) for x in cache], gradients(model)

    counts = compare(Subject(lambda: build().train()), script)
    assert counts["forward"] == counts["backward"] >= 2 * segments
    assert counts["recordings"] == counts["forward"]


@pytest.mark.skipif(torch.__version__ < "2.8", reason="nothing is replayed under a checkpoint")
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_each_checkpointed_block_is_replayed_three_times(use_reentrant):
    def script(model):
        model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
        for _ in range(STEPS):
            tokens = torch.randint(VOCABULARY, (2, 8)).to(DEVICE)
            model.zero_grad()
            loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
            descend(model)
            yield loss, gradients(model)

    counts = compare(Subject(lambda: llama_with_lora().train()), script)
    assert counts["backward"] == 2 * counts["forward"] >= 4 * BLOCKS
