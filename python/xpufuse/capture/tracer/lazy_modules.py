"""Keeps the draws with which a lazy module is initialized during a trace.

Dynamo rewinds the generators after each attempt at a trace. Lazy layers in different graphs would
then all start with the same weights.
"""

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

RandomStates = dict[torch.device, Tensor]


def devices_of_lazy_parameters(module: nn.Module) -> set[torch.device]:
    devices = {each.device for each in module.parameters() if is_lazy(each)}
    return devices - {torch.device("meta")}


def random_states(devices: set[torch.device]) -> RandomStates:
    return {
        each: torch.get_rng_state()
        if each.type == "cpu"
        else torch.get_device_module(each).get_rng_state(each)
        for each in devices
    }


def set_random_states(states: RandomStates) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
