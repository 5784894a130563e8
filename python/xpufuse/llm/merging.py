"""PEFT's merge and unmerge, for a layer whose weight is quantized, and llm.dequantize().

PEFT's own code does the arithmetic on a plain weight, so this serves every kind of adapter.
"""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from xpufuse.errors import ArgumentError
from xpufuse.llm.layers import head_of
from xpufuse.llm.libraries import mark_for_kbit_training
from xpufuse.llm.requantizing import requantize
from xpufuse.llm.weights import QuantizedWeight

M = TypeVar("M", bound=nn.Module)

# On an adapted layer: the weight from before its merges, and the checksum of the one after them.
_UNMERGED = "_xpufuse_unmerged"
_ROUNDING = (
    "Merging rounds the quantized weights again. That keeps the adapter's update on average, and "
    "adds noise, so the model's outputs change. For an exact merge, call "
    "xpufuse.llm.dequantize(model) first"
)


def dequantize(model: M) -> M:
    """Gives each quantized weight of the model plain, frozen values in its place."""
    if not isinstance(model, nn.Module):
        raise ArgumentError(
            f"llm.dequantize: model is a {type(model).__name__}, not a torch.nn.Module"
        )
    if any(_UNMERGED in vars(each) for each in model.modules()):
        raise ArgumentError(
            "llm.dequantize: adapters are merged into rounded weights; call unmerge_adapter() first"
        )
    config = getattr(model, "config", None)
    head = head_of(model)
    if config and isinstance(getattr(head, "weight", None), QuantizedWeight):
        # Or saving could leave out a head that no longer has the embedding's values.
        config.tie_word_embeddings = False
    owners: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(weight, QuantizedWeight):
                owners.setdefault(id(weight), []).append((module, name))
    for tied in owners.values():
        plain = _plain(getattr(*tied[0]))
        for module, name in tied:
            setattr(module, name, plain)
    mark_for_kbit_training(model)
    return model


def merge(stock: Callable[..., None], layer: Any, *args: Any, **options: Any) -> None:
    run = partial(stock, layer, *args, **options)
    if not _is_quantized(layer):
        return run()
    return _uncaptured(_merge)(layer, run)


def unmerge(stock: Callable[..., None], layer: Any, *args: Any, **options: Any) -> None:
    run = partial(stock, layer, *args, **options)
    if not _is_quantized(layer):
        return run()
    return _uncaptured(_unmerge)(layer, run)


def _merge(layer: Any, run: Callable[[], None]) -> None:
    base = layer.get_base_layer()
    original = _unmerged_weight(layer) if layer.merged_adapters else base.weight
    _on_plain_weight(layer, run, _rounded)
    if layer.merged_adapters and original is not None:
        vars(layer)[_UNMERGED] = original, base.weight.checksum()


def _unmerge(layer: Any, run: Callable[[], None]) -> None:
    """Subtracting the update would add noise once more, with every merge of a training loop."""
    original = _unmerged_weight(layer)
    _on_plain_weight(layer, run, _rounded if original is None else lambda *_: original)
    vars(layer).pop(_UNMERGED, None)


def _unmerged_weight(layer: Any) -> Tensor | None:
    """Unless the merged one has been overwritten since. It follows that one's moves."""
    weight = layer.get_base_layer().weight
    original, checksum = vars(layer).get(_UNMERGED, (None, None))
    if original is None or checksum != weight.checksum():
        return None
    moved = original.to(weight.device, weight.dtype)
    return moved if moved is original else nn.Parameter(moved, requires_grad=False)


def _on_plain_weight(
    layer: Any, run: Callable[[], None], result: Callable[[QuantizedWeight, Tensor], Tensor]
) -> None:
    """`result` gives the new weight, from the old one and the values that `run` has left.
    If either fails, the layer is left as it was."""
    base, merged = layer.get_base_layer(), copy.copy(layer.merged_adapters)
    weight, bias = base.weight, getattr(base, "bias", None)
    old_bias = None if bias is None else bias.detach().clone()
    try:
        base.weight = _plain(weight)
        run()
        is_idle = layer.merged_adapters == merged
        base.weight = weight if is_idle else result(weight, base.weight.detach())
    except BaseException:
        base.weight, layer.merged_adapters = weight, merged
        if bias is not None:
            bias.data.copy_(old_bias)
        raise


def _rounded(weight: QuantizedWeight, values: Tensor) -> Tensor:
    # In 16 bits the values are rounded themselves, but their change is all that is wanted.
    change = values.float() - weight.dequantize().float()
    if not change.any():
        return weight
    warnings.warn(_ROUNDING, stacklevel=1)
    with torch.inference_mode(False):
        return nn.Parameter(requantize(weight, change), requires_grad=False)


def _plain(weight: QuantizedWeight) -> nn.Parameter:
    with torch.inference_mode(False):
        return nn.Parameter(weight.dequantize().contiguous(), requires_grad=False)


def _is_quantized(layer: Any) -> bool:
    """It is not inside _on_plain_weight, where DoRA merges and unmerges again."""
    return isinstance(getattr(layer.get_base_layer(), "weight", None), QuantizedWeight)


def _uncaptured(function: Callable[..., None]) -> Callable[..., None]:
    """A merged layer's forward unmerges it if its adapters are disabled."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return]
