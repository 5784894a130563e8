"""The lasting changes to a model that will not be trained."""

from typing import Any

import torch
from torch import nn

from xpufuse import pickles
from xpufuse.runtime.torch_internals import own_children

# Exactly these classes: a subclass may use its weight where autocast does not convert the rest.
_CAST_LAYERS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.Embedding,
    nn.Linear,
    nn.LSTM,
)


def remove_dropout(model: nn.Module) -> None:
    for parent in list(model.modules()):
        for name, child in list(own_children(parent).items()):
            if isinstance(child, nn.Dropout) and not parent.training:
                identity = nn.Identity().eval()
                # Attention layers read the probability off their dropout.
                vars(identity)["p"] = child.p
                setattr(parent, name, identity)


def cast_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Stores the weights of products and embeddings in `dtype`. Checkpoints keep the old dtype."""
    kept = {
        parameter
        for module in model.modules()
        if type(module) not in _CAST_LAYERS
        for parameter in module.parameters(recurse=False)
    }
    old_dtypes = {
        name: parameter.dtype
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if parameter not in kept
        and parameter.dtype in {torch.float32, torch.bfloat16, torch.float16} - {dtype}
    }
    for name in old_dtypes:
        parameter = model.get_parameter(name)
        parameter.data = parameter.data.to(dtype)
        parameter.grad = None
    if old_dtypes:
        model.register_state_dict_post_hook(_SavedDtypes(old_dtypes))


def _save_as(
    dtypes: dict[str, torch.dtype], _model: nn.Module, state: dict[str, Any], prefix: str, _: object
) -> None:
    """The pickles from before pickles.py name this function."""
    converted: dict[tuple[int, torch.Size], torch.Tensor] = {}
    for name, dtype in dtypes.items():
        value = state.get(prefix + name)
        # The tracer asks for the parameters themselves.
        if value is not None and not isinstance(value, nn.Parameter):
            tie = value.data_ptr(), value.shape
            state[prefix + name] = converted.setdefault(tie, value.to(dtype))


class _SavedDtypes(dict[str, torch.dtype]):
    """A hook for state_dict()."""

    _from_public_api = True  # PyTorch's own mark, which an unpickled one needs too.
    __call__ = _save_as

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.reduction("saved dtypes", dict(self))
