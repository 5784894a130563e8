"""bitsandbytes' NF4: two codes to a byte, the first in its high half, and an absmax for each block.
Nested, those are 8-bit codes themselves. The sizes are JSON in a tensor of bytes."""

import json
from typing import Any

import torch
from torch import Tensor

from xpufuse.llm.checkpoints import parts
from xpufuse.llm.checkpoints.parts import FLOATS, StoredLayer, divided_up
from xpufuse.llm.weights import QuantizedWeight
from xpufuse.ops.quantized.matrix import NF4_LEVELS

_STATE = "weight.quant_state.bitsandbytes__nf4"
_STATE_FIELDS = {
    *("quant_type", "blocksize", "dtype", "shape"),
    *("nested_blocksize", "nested_dtype", "nested_offset"),
}

KINDS = ("nf4",)
PARTS = _STATE, "weight.absmax", "weight.quant_map", "SCB"


def read(layer: StoredLayer, config: dict[str, Any], dtype: torch.dtype) -> QuantizedWeight:
    parts.setting(config, "load_in_8bit", (False,))
    parts.setting(config, "bnb_4bit_quant_type", ("nf4",))
    parts.setting(config, "bits", (4,))
    parts.setting(config, "checkpoint_format", ("nf4",))
    state = _state(layer)
    shape = layer.out_features, layer.in_features
    if state.get("shape") != list(shape):
        raise layer.error(_STATE, f"has shape {state.get('shape')}, not the layer's {list(shape)}")
    if layer.take("weight.quant_map", (16,), torch.float32).tolist() != list(NF4_LEVELS):
        raise layer.error("weight.quant_map", "does not hold NF4's levels")

    count = shape[0] * shape[1]
    if (stored := layer.tensors.get(f"{layer.name}.weight")) is not None:
        # For FSDP, the bytes may be stored as another type.
        layer.tensors[f"{layer.name}.weight"] = stored.flatten().view(torch.uint8)[:, None]
    octets = layer.take("weight", (divided_up(count, 2), 1), torch.uint8)
    codes = torch.cat((octets >> 4, octets & 15), 1).flatten()[:count].view(shape)
    block = _size(layer, state, "blocksize")
    absmax = _absmax(layer, state, divided_up(count, block))
    return QuantizedWeight.from_nf4(codes, absmax, group_size=block, dtype=dtype)


def _state(layer: StoredLayer) -> dict[str, Any]:
    text = layer.take(_STATE, None, torch.uint8).numpy().tobytes()
    try:
        state = dict(json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise layer.error(_STATE, "does not hold a JSON object") from None
    for name, value in state.items():
        if name not in _STATE_FIELDS or (name == "quant_type" and value != "nf4"):
            raise layer.error(_STATE, f"has {name} {value!r}, which we do not apply")
    return state


def _size(layer: StoredLayer, state: dict[str, Any], name: str) -> int:
    if not parts.is_size(state.get(name)):
        raise layer.error(_STATE, f"has {name} {state.get(name)!r}")
    return int(state[name])


def _absmax(layer: StoredLayer, state: dict[str, Any], blocks: int) -> Tensor:
    if "nested_blocksize" not in state:
        return layer.take("weight.absmax", (blocks,), *FLOATS)
    size, offset = _size(layer, state, "nested_blocksize"), state.get("nested_offset")
    if not isinstance(offset, int | float) or not abs(offset) < torch.finfo(torch.float32).max:
        raise layer.error(_STATE, f"has nested_offset {offset!r}")
    codes = layer.take("weight.absmax", (blocks,), torch.uint8)
    levels = layer.take("weight.nested_quant_map", (256,), torch.float32)
    scales = layer.take("weight.nested_absmax", (divided_up(blocks, size),), torch.float32)
    return levels[codes.int()] * scales[torch.arange(blocks) // size] + float(offset)


def write(weight: QuantizedWeight, config: dict[str, Any]) -> dict[str, Tensor]:
    codes, absmax = weight.nf4()
    pairs = torch.nn.functional.pad(codes.flatten(), (0, codes.numel() % 2)).view(-1, 2)
    state = {
        "quant_type": "nf4",
        "blocksize": weight.group_size,
        "dtype": _name(weight.dtype),
        "shape": list(codes.shape),
    }
    return {
        "weight": pairs[:, :1] << 4 | pairs[:, 1:],
        "weight.absmax": absmax.float(),
        "weight.quant_map": torch.tensor(NF4_LEVELS, dtype=torch.float32),
        _STATE: torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8),
    }


def describe(weights: list[QuantizedWeight], skipped: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": False,
        "bnb_4bit_compute_dtype": _name(weights[0].dtype),
        "llm_int8_skip_modules": skipped,
    }


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
