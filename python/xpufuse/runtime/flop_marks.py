"""Marks our operators' calls in a profile, with their FLOPs, while someone counts those.

A profile cannot see into a kernel of ours. capture/reports/flops.py reads the marks.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from xpufuse.runtime.gradients import Tensors
from xpufuse.runtime.recorder import each_time_if
from xpufuse.runtime.torch_internals import profiler_scope

BEGIN, END = "xpufuse::begin", "xpufuse::end"
# Ends every operator that is under way, as when a checkpoint has recomputed enough.
RAISED = "xpufuse::raised"

# Those who are counting, in any thread.
counters: list[Any] = []


def mark(name: str) -> None:
    with profiler_scope(name):
        pass


def marked(operator: str, args: Any, run: Callable[[], Tensors]) -> Tensors:
    """run(), between two marks if the operator is a product."""
    formula = next((each for word, each in _FORMULAS.items() if word in operator), None)
    if formula is None:
        return run()
    each_time_if(counters, partial(mark, BEGIN))
    results = run()
    each_time_if(counters, partial(mark, f"{END} {2 * formula(args, results[0])}"))
    return results


def _attention(args: Any, out: Tensor) -> int:
    """Of every pair, whatever the mask. Packed sequences count as equally long."""
    if args.block_tables is not None:
        return 0
    is_packed = args.key_starts is not None
    keys = len(args.key) // max(len(args.key_starts) - 1, 1) if is_packed else args.key.size(-2)
    return int(keys * (args.x.numel() + out.numel()))


def _convolution(args: Any, out: Tensor) -> int:
    return out.numel() * int(math.prod(args.weight.shape[1:]))


def _product(args: Any, out: Tensor) -> int:
    return out.numel() * int(args.x.size(-1))


def _layers(args: Any, out: Tensor) -> int:
    fields = zip(args._fields, args, strict=True)
    weights = [each for name, each in fields if "weight" in name and isinstance(each, Tensor)]
    return int(math.prod(args[0].shape[:-1])) * sum(each.numel() for each in weights)


# The number of multiplications, by the first of these words that is in the operator's name.
_FORMULAS: dict[str, Callable[[Any, Any], int]] = {
    "attention": _attention,
    "conv": _convolution,
    "matmul": _product,
    "quantized": _product,
    "linear": _layers,
    "mlp": _layers,
}
