"""Hands the tokens of transformers' generate() to a decoder, which a layer above this one makes.

For a single token, Dynamo's guards and graphs would cost more than they gain.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn


class Decoder(Protocol):
    """Of one module, which it does not hold."""

    # Why a call without gradients last ran the module's own code.
    objection: str | None

    def prepare(
        self, module: nn.Module, previous: Any, args: Any, kwargs: dict[str, Any]
    ) -> Callable[[], Any] | None:
        """The call, ready to run. Nothing if the module must run in some other way."""

    def forget(self) -> None:
        """Drops its recordings."""

    def release_old_weights(self) -> None:
        """Drops the recordings that read a weight which has moved, or has been replaced."""


# Each gives a decoder to a module's region, if it can. optimization.py adds ours.
providers: list[Callable[[nn.Module], None]] = []


def is_token(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the call adds one token of each sequence to a cache, without gradients."""
    if torch.is_grad_enabled() or not _caches_in(args, kwargs):
        return False
    x = main_input(args, kwargs)
    return isinstance(x, Tensor) and x.shape[1:2] == (1,)


def main_input(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    given = *args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")
    return next((each for each in given if each is not None), None)


def has_grown_cache(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """A decoder's layers change their class when they are read, which Dynamo cannot trace."""
    layers = (x for each in _caches_in(args, kwargs) for x in vars(each).get("layers", ()))
    return any(hasattr(type(each), "settled") for each in layers)


def _caches_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    kind = getattr(sys.modules.get("transformers.cache_utils"), "Cache", None)
    return [x for x in (*args, *kwargs.values()) if kind in type(x).__mro__] if kind else []
