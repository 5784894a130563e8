"""A quantization_config. Any setting might change what the tensors mean, as `rotation` does, so one
that is in force must be known: either we apply it, or it has no bearing on the result."""

import re
from collections.abc import Mapping
from typing import Any

from xpufuse.llm.checkpoints.parts import CheckpointError, setting

_SYNONYMS = {
    "w_bit": "bits",
    "wbits": "bits",
    "q_group_size": "group_size",
    "method": "quant_method",
    "format": "checkpoint_format",
    "version": "checkpoint_format",
    "_load_in_4bit": "load_in_4bit",
    "_load_in_8bit": "load_in_8bit",
}

# The formats' readers take these.
_APPLIED = """
    quant_method checkpoint_format bits group_size desc_act dynamic load_in_8bit bnb_4bit_quant_type
"""
# The tensors show these: which layers are quantized, their zero points and how scales are stored.
_SHOWN = """
    sym zero_point lm_head scale_dtype load_in_4bit bnb_4bit_use_double_quant bnb_4bit_quant_storage
    modules_to_not_convert modules_in_block_to_quantize block_name_to_quantize llm_int8_skip_modules
    module_name_preceding_first_block inside_layer_modules to_quant_block_names quant_block_list
    supported_types
"""
# How the tool searched for the codes.
_OF_CALIBRATION = """
    dataset tokenizer batch_size model_seqlen pad_token_id cache_block_outputs damp_percent
    damp_auto_increment static_groups true_sequential act_group_aware hyb_act mse v2 v2_alpha
    v2_memory_device gptaq foem hessian fallback failsafe mock_quantization parallel_packing
    pack_impl offload_to_disk offload_to_disk_path device duo_scaling iters lr minmax_lr nsamples
    n_samples seqlen amp train_bs gradient_accumulate_steps enable_minmax_tuning use_quant_input
    enable_quanted_input enable_norm_bias_tuning low_gpu_mem_usage
"""
# Which of the tool's kernels run, in what precision, and those of LLM.int8, which we refuse whole.
_OF_KERNELS = """
    use_cuda_fp16 use_exllama disable_exllama disable_exllamav2 exllama_config max_input_length
    do_fuse fuse_max_seq_len modules_to_fuse bnb_4bit_compute_dtype llm_int8_threshold
    llm_int8_has_fp16_weight llm_int8_enable_fp32_cpu_offload act_data_type act_group_size act_sym
    act_dynamic static_kv_granularity static_attention_granularity
"""
_OF_ORIGIN = "meta name provider autoround_version model_name_or_path model_file_base_name"
_KNOWN = frozenset(f"{_APPLIED} {_SHOWN} {_OF_CALIBRATION} {_OF_KERNELS} {_OF_ORIGIN}".split())

# Settings that we read only at these values.
_FIXED: dict[str, tuple[object, ...]] = {
    "pack_dtype": ("int32", "torch.int32"),
    "data_type": ("int", "int_sym", "int_asym"),
    "act_bits": (16, 32),
    "weight_key": ("qweight",),
    "scale_key": ("scales",),
    "zero_point_key": ("qzeros",),
    "bias_key": ("bias",),
    "g_idx_key": ("g_idx",),
}


def checked_settings(given: object) -> dict[str, Any]:
    """With one name for each setting."""
    if not isinstance(given, Mapping):
        raise CheckpointError(f"its quantization is {given!r}, not a set of named settings")
    settings: dict[str, Any] = {}
    keys: dict[str, str] = {}
    for key, value in given.items():
        name: str = _SYNONYMS.get(key) or key
        if value is None:
            continue
        if name in _FIXED:
            setting({name: value}, name, _FIXED[name])
        elif _is_foreign(name, value):
            raise CheckpointError(
                f"its quantization has {key} {value!r}, which we do not apply, and which may "
                "change the model's results"
            )
        value = value.lower() if isinstance(value, str) else value
        if name in settings and settings[name] != value:
            raise CheckpointError(
                f"its {key} is {value!r}, which contradicts its {keys[name]} {settings[name]!r}"
            )
        settings[name], keys[name] = value, key
    if "dynamic" in settings:
        settings["dynamic"] = _checked_rules(settings["dynamic"])
    return settings


def settings_of(layer: str, settings: dict[str, Any]) -> dict[str, Any]:
    """GPTQModel lets the first pattern that matches a layer change its settings."""
    rules = settings.get("dynamic", {}).items()
    own: dict[str, Any] = next((own for pattern, own in rules if pattern.match(layer)), {})
    return settings | own


def _is_foreign(name: str, value: object) -> bool:
    if name == "backend":  # It names a kernel, but this one has a layout of its own.
        return str(value).lower().replace("_", "-") == "llm-awq"
    return name not in _KNOWN and value is not False and value not in ("", [], {})


def _checked_rules(rules: object) -> dict[re.Pattern[str], dict[str, Any]]:
    """Those that start with "-:" name layers that are not quantized, as the tensors show."""
    if not isinstance(rules, Mapping):
        raise CheckpointError(f"its quantization has dynamic {rules!r}, not patterns with settings")
    try:
        return {
            re.compile(rule.removeprefix("+:")): checked_settings(own)
            for rule, own in rules.items()
            if not rule.startswith("-:")
        }
    except re.error as error:
        raise CheckpointError(f"its dynamic pattern {error.pattern!r} is wrong: {error}") from None
