"""The arguments of linear layers, for the operators that hold several or hold one inside."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from xpufuse.ops.arguments import check_matches, refusal
from xpufuse.runtime.backends import stock
from xpufuse.runtime.eligibility import wants_gradient, why_not_plain
from xpufuse.runtime.gradients import Tensors
from xpufuse.runtime.layout import can_merge


def why_not_layers(x: Tensor, parameters: Sequence[Tensor | None]) -> str | None:
    """Why PyTorch must judge these weights and biases, which alternate."""
    if objection := why_not_plain([x, *parameters]):
        return objection
    for index, each in enumerate(parameters):
        if each is not None and each.dim() != 2 - index % 2:
            return "a weight is not a matrix, or a bias is not a vector"
    return None


def check_layer(
    operator: str, prefix: str, x: Tensor, weight: Tensor, bias: Tensor | None, features: int | None
) -> None:
    """The layer takes that many features, or those of x."""
    if weight.shape[1:] != (x.shape[-1:] if features is None else (features,)):
        must = "take x's features" if features is None else f"take {features} hidden features"
        raise refusal(operator, f"{prefix}weight", weight.shape, must, x=x.shape)
    check_matches(operator, f"{prefix}weight", weight, x)
    check_matches(operator, f"{prefix}bias", bias, x, weight.shape[:1])


def originals(x: Tensor, parameters: Sequence[Tensor | None]) -> Tensors:
    """For route(), if autocast made x narrower than the parameters and a GEMM can write theirs."""
    is_wide = all(each is None or each.dtype == torch.float32 for each in parameters)
    if torch.compiler.is_compiling() or x.dtype == torch.float32 or not is_wide:
        return ()
    return (x, *parameters) if stock.has_wide_product(x) else ()


def borrowed_input(x: Tensor, *weights: Tensor | None) -> Collection[int]:
    """The position of x, if PyTorch would keep a copy of it as a matrix and not x itself."""
    return () if can_merge(x, x.dim() - 1) or not wants_gradient(*weights) else (0,)
