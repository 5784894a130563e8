"""Random dense, variable-length and paged attention."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xpufuse.testing.conformance import attention_problems, views
from xpufuse.testing.conformance.attention_problems import Lengths, with_dropout
from xpufuse.testing.conformance.problems import Shape
from xpufuse.testing.random_cases.case import Case, case_of
from xpufuse.testing.random_cases.dice import Dice

_CACHE_LAYOUTS: list[Callable[[Tensor], Tensor]] = [
    torch.clone,
    torch.clone,
    views.transposed,
    views.sliced,
    views.unaligned,
]


def dense(dice: Dice) -> Case:
    heads, key_heads = _heads(dice)
    batch, queries, keys, features = dice.sizes(3, 130, 250, 80, volume=600_000 // heads)
    keys = dice.pick(queries, keys)
    x = (dice.or_empty(batch), heads, queries, features)
    shape = (*dice.broadcast(x[:3]), keys)
    mask = partial(_mask, (1,) * (2 - len(shape)) + shape, dice.randrange(4), dice.getrandbits(32))
    problem = attention_problems.dense(
        x,
        keys,
        key_heads,
        dice.size(80) if dice.chance(0.2) else None,
        mask if dice.chance(0.4) else None,
        **_options(dice, features),
    )
    if dice.chance(0.15):
        problem = with_dropout(problem, dice.pick(0.1, 0.5), (*x[:3], keys))
    return case_of(dice, problem, repeatable=problem.shapes)


def varlen(dice: Dice) -> Case:
    heads, features = _heads(dice), dice.size(80)
    lengths = _lengths(dice, dice.pick(4, 90))
    options = _options(dice, features) | _bends(dice, len(lengths), heads[0])
    problem = attention_problems.varlen(lengths, heads, features, **options)
    if dice.chance(0.15):
        queries, keys = zip(*lengths, strict=True)
        problem = with_dropout(problem, 0.25, (heads[0], sum(queries), max(keys)))
    return case_of(dice, problem, repeatable=("x", "grad"))


def paged(dice: Dice) -> Case:
    heads, features = _heads(dice), dice.size(140)
    features += -features % dice.pick(1, 4)
    lengths = _lengths(dice, dice.pick(1, 1, 6, 60))
    problem = attention_problems.paged(
        lengths,
        heads,
        features,
        dice.size(40),
        dice.choice(_CACHE_LAYOUTS),
        **_options(dice, features) | _bends(dice, len(lengths), heads[0]),
    )
    return case_of(dice, problem, frozen=problem.inputs, repeatable=("x",))


def _heads(dice: Dice) -> tuple[int, int]:
    key_heads = dice.randint(1, 3)
    return key_heads * dice.pick(1, 1, 2, 3, dice.size(9)), key_heads


def _lengths(dice: Dice, most_queries: int) -> Lengths:
    def sequence() -> tuple[int, int]:
        queries = dice.size(most_queries)
        keys = dice.pick(queries, dice.size(200 * dice.reach))
        return dice.or_empty(queries), dice.or_empty(keys)

    return [sequence() for _ in range(dice.randint(1, 4))]


def _options(dice: Dice, features: int) -> dict[str, Any]:
    sides = [dice.pick(None, dice.size(100) - 1) for _ in range(2)]
    return {
        "is_causal": dice.chance(0.5),
        "window": dice.pick(None, None, None, dice.size(100), tuple(sides)),
        "scale": dice.pick(None, None, 0.5 / math.sqrt(features), 2 / math.sqrt(features)),
    }


def _bends(dice: Dice, sequences: int, heads: int) -> dict[str, Any]:
    slopes = 0.5 ** torch.arange(2, heads + 2)
    by_sequence = slopes / torch.arange(1, sequences + 1)[:, None]
    return {
        "alibi_slopes": dice.pick(None, None, None, slopes, by_sequence),
        "softcap": dice.pick(None, None, None, 1.5, 30.0),
    }


def _mask(shape: Shape, kind: int, seed: int) -> Tensor:
    """Scattered holes, padding, a bias, or a bias with holes."""
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(shape, generator=generator)
    lengths = torch.randint(shape[-1] + 1, (*shape[:-1], 1), generator=generator)
    padding = torch.arange(shape[-1]) < lengths
    return (noise > -0.5, padding, noise, noise.where(padding, -math.inf))[kind]
