"""Saves a quantized model of transformers as one of the tools would have."""

from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from xpufuse.llm.checkpoints.awq import ScaledActivation
from xpufuse.llm.checkpoints.formats import FORMATS
from xpufuse.llm.checkpoints.names import checkpoint_files
from xpufuse.llm.checkpoints.parts import CheckpointError, errors_from
from xpufuse.llm.checkpoints.replacing import replace_files
from xpufuse.llm.layers import adapters_of, head_of, linear_layers
from xpufuse.llm.weights import QuantizedWeight


def save_model(model: Any, folder: Path, method: str | None, options: dict[str, Any]) -> None:
    if adapters_of(model):
        raise CheckpointError(
            "the model has adapters; its save_pretrained saves those, and unload() removes them"
        )
    layers, head = linear_layers(model), head_of(model)
    weights = {
        name: weight
        for name, layer in layers.items()
        if isinstance(weight := layer.weight, QuantizedWeight) and layer.module is not head
    }
    method = _checked_method(model, weights, method)
    skipped = [name for name in layers if name not in weights]
    config = FORMATS[method].describe([*weights.values()], skipped)
    state: dict[str, Tensor] = dict(options.get("state_dict") or model.state_dict())
    for name, weight in weights.items():
        del state[f"{name}.weight"]
        with errors_from(f"{name}.weight"):
            parts = FORMATS[method].write(weight, config)
        state |= {f"{name}.{part}": each.cpu().contiguous() for part, each in parts.items()}
    # The tools expect a plain output layer, and make a tied one from the embedding.
    for name, value in list(state.items()):
        if isinstance(value, QuantizedWeight):
            if getattr(model.config, "tie_word_embeddings", False):
                del state[name]
            else:
                state[name] = value.dequantize()

    # transformers would name the repository after the folder that it writes to.
    defaults = {"repo_id": folder.resolve().name} if options.get("push_to_hub") else {}
    options = defaults | options | {"state_dict": state}
    write = partial(type(model).save_pretrained, model, **options)
    try:
        model.config.quantization_config = config
        replace_files(folder, write, partial(checkpoint_files, variant=options.get("variant")))
    finally:
        vars(model.config).pop("quantization_config", None)


def _checked_method(
    model: nn.Module, weights: dict[str, QuantizedWeight], method: str | None
) -> str:
    if not weights:
        raise CheckpointError("the model has no quantized layer; use its save_pretrained")
    kinds = {f"{each.kind} in groups of {each.group_size}": name for name, each in weights.items()}
    if len(kinds) > 1:
        (kind, name), (other_kind, other), *_ = kinds.items()
        raise CheckpointError(f"{name}.weight is {kind}, but {other}.weight is {other_kind}")
    kind = next(iter(weights.values())).kind
    able = [name for name, each in FORMATS.items() if kind in each.KINDS]
    if any(isinstance(each, ScaledActivation) for each in model.modules()):
        able = [name for name in able if name == "awq"]
    if (method or next(iter(able), None)) not in able:
        raise CheckpointError(f"format is {method!r}, but this {kind} model needs one of {able}")
    return method or able[0]
