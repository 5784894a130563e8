"""One kind of call of one block: traced and fused. Like blocks share that work."""

import weakref
from collections import deque
from collections.abc import Set
from contextlib import suppress
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule, Node
from transformers.cache_utils import DynamicCache

from xpufuse.capture.rewriting import rewrite
from xpufuse.graph.effects import is_input, storages, writes
from xpufuse.graph.nodes import example
from xpufuse.graph.settings import Settings
from xpufuse.llm.decoding.cache import update_cache
from xpufuse.llm.decoding.calls import Unrecognised, is_mask
from xpufuse.llm.decoding.segments import in_segments
from xpufuse.llm.decoding.static import make_static
from xpufuse.llm.decoding.tracing import Request, Tracer, varies
from xpufuse.ops.quantized.forms import FORMS


class Program:
    """A fused graph as a function. It holds no weights."""

    def __init__(self, key: object, tracer: Tracer, is_prompt: bool) -> None:
        self.key, self.log, graph = key, tracer.log, tracer.graph
        places = {node: place for place, node in enumerate(graph.nodes)}
        updates = [node for node in graph.nodes if node.target is update_cache]
        # Among the function's arguments, each cache that it updates and the index of its layer.
        self.updates = [(places[node.args[0]], places[node.args[3]]) for node in updates]
        returned = storages([*map(example, [*places][-1].all_input_nodes)])
        if returned & storages([*map(example, updates)]):
            raise Unrecognised("it returns the cache's tensors")
        fuse(graph)
        _reshape_what_varies(graph)
        self.function = in_segments(graph)
        self.static = None if is_prompt else make_static(graph)


# A stack's blocks are recorded one after another, and may be of a few kinds in turn.
_recent: deque[weakref.ref[Program]] = deque(maxlen=4)


class Recording:
    def __init__(self, request: Request) -> None:
        """Only one at a time can be made."""
        args, kwargs = request.call
        self._is_prompt = request.tokens > 1 and not any(map(is_mask, (*args, *kwargs.values())))
        self.reads = request.state.reads
        for other in [each() for each in reversed(_recent)]:
            if other and other.key == request.key:
                with suppress(Unrecognised):
                    self.constants = Tracer(request, self._is_prompt, like=other.log).constants
                    self.program = other
                    return
        tracer = Tracer(request, self._is_prompt)
        self.program, self.constants = (
            Program(request.key, tracer, self._is_prompt),
            tracer.constants,
        )
        _recent.append(weakref.ref(self.program))

    def __call__(self, inputs: list[Any]) -> Any:
        return self.program.function(*inputs, *self.constants)

    def layers(self, inputs: list[Any]) -> list[tuple[Any, int]]:
        """Each cache that it updates, with the index of the layer."""
        given = [*inputs, *self.constants]
        return [(given[cache], given[index]) for cache, index in self.program.updates]

    def check_caches(self, inputs: list[Any]) -> None:
        for cache, index in self.layers(inputs) if self._is_prompt else ():
            if type(cache) is not DynamicCache or cache.get_seq_length(index):
                raise Unrecognised("it has several tokens and no mask, and no empty DynamicCache")


def fuse(graph: Graph, writable: Set[Node] = frozenset()) -> None:
    rewrite(GraphModule(nn.Module(), graph), Settings())
    for node in graph.nodes:
        if not _is_given(node) and any(map(_is_given, writes(node) - writable)):
            raise Unrecognised(f"{node.name} overwrites an argument or a weight")
        if any(each.meta.get("is_quantized") for each in node.all_input_nodes):
            node.meta["is_quantized"] = node.target == "t"
            node.target = FORMS.get(node.target, node.target)


def _is_given(node: Node) -> bool:
    """Or a call that the tracer has put in, such as a cache's update, which only reads."""
    return is_input(node) or str(getattr(node.target, "__module__", "")).startswith(__package__)


def _reshape_what_varies(graph: Graph) -> None:
    """The block takes the cache's tensors to be dense, but ours have gaps."""
    for node in graph.nodes:
        if node.target == "view" and varies(node.args[0]):
            given = (*node.args, *node.kwargs.values())
            if not any(isinstance(each, torch.dtype) for each in given):
                node.target, node.args, node.kwargs = "reshape", given, {}
