"""Calls of quantized_linear, whose weights' values are worked out apart from the library's."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.llm.weights import QuantizedWeight
from xpufuse.ops.quantized.linear import quantized_linear
from xpufuse.ops.quantized.matrix import BITS, NF4_LEVELS
from xpufuse.testing.conformance.problems import Problem, Shape, Tensors

ADAPTER_SCALE = 0.75


@dataclass
class Layer:
    """Random codes, with scales that give outputs of about ±1."""

    kind: str
    rows: int
    columns: int
    group_size: int = 64
    symmetric: bool = False
    shuffled: bool = False  # With a g_idx whose groups differ in size.
    scale_dtype: torch.dtype = torch.float16
    # Multiplies the scales, [rows, groups].
    factors: Tensor | float = 1.0
    zero_columns: tuple[int, ...] = ()
    seed: int = 0
    # By device type, once made: the weight, and its values in fp32.
    made: dict[str, tuple[QuantizedWeight, Tensor]] = field(default_factory=dict, init=False)

    def on(self, device: str) -> tuple[QuantizedWeight, Tensor]:
        for place in ("cpu", device):
            if torch.device(place).type not in self.made:
                weight, values = self.made.get("cpu") or self._make()
                moved: Any = weight.to(place), values.to(place)
                self.made[torch.device(place).type] = moved
        return self.made[torch.device(device).type]

    def _make(self) -> tuple[QuantizedWeight, Tensor]:
        generator = torch.Generator().manual_seed(self.seed)
        shape, size, count = (self.rows, self.columns), self.group_size, 1 << BITS[self.kind]
        codes = torch.randint(count, shape, generator=generator)
        if self.kind == "nf4":
            codes[:, self.zero_columns] = NF4_LEVELS.index(0)
            absmax = 1 + torch.rand(math.ceil(codes.numel() / size), generator=generator)
            absmax *= torch.as_tensor(self.factors).flatten() / math.sqrt(self.columns)
            scales = absmax[torch.arange(codes.numel()) // size].view(shape)
            values = torch.tensor(NF4_LEVELS)[codes] * scales
            return QuantizedWeight.from_nf4(codes, absmax, group_size=size), values

        table = self.rows, math.ceil(self.columns / size)
        scales = (1 + torch.rand(table, generator=generator)) * 2 / count / math.sqrt(self.columns)
        scales = (scales * self.factors).to(self.scale_dtype)
        zeros = torch.randint(count, table, generator=generator)
        if self.symmetric:
            zeros.fill_(count // 2)
        g_idx = torch.arange(self.columns) // size
        if self.shuffled:
            g_idx = torch.randint(table[1], g_idx.shape, generator=generator)
        codes[:, self.zero_columns] = zeros[:, g_idx][:, self.zero_columns]
        weight = QuantizedWeight.from_integers(
            codes, scales, zeros, bits=BITS[self.kind], group_size=size, g_idx=g_idx
        )
        return weight, (codes - zeros[:, g_idx]) * scales.float()[:, g_idx]


@dataclass(frozen=True, kw_only=True)
class Quantized(Problem):
    layer: Layer

    def with_batch(self, size: int) -> Self:
        shapes = {
            name: shape if name in ("bias", "down", "up") else (size, *shape[1:])
            for name, shape in self.shapes.items()
        }
        return self.but(shapes=shapes)

    def fused(self, tensors: Tensors) -> Tensor:
        x = tensors["x"]
        adapter = None
        if "up" in tensors:
            adapter = tensors["down"], tensors["up"], ADAPTER_SCALE, tensors.get("input")
        return quantized_linear(
            x,
            self.layer.made[x.device.type][0],
            tensors.get("bias"),
            activation=self.activation,
            residual=tensors.get("residual"),
            adapter=adapter,
        )

    def of_magnitudes(self, tensors: Tensors) -> Tensor:
        """The plain product, with the magnitudes of the weight's values."""
        x = tensors["x"]
        return F.linear(x, self.layer.made[x.device.type][1].to(x.dtype).abs())

    def _pre_activation(self, tensors: Tensors) -> Tensor:
        x = tensors["x"]
        z = F.linear(x, self.layer.made[x.device.type][1].to(x.dtype), tensors.get("bias"))
        if "up" not in tensors:
            return z
        hidden = F.linear(tensors.get("input", x), tensors["down"])
        return z + F.linear(hidden, tensors["up"]) * ADAPTER_SCALE

    def sample(self, device: str, seed: int = 0) -> Tensors:
        self.layer.on(device)
        generator = torch.Generator().manual_seed(seed)
        tensors = {n: torch.randn(shape, generator=generator) for n, shape in self.shapes.items()}
        for name in tensors.keys() & {"down", "up"}:
            tensors[name] /= math.sqrt(self.shapes[name][1] or 1)
        tensors = {name: tensor.to(self.dtype) for name, tensor in tensors.items()}
        tensors = self.away_from_kinks(tensors)
        return {name: tensor.to(device) for name, tensor in tensors.items()}


def quantized(batch: Shape, layer: Layer, rank: int | None = 5, **fields: Any) -> Quantized:
    out = (*batch, layer.rows)
    shapes = {"x": (*batch, layer.columns), "bias": out[-1:], "residual": out, "grad": out}
    if rank is not None:
        shapes |= {"down": (rank, layer.columns), "up": (layer.rows, rank)}
    return Quantized("quantized_linear", shapes, {}, layer=layer, **fields)
