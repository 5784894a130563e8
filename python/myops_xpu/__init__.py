"""The three function names that existing scripts import, forwarding to xpufuse."""

from collections.abc import Sequence

from torch import Tensor

from xpufuse import functional

__all__ = ["conv2d_silu", "linear_gelu", "linear_gelu_residual"]


def linear_gelu(x: Tensor, w: Tensor, b: Tensor | None) -> Tensor:
    """gelu(x · wᵀ + b)"""
    return functional.linear(x, w, b, activation="gelu")


def linear_gelu_residual(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor
) -> Tensor:
    """gelu(x · weightᵀ + bias) + residual"""
    return functional.linear(x, weight, bias, activation="gelu", residual=residual)


def conv2d_silu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = (1, 1),
    padding: int | Sequence[int] = (0, 0),
    dilation: int | Sequence[int] = (1, 1),
    groups: int = 1,
) -> Tensor:
    """silu(conv2d(x, weight) + bias)"""
    return functional.conv2d(x, weight, bias, stride, padding, dilation, groups, activation="silu")
