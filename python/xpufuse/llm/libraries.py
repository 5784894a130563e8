"""Teaches PEFT and transformers about a QuantizedWeight, which neither has a way to ask about.

Their methods are wrapped, and do as before for any model without such a weight.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn

from xpufuse.ops.quantized.linear import Quantized

_MARK = "_xpufuse_wraps"
_KBIT, _IS_OURS = "hqq_quantized", "xpufuse"


def adapt_libraries() -> None:
    """Those that are imported by now. It runs whenever a weight is frozen, which it is as it
    becomes a parameter, and again as PEFT adds adapters."""
    from xpufuse.llm import merging

    if model := getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None):
        _wrap(model, "get_memory_footprint", _memory_footprint)
    if layer := getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTunerLayer", None):
        kinds = layer.__subclasses__()
        for kind in kinds:
            kinds += kind.__subclasses__()
            _wrap(kind, "merge", merging.merge)
            _wrap(kind, "unmerge", merging.unmerge)
    if wrapper := getattr(sys.modules.get("peft.utils.other"), "ModulesToSaveWrapper", None):
        _wrap(wrapper, "update", _with_plain_copies)
    if saving := sys.modules.get("peft.peft_model"):
        _wrap(saving, "get_peft_model_state_dict", _with_plain_values)


def mark_for_kbit_training(model: nn.Module) -> None:
    """PEFT's prepare_model_for_kbit_training turns checkpointing on only for the quantizers that it
    knows. Of their marks, this is the one to which nothing else gives a meaning."""
    for module in model.modules():
        if hasattr(type(module), "save_pretrained"):
            if any(isinstance(each, Quantized) for each in module.parameters()):
                vars(module)[_KBIT] = _IS_OURS
            elif vars(module).get(_KBIT) == _IS_OURS:
                del vars(module)[_KBIT]


def _wrap(owner: object, name: str, ours: Callable[..., Any]) -> None:
    """`ours` takes the owner's own function, and then that function's arguments."""
    stock = vars(owner).get(name)
    if stock is None or hasattr(stock, _MARK):
        return

    @wraps(stock)
    def method(*args: Any, **kwargs: Any) -> Any:
        return ours(stock, *args, **kwargs)

    setattr(method, _MARK, True)
    setattr(owner, name, method)


def _memory_footprint(stock: Callable[..., int], model: nn.Module, *args: Any, **more: Any) -> int:
    """transformers multiplies each parameter's number of elements by the size of its dtype."""
    weights: list[Any] = [each for each in model.parameters() if isinstance(each, Quantized)]
    saved: int = sum(each.numel() * each.element_size() - each.stored_bytes for each in weights)
    return stock(model, *args, **more) - saved


def _with_plain_copies(stock: Callable[..., None], wrapper: Any, *args: Any, **more: Any) -> None:
    """PEFT trains a copy of each of its modules_to_save, which needs a weight that can change."""
    stock(wrapper, *args, **more)
    for module in wrapper.modules_to_save.modules():
        if isinstance(weight := getattr(module, "weight", None), Quantized):
            module.weight = nn.Parameter(weight.dequantize().contiguous(), weight.requires_grad)


def _with_plain_values(stock: Callable[..., dict[str, Any]], *args: Any, **more: Any) -> Any:
    """An adapter's file may have the output layer too, and safetensors holds only plain tensors."""
    return {
        name: each.dequantize() if isinstance(each, Quantized) else each
        for name, each in stock(*args, **more).items()
    }
