"""llm.optimize(). Dynamo and transformers load on the first call."""

import ctypes
import warnings
from typing import TypeVar

import torch
from torch import nn

from xpufuse import extras
from xpufuse.errors import ArgumentError
from xpufuse.llm.layers import Layer, adapters_of, blocks_of, head_of, is_quantized, linear_layers
from xpufuse.llm.libraries import mark_for_kbit_training
from xpufuse.llm.quantizers import quantize
from xpufuse.llm.saving import redirect_saving
from xpufuse.llm.weights import QuantizedWeight
from xpufuse.ops.quantized.matrix import BITS
from xpufuse.runtime.eligibility import KERNEL_DTYPES, PLAIN_TYPES
from xpufuse.runtime.private_names import warn_if_unsupported
from xpufuse.runtime.torch_internals import own_buffers, unsaved_buffer_names

M = TypeVar("M", bound=nn.Module)


def optimize(
    model: M,
    dtype: torch.dtype | None = None,
    weights: str | None = None,
    *,
    group_size: int | None = None,
    symmetric: bool | None = None,
    head: str | None = "int8",
) -> M:
    """Makes a language model generate with the fused operators, in place.

    `dtype` converts its parameters. `weights` quantizes the linear layers in its blocks to "int8",
    "int4" or "nf4", and then `head` is the kind of the output layer, or None to leave that.
    """
    from xpufuse.capture.forward import detach

    with extras.importing("llm", "llm.optimize"):
        from xpufuse.llm.decoding.model import install

    if not isinstance(model, nn.Module):
        raise ArgumentError(
            f"llm.optimize: model is a {type(model).__name__}, not a torch.nn.Module"
        )
    check_choices("llm.optimize", dtype, weights=weights, head=head)
    blocks = list(blocks_of(model))
    # Nothing changes until every weight has been quantized.
    quantized = {}
    if weights is not None:
        layers = _quantizable(model, {each for block in blocks for each in block.modules()})
        if not layers and not is_quantized(model):
            raise ArgumentError(
                f"llm.optimize: {type(model).__name__} has no list of blocks with linear layers, "
                "so there is nothing to quantize"
            )
        quantized = _quantized(layers, weights, group_size, symmetric)
        quantized |= quantize_head(model, head)
        _warn_of_stacked_weights(blocks)
    for layer, weight in quantized.items():
        layer.replace_weight(weight)
    if dtype is not None:
        _convert(model, dtype)
    redirect_saving(model)
    mark_for_kbit_training(model)
    detach(model)
    if not warn_if_unsupported():
        install(model)
    _release_freed_memory()
    return model


def check_choices(caller: str, dtype: object, **kinds: object) -> None:
    if dtype not in (None, *KERNEL_DTYPES):
        raise ArgumentError(
            f"{caller}: dtype is {dtype!r} but must be torch.float32, bfloat16 or float16"
        )
    for name, kind in kinds.items():
        if kind not in (None, *BITS):
            raise ArgumentError(
                f"{caller}: {name} is {kind!r} but must be 'int8', 'int4', 'nf4' or None"
            )


def quantize_head(model: nn.Module, kind: str | None) -> dict[Layer, QuantizedWeight]:
    """An embedding that was tied to it stays as it is."""
    return _quantized(_quantizable(model, {head_of(model)}), kind, None, None) if kind else {}


def _quantizable(model: nn.Module, among: set[nn.Module | None]) -> dict[str, Layer]:
    adapters = adapters_of(model)
    return {
        name: layer
        for name, layer in linear_layers(model).items()
        if layer.module in among
        and layer.module not in adapters
        and type(layer.module.weight) in PLAIN_TYPES
    }


def _quantized(
    layers: dict[str, Layer], kind: str, group_size: int | None, symmetric: bool | None
) -> dict[Layer, QuantizedWeight]:
    weights = {}
    for name, layer in layers.items():
        try:
            weights[layer] = quantize(layer.weight, kind, group_size, symmetric)
        except ArgumentError as error:
            raise ArgumentError(f"llm.optimize: {name}.weight: {error}") from None
    return weights


def _warn_of_stacked_weights(blocks: list[nn.Module]) -> None:
    sizes = [(each.dim(), each.numel()) for block in blocks for each in block.parameters()]
    share = sum(size for rank, size in sizes if rank > 2) / sum(size for _, size in sizes)
    if share > 0.1:
        warnings.warn(
            f"llm.optimize: {share:.0%} of the blocks' weights are not those of linear layers, "
            "as with a mixture of experts, and stay unquantized",
            stacklevel=3,
        )


def _release_freed_memory() -> None:
    """glibc would keep what the old weights took."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _convert(model: nn.Module, dtype: torch.dtype) -> None:
    """As loading in that dtype would: buffers that are not saved keep their precision."""
    kept = [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in own_buffers(module).items()
        if name in unsaved_buffer_names(module)
    ]
    model.to(dtype)
    for module, name, buffer in kept:
        setattr(module, name, buffer)
