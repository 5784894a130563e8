"""A three-level U-Net that is told the timestep."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from xpu_bench.models.options import NORM_GROUPS
from xpufuse import functional as fused


def embed_timesteps(timesteps: Tensor, features: int) -> Tensor:
    """Sines and cosines of the timestep, at frequencies from 1 down to 1/10000."""
    half = features // 2
    frequencies = torch.exp(torch.arange(half, device=timesteps.device) * (-math.log(1e4) / half))
    angles = timesteps[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, time_features: int) -> None:
        super().__init__()
        self.time1 = nn.Linear(time_features, outputs)
        self.time2 = nn.Linear(outputs, outputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm1 = nn.GroupNorm(NORM_GROUPS, outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.norm2 = nn.GroupNorm(NORM_GROUPS, outputs)
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else None

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        skip: Tensor = x if self.skip is None else self.skip(x)
        shift = self.time2(functional.silu(self.time1(time)))
        x = functional.silu(self.norm1(self.conv1(x)) + shift[:, :, None, None])
        return functional.silu(self.norm2(self.conv2(x))) + skip


class FusedResidualBlock(ResidualBlock):
    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        skip = x if self.skip is None else _conv(self.skip, x)
        shift = _linear(self.time2, _linear(self.time1, time, activation="silu"))
        x = _conv(self.conv1, x)
        # Only a convolution reads this one, and autocast would round it for that anyway.
        x = _norm_silu(self.norm1, x, shift=shift, out_dtype=x.dtype)
        return _norm_silu(self.norm2, _conv(self.conv2, x), residual=skip)


class UNetTiny(nn.Module):
    block = ResidualBlock

    def __init__(self, channels: int, widths: tuple[int, int, int]) -> None:
        super().__init__()
        c1, c2, c3 = widths
        self.time_features = 4 * c1
        self.stem = nn.Conv2d(channels, c1, 3, padding=1)
        self.down1 = self.block(c1, c1, self.time_features)
        self.down2 = self.block(c1, c2, self.time_features)
        self.down3 = self.block(c2, c3, self.time_features)
        self.middle = self.block(c3, c3, self.time_features)
        self.up2 = self.block(c3 + c2, c2, self.time_features)
        self.up1 = self.block(c2 + c1, c1, self.time_features)
        self.head1 = nn.Conv2d(c1, c1, 3, padding=1)
        self.head2 = nn.Conv2d(c1, channels, 3, padding=1)

    def forward(self, images: Tensor, timesteps: Tensor) -> Tensor:
        x = self._blocks(self.stem(images), timesteps)
        noise: Tensor = self.head2(functional.silu(self.head1(x)))
        return noise

    def _blocks(self, x: Tensor, timesteps: Tensor) -> Tensor:
        time = embed_timesteps(timesteps, self.time_features).to(self.stem.weight.dtype)
        full = self.down1(x, time)
        half = self.down2(functional.avg_pool2d(full, 2), time)
        x = self.middle(self.down3(functional.avg_pool2d(half, 2), time), time)
        x = self.up2(_upsample_beside(x, half), time)
        features: Tensor = self.up1(_upsample_beside(x, full), time)
        return features


class FusedUNetTiny(UNetTiny):
    block = FusedResidualBlock

    def forward(self, images: Tensor, timesteps: Tensor) -> Tensor:
        x = self._blocks(_conv(self.stem, images), timesteps)
        return _conv(self.head2, _conv(self.head1, x, activation="silu"))


def _upsample_beside(x: Tensor, skip: Tensor) -> Tensor:
    return torch.cat([functional.interpolate(x, scale_factor=2.0, mode="nearest"), skip], dim=1)


def _linear(layer: nn.Linear, x: Tensor, activation: str | None = None) -> Tensor:
    return fused.linear(x, layer.weight, layer.bias, activation=activation)


def _conv(layer: nn.Conv2d, x: Tensor, activation: str | None = None) -> Tensor:
    padding = layer.kernel_size[0] // 2
    return fused.conv2d(x, layer.weight, layer.bias, padding=padding, activation=activation)


def _norm_silu(layer: nn.GroupNorm, x: Tensor, **extras: Any) -> Tensor:
    return fused.group_norm(
        x, layer.num_groups, layer.weight, layer.bias, layer.eps, activation="silu", **extras
    )
