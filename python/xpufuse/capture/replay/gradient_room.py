"""Lets a backward pass fit its large gradients into the memory of the small activations.

An image model's tensors shrink as it goes. PyTorch's allocator gives each a block of its own, and
cannot join those when backward needs larger ones. So the last activations share one large block.
"""

from contextlib import suppress

import torch
from torch.fx import Graph

from xpufuse.graph.escapes import needs_gradient
from xpufuse.graph.nodes import bytes_of
from xpufuse.runtime.backends.device_graphs import is_capturing

# Two gradients enter a residual block's norm and two leave it. The rest is for workspace.
LIVE_GRADIENTS = 6
# Smaller tensors waste little.
FEWEST_BYTES = 32 * 2**20


def make_gradient_room(graph: Graph, device: torch.device) -> None:
    sizes = {x: bytes_of(x) for x in graph.nodes if "producer" in x.meta and needs_gradient(x)}
    largest, total, is_first = max(sizes.values(), default=0), 0, True

    def open_block() -> None:
        """Once for ordinary tensors, and once in each recording."""
        nonlocal is_first
        if is_first or is_capturing():
            is_first = False
            with suppress(torch.OutOfMemoryError):
                torch.empty(total, dtype=torch.uint8, device=device)

    for node, size in reversed(sizes.items()):
        if size == largest or largest < FEWEST_BYTES:
            return
        if (total := total + size) >= LIVE_GRADIENTS * largest:
            with graph.inserting_before(node):
                graph.call_function(open_block)
            return
