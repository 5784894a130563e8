"""Gives entries to a child that an optimized model gets later, as in Lightning's setup().

A region finds new children when it is called, but such a model's own forward may never be.
"""

import functools

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from xpufuse.capture.forward import Forward


@functools.cache
def listen() -> None:
    register_module_module_registration_hook(_on_registration)


def _on_registration(parent: nn.Module, place: str, child: nn.Module | None) -> None:
    if torch.compiler.is_compiling() or child is None or "forward" not in vars(parent):
        return
    forward = Forward.within(parent)
    if forward and forward.region and not forward.region.tally.calls:
        optimized = forward.region.optimized
        optimized.attach(nn.ModuleList([child]))
        # The parameter that had the warning's hook may be the old child's.
        kept = (each for name, each in parent.named_children() if name != place)
        optimized.ledger.alarm.arm(x for each in (*kept, child) for x in each.parameters())
