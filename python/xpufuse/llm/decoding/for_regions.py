"""Gives decoders to the regions of a model that has xpufuse.optimize(), as it first generates."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from xpufuse.capture.forward import region_of
from xpufuse.llm.decoding.block import BlockDecoder
from xpufuse.llm.decoding.model import ModelDecoder
from xpufuse.llm.layers import blocks_of
from xpufuse.runtime.torch_internals import APPLY, is_sharded


def provide(module: nn.Module) -> None:
    """A whole model's recording is made of its blocks', however few those are."""
    if isinstance(module, PreTrainedModel):
        _give(module, ModelDecoder)
        for block in blocks_of(module):
            _give(block, BlockDecoder)
    elif (region := region_of(module)) and region.position is not None:
        _give(module, BlockDecoder)


def _give(module: nn.Module, kind: type[BlockDecoder | ModelDecoder]) -> None:
    region = region_of(module)
    model = region and region.decoder is None and region.optimized.model()
    # FSDP gathers the weights to other addresses for each generation.
    if region and model and not any(map(is_sharded, model.modules())):
        region.decode_with(kind(module))
        if APPLY not in vars(PreTrainedModel):
            setattr(PreTrainedModel, APPLY, _apply)


def _apply(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Behind `.to()`. It is on the class, so that copies and pickles know nothing of it."""
    try:
        return getattr(super(PreTrainedModel, model), APPLY)(*args, **kwargs)
    finally:
        if region := region_of(model):
            region.release_old_weights()
