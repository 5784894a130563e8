"""Language models on small hardware: quantized weights, their checkpoints, and fast decoding."""

from xpufuse.llm.checkpoints.parts import CheckpointError
from xpufuse.llm.loading import load
from xpufuse.llm.merging import dequantize
from xpufuse.llm.optimization import optimize
from xpufuse.llm.quantizers import quantize
from xpufuse.llm.saving import save
from xpufuse.llm.weights import QuantizedWeight

__all__ = [
    "CheckpointError",
    "QuantizedWeight",
    "dequantize",
    "load",
    "optimize",
    "quantize",
    "save",
]
