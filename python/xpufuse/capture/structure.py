"""What a module's submodules say about how to capture it: its stacks, its head and its parts."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn
from torch.nn.parameter import is_lazy

from xpufuse.graph.passes.embeddings import is_worth_pooling
from xpufuse.runtime.backends.device_graphs import GRAPH_CLASSES
from xpufuse.runtime.torch_internals import is_sharded

# A stack with fewer blocks, or with fewer parameters in all, is quick to capture whole.
FEWEST_BLOCKS = 3
FEWEST_PARAMETERS = 48
FEWEST_IN_A_BLOCK = 4
# Up to this many, tracing every block adds a few seconds to the first call.
MOST_IN_A_SHORT_STACK = 256


class Structure(NamedTuple):
    # It holds a deep stack, whose block is captured once, or modules that FSDP gathers in turn.
    must_split: bool
    # The last Linear, unless that is in such a stack.
    head: nn.Module | None
    # It is only a short stack, on a GPU. There a call for each block would outlast the kernels.
    is_short_stack: bool


def structure_of(module: nn.Module) -> Structure:
    _, *inner = modules = list(module.modules())
    blocks = {block for each in modules for block in repeated_blocks(each)}
    has_shards = any(map(is_sharded, inner))
    last = next((each for each in reversed(inner) if type(each).forward is nn.Linear.forward), None)
    is_stacked = any(each is last for block in blocks for each in block.modules())
    has_only_blocks = all(each in blocks for each in callable_children(module) if has_layers(each))
    is_short_stack = has_only_blocks and not has_shards and _is_short_on_a_gpu(module)
    return Structure(bool(blocks) or has_shards, None if is_stacked else last, is_short_stack)


def _is_short_on_a_gpu(module: nn.Module) -> bool:
    devices = [each.device.type for each in module.parameters()]
    return len(devices) <= MOST_IN_A_SHORT_STACK and set(devices) <= GRAPH_CLASSES.keys()


def kind_of(module: nn.Module) -> object:
    """Modules of one kind share their graphs."""
    return type(module), tuple(each.size() for each in module.parameters() if not is_lazy(each))


def repeated_blocks(container: nn.Module) -> dict[nn.Module, int]:
    """Each with its position, if the container is a deep stack."""
    if not isinstance(container, nn.ModuleList | nn.Sequential | nn.ModuleDict):
        return {}
    # Each graph hands images back in their own layout, which would cost two copies a block.
    sizes = {
        child: len(parameters)
        for child in container.children()
        if len(parameters := list(child.parameters())) >= FEWEST_IN_A_BLOCK
        and not any(isinstance(each, nn.Conv2d) for each in child.modules())
    }
    counts = Counter(map(kind_of, sizes))
    blocks = {
        child: position
        for position, child in enumerate(container.children())
        if child in sizes and counts[kind_of(child)] >= FEWEST_BLOCKS
    }
    return blocks if sum(sizes[block] for block in blocks) >= FEWEST_PARAMETERS else {}


def callable_children(module: nn.Module) -> Iterator[nn.Module]:
    """Through the containers that cannot be called."""
    for child in module.children():
        yield from [child] if is_callable(child) else callable_children(child)


def is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def has_layers(module: nn.Module) -> bool:
    return any(
        not isinstance(each, nn.Embedding) or is_worth_pooling(parameter)
        for each in module.modules()
        for parameter in each.parameters(recurse=False)
    )
