"""AWQ's GEMM layout: a word holds eight outputs, the even ones and then the odd ones."""

from typing import Any

import torch
from torch import Tensor, nn

from xpufuse.llm.checkpoints import parts
from xpufuse.llm.checkpoints.gptq import is_reordered
from xpufuse.llm.checkpoints.parts import FLOATS, CheckpointError, StoredLayer, divided_up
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
    group_size = parts.group_size_of(config)
    rows, groups = layer.out_features, layer.groups(group_size)
    words = divided_up(rows, 8)
    codes = layer.take("qweight", (layer.in_features, words), torch.int32)
    zeros = layer.take("qzeros", (groups, words), torch.int32)
    scales = layer.take("scales", (groups, rows), *FLOATS)
    return QuantizedWeight.from_integers(
        _unpack(codes)[:rows],
        scales.t(),
        _unpack(zeros)[:rows],
        bits=4,
        group_size=group_size,
        dtype=dtype,
    )


def write(weight: QuantizedWeight, config: dict[str, Any]) -> dict[str, Tensor]:
    if is_reordered(weight):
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
