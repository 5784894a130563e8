"""Measures how much of a program's work optimize() reaches, whatever its regions report."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.autograd import profiler

from xpufuse.capture.reports.flops import CONVOLUTION, Counter, Event, Flops, matters


@contextmanager
def captured_flops() -> Iterator[Flops]:
    """Counts the FLOPs of every linear layer, convolution, matrix product and attention in the
    block: in forward passes, and where a checkpoint recomputes them.

    After the block, `share` is the part that ran inside captured graphs or our operators. It uses
    PyTorch's profiler, so no other may be running, and it misses threads that the block starts.
    """
    counter = Counter(Flops())
    with profiler.profile(record_shapes=True, use_kineto=True) as profile, counter.marking():
        if counter.has_gaps:
            raise RuntimeError(f"captured_flops: torch {torch.__version__} would count traces too")
        yield counter.flops
    threads = defaultdict(list)
    results: Any = profile.kineto_results
    for each in results.events():
        if matters(name := each.name()):
            start, shapes = each.start_ns(), each.shapes()
            positions = _positions(shapes, each.concrete_inputs()) if name == CONVOLUTION else 0
            end, has_gradient_mode = start + each.duration_ns(), each.sequence_nr() >= 0
            event = Event(start, end, name, shapes, has_gradient_mode, positions)
            threads[each.start_thread_id()].append(event)
    for events in threads.values():
        counter.add(events)


def _positions(shapes: list[list[int]], options: list[Any]) -> int:
    (batch, _, *sizes), (_, _, *kernel) = shapes[:2]
    *per_dimension, is_transposed = options[3:7]
    if not is_transposed:
        strides, pads, dilations = (each * len(sizes) for each in per_dimension)
        sizes = [
            (size + 2 * pad - dilation * (taps - 1) - 1) // stride + 1
            for size, taps, stride, pad, dilation in zip(
                sizes, kernel, strides, pads, dilations, strict=False
            )
        ]
    return batch * math.prod(sizes)
