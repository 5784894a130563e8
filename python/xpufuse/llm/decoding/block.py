"""Runs a block's calls by their recordings."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from xpufuse.capture.regions import why_watched
from xpufuse.llm.decoding.calls import Call
from xpufuse.llm.decoding.decoder import LARGEST_BATCH, Decoder, Target
from xpufuse.llm.decoding.forward import DecodingForward
from xpufuse.llm.decoding.model_tracing import ModelTracer
from xpufuse.llm.decoding.recording import Recording
from xpufuse.llm.decoding.stand_ins import MOST_TOKENS
from xpufuse.runtime.torch_internals import innermost_function_mode


class BlockDecoder(Decoder):
    def _prepare(self, target: Target, call: Call) -> Callable[[], Any] | None:
        if not (args := call[0]):
            return None
        if isinstance(tracer := innermost_function_mode(), ModelTracer):
            self._changes = 0  # The model would remember a refusal for good.
            return partial(tracer.call_block, partial(self._recording_for, target), call)
        shape = args[0].shape if type(args[0]) is Tensor else ()
        fits = len(shape) == 3 and 0 < shape[0] <= LARGEST_BATCH and 0 < shape[1] <= MOST_TOKENS
        if not fits or why_watched():
            return None
        recording, inputs = self._recording_for(target, call)
        return partial(recording, inputs)

    def _recording_for(self, target: Target, call: Call) -> tuple[Recording, list[Any]]:
        x = call[0][0]
        recording, inputs = self._recorded(Recording, x.shape[1] == 1, target, call, x, x.shape[1])
        recording.check_caches(inputs)
        return recording, inputs


class BlockForward(DecodingForward):
    decoder_type = BlockDecoder

    def __setstate__(self, state: dict[str, Any]) -> None:
        """For the pickles from before pickles.py, which name this class."""
        BlockForward.__init__(self, state["module"])
        self.previous = state["previous"]
