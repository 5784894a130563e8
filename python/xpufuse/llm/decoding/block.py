"""What llm.optimize() puts in place of each block's forward."""

from typing import Any

import torch
from torch import Tensor

from xpufuse.capture.capture import run_own_code
from xpufuse.capture.regions import why_watched
from xpufuse.llm.decoding.calls import Call, Unrecognised
from xpufuse.llm.decoding.forward import LARGEST_BATCH, DecodingForward
from xpufuse.llm.decoding.model_tracing import ModelTracer
from xpufuse.llm.decoding.recording import Recording
from xpufuse.llm.decoding.stand_ins import MOST_TOKENS
from xpufuse.runtime.torch_internals import innermost_function_mode


class BlockForward(DecodingForward):
    """Runs a call without gradients by its recording. Any other runs the block's own code."""

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and not torch.is_grad_enabled() and not torch.compiler.is_compiling():
            if isinstance(tracer := innermost_function_mode(), ModelTracer):
                self._changes = 0  # The model would remember a refusal for good.
                return tracer.call_block(self._recording_for, (args, kwargs))
            x = args[0]
            shape = x.shape if type(x) is Tensor else ()
            fits = len(shape) == 3 and 0 < shape[0] <= LARGEST_BATCH and 0 < shape[1] <= MOST_TOKENS
            if fits and not why_watched():
                try:
                    recording, inputs = self._recording_for((args, kwargs))
                except Unrecognised as error:
                    self.objection = str(error)
                else:
                    return recording(inputs)
        return run_own_code(self.module, self.previous, *args, **kwargs)

    def _recording_for(self, call: Call) -> tuple[Recording, list[Any]]:
        x = call[0][0]
        recording, inputs = self._recorded(Recording, x.shape[1] == 1, call, x, x.shape[1])
        recording.check_caches(inputs)
        return recording, inputs

    def __setstate__(self, state: dict[str, Any]) -> None:
        """For the pickles from before pickles.py, which name this class."""
        BlockForward.__init__(self, state["module"])
        self.previous = state["previous"]
