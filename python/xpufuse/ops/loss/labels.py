"""Class labels: the checks that the losses share."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.ops.arguments import refusal
from xpufuse.runtime import deferred_checks
from xpufuse.runtime.gradients import Gradients, Needs, Tensors
from xpufuse.runtime.operator import A, Operator
from xpufuse.runtime.verdicts.samples import Sampler

REDUCTIONS = ("none", "mean", "sum")
LABEL_DTYPES = (torch.int64, torch.uint8)
# kLossStats in C++.
STATS = 2


class LabelError(ArgumentError, IndexError):
    """A label that is no class. PyTorch raises IndexError for these, so it is one."""


class Labels(NamedTuple):
    """The fields of the C++ Labels."""

    values: Tensor
    ignore_index: int
    reduction: str
    smoothing: float

    def of_rows(self, rows: slice) -> "Labels":
        """For the losses of these rows alone, which are not reduced."""
        return self._replace(values=self.values[rows], reduction="none")


def labels_of(target: Tensor, ignore_index: int, reduction: str, smoothing: float) -> Labels:
    return Labels(target.long().contiguous().view(-1), ignore_index, reduction, smoothing)


def check_options(operator: str, reduction: str, label_smoothing: float) -> None:
    if reduction not in REDUCTIONS:
        raise refusal(operator, "reduction", reduction, f"be in {REDUCTIONS}")
    if not 0 <= label_smoothing <= 1:
        raise refusal(operator, "label_smoothing", label_smoothing, "be 0 to 1")


def check_target(operator: str, target: Tensor, x: Tensor) -> None:
    shape = x.shape[:-1]
    if target.dtype not in LABEL_DTYPES or target.device != x.device or target.shape != shape:
        must = f"be int64 {list(shape)} on {x.device}, one label for each row of {list(x.shape)}"
        raise refusal(operator, "target", target, must)


def check_labels(operator: str, labels: Labels, classes: int) -> None:
    """Before kernels that give a bad label a loss of NaN. On a GPU this only starts the check."""
    deferred_checks.start(labels.values, partial(_refuse, operator, labels.ignore_index, classes))


def _refuse(operator: str, ignore_index: int, classes: int, values: Tensor) -> None:
    least, most = values.aminmax() if values.numel() else (0, 0)
    if int(least) >= 0 and int(most) < classes:
        return
    bad = (values != values.clamp(0, classes - 1)) & (values != ignore_index)
    rows = bad.nonzero()[:, 0]  # A row may have several labels.
    if len(rows):
        raise LabelError(
            f"{operator}: target holds {values[bad][:4].tolist()} at rows {rows[:4].tolist()}"
            f"{' and more' * (len(rows) > 4)}, but a label must be from 0 to {classes - 1}, or "
            f"ignore_index ({ignore_index})"
        )


class Loss(Operator[A]):
    """Its forward pass calls check_labels(), and its backward pass finish_after_backward()."""

    any_dtype = ("target",)

    def sample(self, args: A, draw: Sampler) -> A:
        made: Any = super().sample(args, draw)
        target = draw.integers(made.target.shape, _classes(made), made.target.dtype)
        return made._replace(target=target)  # type: ignore[no-any-return]

    def extent(self, args: A) -> int:
        return max(super().extent(args), math.prod(args[0].shape[:-1]) * _classes(args))

    def differentiate(self, args: A, saved: Tensors, grads: Tensors, needs: Needs) -> Gradients:
        deferred_checks.finish()  # A bad label in PyTorch's kernels would end the process.
        return super().differentiate(args, saved, grads, needs)


def _classes(args: Any) -> int:
    return len(args.weight) if "weight" in args._fields else int(args.x.shape[-1])
