"""Replays a whole model of transformers, for a call that adds a few tokens to a cache."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from xpufuse.capture.decoders import main_input
from xpufuse.capture.regions import why_watched
from xpufuse.llm.decoding.block import BlockForward
from xpufuse.llm.decoding.cache import extent_for
from xpufuse.llm.decoding.calls import Call, Unrecognised
from xpufuse.llm.decoding.decoder import LARGEST_BATCH, Decoder, Target
from xpufuse.llm.decoding.forward import DecodingForward
from xpufuse.llm.decoding.model_tracing import MASK, Layout
from xpufuse.llm.decoding.replay import Replay
from xpufuse.llm.layers import blocks_of
from xpufuse.runtime.backends import device_graphs
from xpufuse.runtime.private_names import why_unsupported
from xpufuse.runtime.torch_internals import is_profiling

# In the whole batch. A replay is made for one number of tokens, and more have little to gain.
MOST_TOKENS = 64


class ModelDecoder(Decoder):
    def _prepare(self, target: Target, call: Call) -> Callable[[], Any] | None:
        """Nothing for a call of another kind, such as a prompt."""
        args, kwargs = call
        x = main_input(args, kwargs)
        caches = [each for each in kwargs.values() if type(each) is DynamicCache]
        if type(x) is not Tensor or len(caches) != 1 or not _may_replay(x):
            return None
        (cache,), (batch, tokens) = caches, x.shape[:2]
        if not (extent := extent_for(cache, slice(None), tokens)):
            return None
        others = [each for name, each in kwargs.items() if name != MASK]
        for each in (*args, *others):
            if isinstance(each, Tensor) and each is not x and each.shape[-1:] != (tokens,):
                raise Unrecognised("it is given a tensor that may grow with the cache")
        if (mask := kwargs.get(MASK)) is not None:
            if type(mask) is not Tensor or mask.shape != (batch, extent.length + tokens):
                raise Unrecognised(f"its {MASK} is not [batch, keys]")
            spare = 0, extent.capacity - mask.shape[1]
            # Attention is quickest with no mask, which to transformers means one of ones.
            kwargs = kwargs | {MASK: None if mask.all() else nn.functional.pad(mask, spare)}
        layout = Layout(extent.form, extent.capacity, tuple(cache.is_sliding), tokens)
        family = layout, torch.is_inference_mode_enabled()
        kind = partial(Replay, layout)
        found, inputs = self._recorded(kind, family, target, (args, kwargs), x, tokens=1)
        return partial(found, inputs, extent)


class ModelForward(DecodingForward):
    decoder_type = ModelDecoder


def install(module: nn.Module) -> None:
    for block in blocks_of(module):
        BlockForward(block).install()
    if model := next((each for each in module.modules() if _is_model(each)), None):
        ModelForward(model).install()


def unpickled(
    module: nn.Module, previous: Callable[..., Any] | None, is_active: bool = True
) -> DecodingForward:
    forward = ModelForward(module) if _is_model(module) else BlockForward(module)
    forward.previous, forward.is_active = previous, is_active and not why_unsupported()
    return forward


def _is_model(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel)


def _may_replay(x: Tensor) -> bool:
    batch, tokens, *_ = *x.shape, 0, 0
    fits = batch <= LARGEST_BATCH and 0 < batch * tokens <= MOST_TOKENS
    is_seen = why_watched() or is_profiling()
    return fits and not is_seen and (x.is_cpu or not device_graphs.is_capturing())
