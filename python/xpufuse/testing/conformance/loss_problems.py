"""Problems for cross_entropy and linear_cross_entropy."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.ops.loss.cross_entropy import cross_entropy
from xpufuse.ops.loss.linear_cross_entropy import linear_cross_entropy
from xpufuse.testing.conformance.formula import Formula
from xpufuse.testing.conformance.problems import Shape, Tensors

TARGET = "fixed_target"


def loss(rows: int, classes: int, **options: Any) -> Formula:
    shapes = {"x": (rows, classes), TARGET: (rows,), "grad": _out_shape((rows,), options)}
    return Formula(
        "cross_entropy",
        shapes,
        options,
        ours=lambda x, target, **rest: cross_entropy(x, target, **rest),
        theirs=stock_loss,
        unbatched=_unbatched(options),
        adjust=partial(with_labels, classes, options),
    )


def head(x: Shape, classes: int, vendor: bool = False, **options: Any) -> Formula:
    shapes = {"x": x, "weight": (classes, x[-1]), "bias": (classes,), TARGET: x[:-1]}
    return Formula(
        "linear_cross_entropy",
        {**shapes, "grad": _out_shape(x[:-1], options)},
        options,
        vendor=vendor,
        ours=linear_cross_entropy,
        theirs=stock_head,
        unbatched=_unbatched(options),
        adjust=partial(with_labels, classes, options),
    )


def stock_loss(
    x: Tensor, target: Tensor, dtype: torch.dtype | None = None, **options: Any
) -> Tensor:
    logits = x if dtype is None or x.dtype == torch.float64 else x.to(dtype)
    return F.cross_entropy(logits, target, **options)


def stock_head(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    chunk_rows: int | None = None,
    **options: Any,
) -> Tensor:
    logits = F.linear(x, weight, bias).reshape(target.numel(), len(weight))
    out = stock_loss(logits, target.reshape(-1), **options)
    return out.view(target.shape) if out.dim() else out


def _out_shape(rows: Shape, options: dict[str, Any]) -> Shape:
    return rows if options.get("reduction") == "none" else ()


def _unbatched(options: dict[str, Any]) -> tuple[str, ...]:
    return ("weight", "bias", *["grad"] * (options.get("reduction") != "none"))


def with_labels(classes: int, options: dict[str, Any], tensors: Tensors) -> Tensors:
    """About one in six is ignored, though never the first. The logits are about ±2."""
    noise = tensors[TARGET]
    ignored = noise > 1
    ignored.view(-1)[:1] = False
    labels = (noise.abs() * 1e6).long() % classes
    changed = {TARGET: labels.masked_fill(ignored, options.get("ignore_index", -100))}
    if "weight" in tensors:
        changed["weight"] = tensors["weight"] / max(tensors["x"].shape[-1], 1) ** 0.5
    return {**changed, "x": 2 * tensors["x"]}
