"""Random losses and embeddings."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse import functional
from xpufuse.ops.loss.labels import REDUCTIONS
from xpufuse.testing.conformance import log_probs, loss_problems
from xpufuse.testing.conformance.formula import Formula
from xpufuse.testing.conformance.problems import Tensors
from xpufuse.testing.random_cases.case import Case, case_of
from xpufuse.testing.random_cases.dice import Dice


def cross_entropy(dice: Dice) -> Case:
    rows, classes = dice.sizes(100, 5000, volume=30_000)
    return case_of(
        dice, loss_problems.loss(rows, classes, **_options(dice, rows * classes)), repeatable=("x",)
    )


def linear_cross_entropy(dice: Dice) -> Case:
    rows, features, classes = dice.sizes(100, 100, 1000, volume=400_000)
    batch = [max(size, 1) for size in dice.batch(rows) or [1]]
    options = _options(dice, math.prod(batch) * classes)
    chunk_rows = dice.pick(None, dice.size(rows) + rows // 8)
    problem = loss_problems.head(
        (*batch, features), classes, dice.chance(0.25), chunk_rows=chunk_rows, **options
    )
    return case_of(dice, problem, optional=("bias",), repeatable=("x", "bias", "grad"))


def linear_log_probs(dice: Dice) -> Case:
    rows, features, classes = dice.sizes(100, 100, 3000, volume=400_000)
    batch = [max(size, 1) for size in dice.batch(rows) or [1]]
    problem = log_probs.scored(
        (*batch, features),
        classes,
        vendor=dice.chance(0.25),
        per_row=dice.pick(None, None, 1, dice.size(20)),
        fields=dice.pick(["log_probs"], log_probs.DIFFERENTIABLE),
        temperature=dice.pick(1.0, 0.6, 2.0),
        scale=dice.pick(1.0, 0.125),
        softcap=dice.pick(None, None, 5.0, 30.0),
        ignore_index=dice.pick(-100, -1, 10**6),
        chunk_classes=dice.pick(None, dice.size(classes) + classes // 8),
    )
    repeatable = ("x", "grad")
    return case_of(dice, problem, optional=("bias",), autocasts=True, repeatable=repeatable)


def embedding(dice: Dice) -> Case:
    count, words, features = dice.sizes(100, 100, 100, volume=100_000)
    batch = dice.batch(count)

    def with_indices(tensors: Tensors) -> Tensors:
        return {"fixed_input": (1e6 * tensors["fixed_input"]).long() % words}

    def ours(x: Tensor, input: Tensor, **options: Any) -> Tensor:
        return functional.embedding(input, x, **options)

    problem = Formula(
        "embedding",
        {"x": (words, features), "fixed_input": batch, "grad": (*batch, features)},
        {"padding_idx": dice.pick(None, dice.randrange(-words, words))},
        ours=ours,
        theirs=lambda x, input, **options: F.embedding(input, x, **options),
        adjust=with_indices,
    )
    return case_of(dice, problem)


def _options(dice: Dice, logits: int) -> dict[str, Any]:
    reduction, smoothing = dice.pick(*REDUCTIONS), dice.pick(0.0, 0.0, 0.1, 1.0)
    # PyTorch sums every log-probability in their dtype, and past fp16's range it sets no bar.
    overflows = smoothing > 0 and logits > 3000
    return {
        "reduction": reduction,
        "label_smoothing": smoothing,
        "ignore_index": dice.pick(-100, -1, 10**6),
        "dtype": torch.float32 if overflows else dice.pick(None, torch.float32),
    }
