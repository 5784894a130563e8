"""What a training framework needs beyond its model's modules."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import nn


def adapt(model: nn.Module) -> None:
    """Before each outermost call of a region, since a framework may be imported at any time."""
    if "trl.trainer.utils" in sys.modules:
        from xpufuse.capture import trl

        trl.stand_in()
        trl.attach_references(model)


def release(model: nn.Module) -> None:
    """Undoes what adapt() did to other models on this one's behalf."""
    if trl := sys.modules.get("xpufuse.capture.trl"):
        trl.detach_references(model)


def runs_own_code(kwargs: Mapping[str, Any]) -> bool:
    """Whether the call is for TRL's own forward, whose loss a graph would hide from us."""
    return kwargs.get("fused_lm_head") is True
