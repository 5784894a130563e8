"""IPEX's settings for the whole process."""

from enum import IntEnum
from typing import Any

import torch

from xpufuse.errors import ArgumentError


class FP32MathMode(IntEnum):
    """The narrowest format to which an fp32 product may round its operands."""

    FP32 = 0
    TF32 = 1
    BF32 = 2


class Settings:
    channels_last: bool | None = None


settings = Settings()
_math_modes = {"cpu": FP32MathMode.FP32, "xpu": FP32MathMode.FP32}


def enable_auto_channels_last() -> None:
    """Models that are optimized from now on convolve channels-last."""
    settings.channels_last = True


def disable_auto_channels_last() -> None:
    """Models that are optimized from now on keep the layout of their input."""
    settings.channels_last = False


def enable_onednn_fusion(enabled: bool) -> None:
    """Switches oneDNN's fusion of TorchScript graphs, which is now PyTorch's."""
    torch.jit.enable_onednn_fusion(enabled)


def set_fp32_math_mode(mode: FP32MathMode = FP32MathMode.FP32, device: str = "cpu") -> None:
    """Allows oneDNN a narrower format, as far as this torch has a switch for it."""
    _check_device(device)
    mode = _math_modes[device] = FP32MathMode(mode)
    onednn: Any = torch.backends.mkldnn
    if device == "cpu" and hasattr(onednn, "conv"):
        for operator in (onednn.matmul, onednn.conv, onednn.rnn):
            operator.fp32_precision = "bf16" if mode is FP32MathMode.BF32 else "none"
    # The switch reads None in a torch that was built without Intel GPUs.
    elif device == "xpu" and getattr(onednn, "allow_tf32", None) is not None:
        # TF32 is the more exact of the two, so whoever allows BF32 allows it too.
        onednn.allow_tf32 = mode is not FP32MathMode.FP32


def get_fp32_math_mode(device: str = "cpu") -> FP32MathMode:
    _check_device(device)
    return _math_modes[device]


def _check_device(device: str) -> None:
    if device not in _math_modes:
        raise ArgumentError(f"an fp32 math mode is for the device 'cpu' or 'xpu', not {device!r}")
