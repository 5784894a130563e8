"""Models of transformers. Most have one layer of each of their kinds. Those with three or more are
deep enough to be captured a block at a time."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.survey.architecture import Architecture, Batch, Checkpointing

VOCABULARY, LENGTH, IMAGE_TOKEN = 64, 10, 3

WIDTHS = dict(hidden_size=32, num_attention_heads=2, num_hidden_layers=1)
LAYERS = dict(WIDTHS, intermediate_size=48)
TOKENS = dict(vocab_size=VOCABULARY, pad_token_id=0, bos_token_id=1, eos_token_id=2)
TEXT = dict(LAYERS, **TOKENS, max_position_embeddings=16)
DECODER = dict(TEXT, num_key_value_heads=1, head_dim=16)
WINDOWED = dict(
    DECODER,
    num_hidden_layers=2,
    sliding_window=4,
    layer_types=["sliding_attention", "full_attention"],
)
EXPERTS = dict(DECODER, num_experts_per_tok=2)
SEQ2SEQ = dict(
    TOKENS,
    d_model=32,
    decoder_start_token_id=1,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
)
T5 = dict(TOKENS, d_model=32, d_kv=16, d_ff=48, num_heads=2, num_layers=1, decoder_start_token_id=0)
VISION = dict(LAYERS, image_size=16, patch_size=8)
WAVES = dict(
    LAYERS,
    **TOKENS,
    conv_dim=(16, 16),
    conv_stride=(5, 2),
    conv_kernel=(10, 3),
    num_conv_pos_embeddings=8,
    num_conv_pos_embedding_groups=2,
    mask_time_prob=0.0,  # Its masks come from NumPy's generator.
    layerdrop=0.0,
)
STATES = dict(TOKENS, hidden_size=32, num_hidden_layers=1, state_size=8)


def _tokens(length: int = LENGTH) -> Tensor:
    return torch.randint(IMAGE_TOKEN + 1, VOCABULARY, (2, length))


def _text() -> Batch:
    tokens = _tokens()
    return dict(input_ids=tokens, labels=tokens)


def _padded_text() -> Batch:
    tokens, mask = _tokens(), torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 3]])
    labels = tokens.where(mask, -100)
    return dict(input_ids=tokens * mask, attention_mask=mask.long(), labels=labels)


def _translations() -> Batch:
    return dict(_padded_text(), labels=_tokens(7))


def _images() -> Batch:
    return dict(pixel_values=torch.randn(4, 3, 16, 16), labels=torch.randint(10, (4,)))


def _waves() -> Batch:
    return dict(input_values=torch.randn(2, 200), labels=_tokens(5))


def _captions() -> Batch:
    return dict(_text(), pixel_values=torch.randn(2, 3, 16, 16))


def _pairs() -> Batch:
    tokens = torch.cat([_tokens(), _tokens()])
    tokens[:, -1] = TOKENS["eos_token_id"]
    return dict(input_ids=tokens, pixel_values=torch.randn(4, 3, 16, 16))


def _prompts_with_images() -> Batch:
    batch = _captions()
    batch["input_ids"][:, 1:5] = IMAGE_TOKEN
    return batch


def _checkpoint(model: Any, is_reentrant: bool) -> None:
    enable = getattr(model, "activation_checkpointing_enable", None)
    (enable or model.gradient_checkpointing_enable)({"use_reentrant": is_reentrant})


def _model(
    family: str,
    name: str,
    batch: Callable[[], Batch],
    sizes: dict[str, Any],
    options: dict[str, Any] | None = None,
    **more: Any,
) -> Architecture:
    def build() -> nn.Module:
        import transformers

        transformers.logging.set_verbosity_error()
        kind = getattr(transformers, name)
        return kind(kind.config_class(**copy.deepcopy(sizes | more)))

    def run(model: nn.Module, batch: Batch) -> tuple[Tensor, Any]:
        output = model(**batch, **(options or {}))
        return output.loss, {key: value for key, value in output.items() if key != "loss"}

    return Architecture("transformers", family, build, batch, run, _checkpoint)


def _decoder(name: str, sizes: dict[str, Any] = DECODER, **more: Any) -> Architecture:
    return _model("decoder", name, _text, sizes, **more)


def _experts(name: str, **more: Any) -> Architecture:
    return _model("moe", name, _text, EXPERTS, **more)


def _encoder(name: str, sizes: dict[str, Any] = TEXT, **more: Any) -> Architecture:
    return _model("encoder", name, _padded_text, sizes, **more)


def _seq2seq(name: str, sizes: dict[str, Any], **more: Any) -> Architecture:
    return _model("encoder-decoder", name, _translations, sizes, **more)


def _vision(name: str, sizes: dict[str, Any] = VISION, **more: Any) -> Architecture:
    return _model("vision", name, _images, sizes, num_labels=10, **more)


def _two_towers(name: str) -> Architecture:
    towers = dict(text_config=TEXT, vision_config=VISION, projection_dim=16)
    return _model("multimodal", name, _pairs, towers, {"return_loss": True})


ARCHITECTURES = {
    "llama": _decoder("LlamaForCausalLM", num_hidden_layers=6),
    "qwen3": _model("decoder", "Qwen3ForCausalLM", _padded_text, DECODER, num_hidden_layers=5),
    "gpt2": _decoder("GPT2LMHeadModel", WIDTHS | TOKENS, num_hidden_layers=4, n_positions=16),
    "opt": _decoder("OPTForCausalLM", TEXT, ffn_dim=48, num_hidden_layers=3),
    "mistral": _decoder("MistralForCausalLM", sliding_window=4),
    "qwen2": _decoder("Qwen2ForCausalLM"),
    "gemma2": _decoder("Gemma2ForCausalLM", WINDOWED),
    "gemma3": _decoder("Gemma3ForCausalLM", WINDOWED),
    "phi": _decoder("PhiForCausalLM"),
    "phi3": _decoder("Phi3ForCausalLM"),
    "olmo2": _decoder("Olmo2ForCausalLM"),
    "cohere": _decoder("CohereForCausalLM"),
    "gpt_neox": _decoder("GPTNeoXForCausalLM", TEXT),
    "gptj": _decoder("GPTJForCausalLM", WIDTHS | TOKENS, rotary_dim=8, n_positions=16),
    "bloom": _decoder("BloomForCausalLM", WIDTHS | TOKENS),
    "falcon": _decoder("FalconForCausalLM", WIDTHS | TOKENS),
    "mixtral": _experts("MixtralForCausalLM", num_local_experts=4),
    "qwen2_moe": _experts(
        "Qwen2MoeForCausalLM",
        num_experts=4,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=48,
    ),
    "qwen3_moe": _experts("Qwen3MoeForCausalLM", num_experts=4, moe_intermediate_size=16),
    "gpt_oss": _experts("GptOssForCausalLM", num_local_experts=4, sliding_window=4),
    "deepseek_v3": _model(
        "moe",
        "DeepseekV3ForCausalLM",
        _text,
        dict(TEXT, num_key_value_heads=2, kv_lora_rank=16, q_lora_rank=16, v_head_dim=16),
        qk_rope_head_dim=8,
        qk_nope_head_dim=8,
        first_k_dense_replace=0,
        moe_intermediate_size=16,
        n_routed_experts=4,
        num_experts_per_tok=2,
        n_group=1,
        topk_group=1,
        initializer_range=0.2,  # Or in 16 bits the router's sigmoids would all be a half.
    ),
    "bert": _encoder("BertForMaskedLM", num_hidden_layers=3),
    "roberta": _encoder("RobertaForMaskedLM"),
    "distilbert": _encoder("DistilBertForMaskedLM", hidden_dim=48),
    "electra": _encoder("ElectraForMaskedLM", embedding_size=16),
    "deberta_v2": _encoder(
        "DebertaV2ForMaskedLM", relative_attention=True, pos_att_type=["p2c", "c2p"]
    ),
    "modernbert": _encoder(
        "ModernBertForMaskedLM",
        num_hidden_layers=2,
        local_attention=4,
        cls_token_id=1,
        sep_token_id=2,
    ),
    "albert": replace(
        _encoder("AlbertForMaskedLM", embedding_size=16, num_hidden_layers=2),
        checkpointing=(Checkpointing.NONE,),
    ),
    "t5": _seq2seq("T5ForConditionalGeneration", T5),
    "mt5": _seq2seq("MT5ForConditionalGeneration", T5),
    "bart": _seq2seq(
        "BartForConditionalGeneration", SEQ2SEQ, max_position_embeddings=16, decoder_layers=3
    ),
    "pegasus": _seq2seq("PegasusForConditionalGeneration", SEQ2SEQ, max_position_embeddings=16),
    "vit": _vision("ViTForImageClassification", num_hidden_layers=3),
    "dinov2": _vision("Dinov2ForImageClassification", mlp_ratio=2, use_swiglu_ffn=True),
    "beit": _vision("BeitForImageClassification", use_relative_position_bias=True),
    "swin": _vision(
        "SwinForImageClassification",
        dict(image_size=16, patch_size=4, embed_dim=32, depths=[2], num_heads=[2], window_size=2),
    ),
    "whisper": _model(
        "audio",
        "WhisperForConditionalGeneration",
        lambda: dict(input_features=torch.randn(2, 8, 24), labels=_tokens()),
        dict(SEQ2SEQ, num_mel_bins=8, max_source_positions=12, max_target_positions=16),
    ),
    "wav2vec2": _model("audio", "Wav2Vec2ForCTC", _waves, WAVES),
    "hubert": _model(
        "audio", "HubertForCTC", _waves, WAVES, feat_extract_norm="layer", do_stable_layer_norm=True
    ),
    "ast": _model(
        "audio",
        "ASTForAudioClassification",
        lambda: dict(input_values=torch.randn(4, 26, 26), labels=torch.randint(10, (4,))),
        dict(LAYERS, max_length=26, num_mel_bins=26, num_labels=10),
    ),
    "clip": _two_towers("CLIPModel"),
    "siglip": _two_towers("SiglipModel"),
    "blip": _model(
        "multimodal",
        "BlipForConditionalGeneration",
        _captions,
        dict(text_config=TEXT, vision_config=dict(VISION, initializer_range=0.02)),
    ),
    "llava": _model(
        "multimodal",
        "LlavaForConditionalGeneration",
        _prompts_with_images,
        dict(text_config=DECODER, vision_config=VISION),
        image_token_index=IMAGE_TOKEN,
        image_seq_length=4,
        vision_feature_layer=-1,
    ),
    "mamba": _model("state-space", "MambaForCausalLM", _text, STATES),
    "mamba2": _model(
        "state-space",
        "Mamba2ForCausalLM",
        _text,
        dict(STATES, num_heads=4, head_dim=16, n_groups=1, chunk_size=4),
    ),
    "lfm2": _model(
        "state-space",
        "Lfm2ForCausalLM",
        _text,
        dict(DECODER, num_hidden_layers=2, layer_types=["conv", "full_attention"]),
        block_auto_adjust_ff_dim=False,
    ),
}
