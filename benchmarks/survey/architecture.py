"""What the survey needs to know of an architecture."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from torch import Tensor, nn

Batch = dict[str, Tensor]


class Checkpointing(StrEnum):
    NONE = "none"
    NON_REENTRANT = "non-reentrant"
    REENTRANT = "reentrant"


@dataclass(frozen=True)
class Architecture:
    library: str
    family: str
    build: Callable[[], nn.Module]
    # Draws from the CPU's generator.
    batch: Callable[[], Batch]
    # Calls the model, and gives its loss and its outputs.
    run: Callable[[Any, Batch], tuple[Tensor, Any]]
    # Turns on the library's own checkpointing, reentrant or not.
    checkpoint: Callable[[Any, bool], None]
    # The kinds with which stock PyTorch can train it.
    checkpointing: tuple[Checkpointing, ...] = tuple(Checkpointing)
    # Entered for stock's passes, and not for ours.
    for_stock: Callable[[], AbstractContextManager[Any]] = nullcontext
