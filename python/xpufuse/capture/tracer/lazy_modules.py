"""Keeps the draws with which a lazy module is initialized during a trace.

Dynamo rewinds the generators after each attempt at a trace. Lazy layers in different graphs would
then all start with the same weights.
"""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from xpufuse.runtime.backends.device_graphs import random_rewinder


def devices_of_lazy_parameters(module: nn.Module) -> set[torch.device]:
    devices = {each.device for each in module.parameters() if is_lazy(each)}
    return devices - {torch.device("meta")}


class LazyDraws:
    """The generators, as the lazy modules that a trace has initialized left them."""

    def __init__(self) -> None:
        self._rewinders: dict[torch.device, Callable[[], None]] = {}

    def keep(self, devices: set[torch.device]) -> None:
        self._rewinders |= {each: random_rewinder(each) for each in devices}

    def put_back(self) -> None:
        for rewind in self._rewinders.values():
            rewind()
