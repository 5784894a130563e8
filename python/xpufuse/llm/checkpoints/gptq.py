"""GPTQ: qweight packs each column's codes, qzeros each group's zero points, and g_idx is the group
of each input. Its first version stores one less than each zero point."""

import re
from typing import Any

import torch
from torch import Tensor

from xpufuse.llm.checkpoints import parts
from xpufuse.llm.checkpoints.parts import WORD_BITS, StoredLayer, divided_up
from xpufuse.llm.weights import QuantizedWeight
from xpufuse.ops.quantized.matrix import BITS

KINDS = "int4", "int8"
PARTS = "qweight", "qzeros", "g_idx"

# Added to whole words, so that the borrow of a zero point of 0 is undone too.
_ONES = {4: 0x11111111, 8: 0x01010101}


def read(layer: StoredLayer, config: dict[str, Any], dtype: torch.dtype) -> QuantizedWeight:
    version = parts.setting(config, "checkpoint_format", ("gptq", "gptq_v2"))
    bits = 4 if parts.setting(config, "bits", (4, 8)) == 4 else 8
    rows, columns = layer.out_features, layer.in_features
    codes = layer.take("qweight", (divided_up(columns * bits, WORD_BITS), rows), torch.int32)
    size, scales, zeros = layer.take_groups(config, bits)
    groups, g_idx = len(zeros), None
    if layer.has("g_idx") or (config.get("desc_act") and groups > 1):
        g_idx = layer.take("g_idx", (columns,), torch.int32, torch.int64)
        if len(outside := g_idx[(g_idx < 0) | (g_idx >= groups)]):
            raise layer.error("g_idx", f"names group {int(outside[0])}, but there are {groups}")
    if version == "gptq":
        zeros = zeros + _ONES[bits]
    codes, zeros = parts.unpack(codes.t(), bits)[:, :columns], parts.unpack(zeros, bits).t()[:rows]
    return QuantizedWeight.from_integers(
        codes, scales, zeros, bits=bits, group_size=size, g_idx=g_idx, dtype=dtype
    )


def write(weight: QuantizedWeight, config: dict[str, Any]) -> dict[str, Tensor]:
    codes, scales, zeros, g_idx = weight.integers()
    bits = config["bits"]
    ones = _ONES[bits] if config["checkpoint_format"] == "gptq" else 0
    return {
        "qweight": parts.pack(codes, bits).t(),
        "qzeros": parts.pack(zeros.t(), bits) - ones,
        "scales": scales.t(),
        "g_idx": g_idx.int(),
    }


def describe(weights: list[QuantizedWeight], skipped: list[str]) -> dict[str, Any]:
    symmetric = all(each.symmetric for each in weights)
    return {
        "quant_method": "gptq",
        # GPTQModel refuses others' asymmetric weights in the first version.
        "checkpoint_format": "gptq" if symmetric else "gptq_v2",
        "bits": BITS[weights[0].kind],
        "group_size": weights[0].group_size,
        "desc_act": any(each.is_reordered for each in weights),
        "sym": symmetric,
        "dynamic": {f"-:{re.escape(name)}$": {} for name in skipped} or None,
    }
