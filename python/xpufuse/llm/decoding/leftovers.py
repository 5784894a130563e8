"""What a trainer leaves on a model of transformers between generations, and no token depends on.

TRL switches checkpointing off for each generate(), and then on again, which adds another hook to
the embedding. It also gives the model a new copy of its generation_config.
"""

import sys
from traceback import walk_stack
from types import FunctionType

# They may change freely, unless the recorded code names them.
LOOSE_ATTRIBUTES = {"generation_config", "_require_grads_hook", "_require_grads_hooks"}
_HOOK = "PreTrainedModel.enable_input_require_grads.<locals>.make_inputs_require_grads"


def is_idle_hook(value: object) -> bool:
    """It has the embedding's result require a gradient, which none of a replay's results get."""
    return type(value) is FunctionType and value.__code__.co_qualname == _HOOK


def is_in_idle_hook() -> bool:
    return any(frame.f_code.co_qualname == _HOOK for frame, _ in walk_stack(sys._getframe()))
