"""Builds a model of transformers from a checkpoint, without ever dequantizing its weights."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from xpufuse.llm.checkpoints import consistency, files
from xpufuse.llm.checkpoints.awq import ScaledActivation
from xpufuse.llm.checkpoints.formats import FORMATS
from xpufuse.llm.checkpoints.names import CONFIG, GENERATION_CONFIG, TOOL_CONFIGS
from xpufuse.llm.checkpoints.parts import (
    FLOATS,
    CheckpointError,
    StoredLayer,
    blamed_on,
    errors_from,
)
from xpufuse.llm.checkpoints.settings import checked_settings, settings_of
from xpufuse.llm.layers import Layer, linear_layers


def load_model(folder: Path, dtype: torch.dtype | None, options: dict[str, Any]) -> nn.Module:
    config = files.read_json(folder / CONFIG)
    quantization = _quantization_of(folder, config.pop("quantization_config", None))
    tensors = files.read_tensors(folder)
    consistency.check_numbers(config | options, tensors)
    with blamed_on(f"{CONFIG} describes no model"):
        skeleton, dtype = _skeleton(folder, dtype, options)

    weights = _read_weights(skeleton, tensors, quantization, dtype) if quantization else {}
    activations = _take_scaled_activations(skeleton, tensors, dtype)
    consistency.check_shapes(skeleton, tensors)
    consistency.check_size(skeleton, tensors | weights)
    # Copies, so that the model does not depend on its files.
    state = {name: each.clone() for name, each in tensors.items()}
    # transformers renames and ties the tensors. Untouched memory stands for quantized weights.
    marks = {name: torch.empty(each.shape, dtype=dtype) for name, each in weights.items()}
    with blamed_on("transformers cannot load its tensors"):
        model, report = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=state | marks,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    consistency.check_report(model, report)
    _replace_marks(model, marks, weights)
    _scale_activations(model, activations)
    if (folder / GENERATION_CONFIG).exists():
        with blamed_on(f"{GENERATION_CONFIG} cannot be read"):
            model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    loaded: nn.Module = model
    return loaded


def load_into(model: nn.Module, state: dict[str, Tensor], quantization: dict[str, Any]) -> None:
    """Quantized layers replace the model's own. So do any other tensors that `state` has."""
    tensors, parameter = dict(state), next(model.parameters())
    weights = _read_weights(model, tensors, checked_settings(quantization), parameter.dtype)
    activations = _take_scaled_activations(model, tensors, parameter.dtype)
    consistency.check_shapes(model, tensors)
    consistency.check_all_used(model, tensors.keys() - model.state_dict().keys())
    model.load_state_dict(tensors, strict=False)
    layers = linear_layers(model)
    for name, weight in weights.items():
        module = _layer_named(name.removesuffix(".weight"), layers, model).module
        module.weight = nn.Parameter(weight.to(parameter.device), requires_grad=False)
    _scale_activations(model, activations)


def _skeleton(
    folder: Path, dtype: torch.dtype | None, options: dict[str, Any]
) -> tuple[Any, torch.dtype]:
    """The model without data, and the dtype to load it in."""
    config = transformers.AutoConfig.from_pretrained(folder, **options)
    vars(config).pop("quantization_config", None)
    dtype = dtype or config.dtype or torch.float32
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point or dtype.itemsize < 2:
        raise CheckpointError(f"its configuration has dtype {dtype!r}, in which no model computes")
    is_seq2seq = config.is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        return auto.from_config(copy.deepcopy(config)), dtype


def _quantization_of(folder: Path, own: object) -> dict[str, Any]:
    """A tool's file is checked even beside `own`, which transformers strips of unknown settings."""
    found = {} if own is None else checked_settings(own)
    for file, method in TOOL_CONFIGS.items():
        if (folder / file).exists():
            given = files.read_json(folder / file)
            with errors_from(file):
                settings = {"quant_method": method} | checked_settings(given)
            found = found or settings
    return found


def _read_weights(
    model: nn.Module, tensors: dict[str, Tensor], quantization: dict[str, Any], dtype: torch.dtype
) -> dict[str, Tensor]:
    """Takes their parts out of `tensors`. Each is named and turned as the model's own weight."""
    method = quantization.get("quant_method")
    if not isinstance(method, str) or method not in FORMATS:
        raise CheckpointError(f"its quant_method is {method!r}, and we read {', '.join(FORMATS)}")
    endings = [f".{part}" for part in FORMATS[method].PARTS]
    names = {key.removesuffix(end) for key in tensors for end in endings if key.endswith(end)}
    layers, weights = linear_layers(model), {}
    for name in sorted(names):
        layer = _layer_named(name, layers, model)
        rows, columns = layer.weight.shape
        stored = StoredLayer(name, rows, columns, tensors)
        weight = FORMATS[method].read(stored, settings_of(name, quantization), dtype)
        if stored.has("weight"):
            raise stored.error("weight", "is there both quantized and plain")
        weights[f"{name}.weight"] = layer.turned(weight)
        # AutoGPTQ gives every layer a bias.
        is_extra = layer.module.bias is None and stored.has("bias")
        if is_extra and stored.take("bias", None, *FLOATS).any():
            raise stored.error("bias", "is not zero, but the model's layer has no bias")
    return weights


def _layer_named(name: str, layers: dict[str, Layer], model: nn.Module) -> Layer:
    layer = layers.get(name) or layers.get(f"{getattr(model, 'base_model_prefix', '')}.{name}")
    if layer is None:
        kind = type(model).__name__
        raise CheckpointError(f"{name} is quantized, but {kind} has no linear layer of that name")
    return layer


def _take_scaled_activations(
    model: nn.Module, tensors: dict[str, Tensor], dtype: torch.dtype
) -> dict[str, Tensor]:
    activations = {}
    for name, module in model.named_modules():
        if f"{name}.scales" in tensors and not module.state_dict():
            scales = activations[name] = tensors.pop(f"{name}.scales").to(dtype, copy=True)
            beside = linear_layers(model.get_submodule(name.rpartition(".")[0])).values()
            fits = any(scales.shape == each.weight.shape[1:] for each in beside)
            if not (fits and scales.isfinite().all() and scales.all()):
                raise CheckpointError(
                    f"{name}.scales must have a finite divisor for each input of the next layer"
                )
    return activations


def _scale_activations(model: nn.Module, activations: dict[str, Tensor]) -> None:
    for name, scales in activations.items():
        scaled = ScaledActivation(model.get_submodule(name), scales)
        model.set_submodule(name, scaled.to(next(model.parameters()).device).eval())


def _replace_marks(model: nn.Module, marks: dict[str, Tensor], weights: dict[str, Tensor]) -> None:
    modules = {each.weight.data_ptr(): each.module for each in linear_layers(model).values()}
    for name, mark in marks.items():
        if mark.data_ptr() not in modules:
            raise CheckpointError(f"{name} cannot stay quantized, since transformers converts it")
        modules[mark.data_ptr()].weight = nn.Parameter(weights[name], requires_grad=False)
