"""AWQ's GEMM layout: a word holds eight outputs, the even ones and then the odd ones."""

from typing import Any

import torch
from torch import Tensor, nn

from xpufuse.llm.checkpoints import parts
from xpufuse.llm.checkpoints.parts import CheckpointError, StoredLayer, divided_up
from xpufuse.llm.weights import QuantizedWeight

KINDS = ("int4",)
PARTS = "qweight", "qzeros"


class ScaledActivation(nn.Module):
    """Where AWQ could not fold a layer's scales into the one before, the activation undoes them."""

    def __init__(self, act: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act, self.scales = act, nn.Parameter(scales, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.act(x) / self.scales
        return out


def read(layer: StoredLayer, config: dict[str, Any], dtype: torch.dtype) -> QuantizedWeight:
    parts.setting({"version": config.get("checkpoint_format")}, "version", ("gemm",))
    parts.setting(config, "bits", (4,))
    rows = layer.out_features
    codes = layer.take("qweight", (layer.in_features, divided_up(rows, 8)), torch.int32)
    size, scales, zeros = layer.take_groups(config, 4)
    codes, zeros = _unpack(codes)[:rows], _unpack(zeros)[:rows]
    return QuantizedWeight.from_integers(codes, scales, zeros, bits=4, group_size=size, dtype=dtype)


def write(weight: QuantizedWeight, config: dict[str, Any]) -> dict[str, Tensor]:
    if weight.is_reordered:
        raise CheckpointError("AWQ has no place for its g_idx")
    if weight.group_size != -1 and weight.in_features % weight.group_size:
        raise CheckpointError(f"AWQ needs whole groups in its {weight.in_features} inputs")
    codes, scales, zeros, _ = weight.integers()
    return {"qweight": _pack(codes), "qzeros": _pack(zeros), "scales": scales.t()}


def describe(weights: list[QuantizedWeight], skipped: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "awq",
        "version": "gemm",
        "bits": 4,
        "group_size": weights[0].group_size,
        "zero_point": True,
        "modules_to_not_convert": skipped or None,
    }


def _unpack(words: Tensor) -> Tensor:
    return parts.unpack(words, 4).view(len(words), -1, 2, 4).transpose(2, 3).flatten(1).t()


def _pack(table: Tensor) -> Tensor:
    if len(table) % 8:
        raise CheckpointError(f"its {len(table)} outputs do not fill whole 32-bit words")
    return parts.pack(table.t().unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1), 4)
