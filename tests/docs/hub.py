"""Tiny stand-ins for models on the Hub, each in a folder of its name, which takes precedence."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = [*map(str, range(30)), "unknown", "end"]
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}


def save_tokenizer(folder):
    words = Tokenizer(models.WordLevel({x: at for at, x in enumerate(WORDS)}, unk_token="unknown"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="end", pad_token="end"
    )
    tokenizer.save_pretrained(folder)


def save_llama(folder, depth):
    config = transformers.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=depth, **SIZES)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    save_tokenizer(folder)


def save_bert(folder, depth):
    config = transformers.BertConfig(vocab_size=len(WORDS), num_hidden_layers=depth, **SIZES)
    transformers.BertModel(config).save_pretrained(folder)
    save_tokenizer(folder)


def save_unet(folder, _):
    from diffusers import UNet2DModel

    UNet2DModel(
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        block_out_channels=(8,),
        layers_per_block=1,
        norm_num_groups=2,
    ).save_pretrained(folder)


SAVERS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": save_llama,
    "google-bert/bert-base-uncased": save_bert,
    "sentence-transformers/all-MiniLM-L6-v2": save_bert,
    "google/ddpm-cifar10-32": save_unet,
}


def save_those_named_in(code, depth):
    torch.manual_seed(0)
    for name, save in SAVERS.items():
        if name in code:
            save(name, depth)
