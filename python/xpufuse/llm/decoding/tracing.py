"""Turns one call of a module into a graph like Dynamo's, in a few milliseconds.

The module runs on tensors without data, so it changes nothing, and cannot branch on a value. What
depends on the number of tokens or keys is run with two counts, which shows the sizes that follow.
"""

import logging
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg
from torch.overrides import TorchFunctionMode

from xpufuse.graph.nodes import example, is_in_place
from xpufuse.llm.decoding.cache import update_cache
from xpufuse.llm.decoding.calls import Call, Unrecognised, map_inputs, open_shape
from xpufuse.llm.decoding.following import Follower
from xpufuse.llm.decoding.lookups import Lookups
from xpufuse.llm.decoding.stand_ins import COUNTS, CacheStandIn, Length
from xpufuse.llm.decoding.state import ModuleState
from xpufuse.llm.weights import QuantizedWeight
from xpufuse.runtime.eligibility import PLAIN_TYPES
from xpufuse.runtime.torch_internals import (
    FakeTensor,
    FakeTensorMode,
    TensorBase,
    no_torch_function,
)

# Each call that a block made, and what it got back.
Log = list[tuple[object, Any]]

_SIZES = {"shape", "size"}
_FACTS = {
    *("dtype", "device", "dim", "ndim", "layout", "requires_grad", "is_floating_point"),
    *("is_cpu", "is_cuda", "is_xpu", "is_meta", "is_nested", "is_sparse"),
    "_set_grad_enabled",  # As under no_grad(). It gives nothing, and the settings show its effect.
}
_FACTS_OF_FIXED_SIZES = {"numel", "__len__", "is_contiguous"}
_WEIGHT_TYPES = *PLAIN_TYPES, QuantizedWeight
_OPERATORS: dict[str, Any] = {"__getitem__": operator.getitem, "__setitem__": operator.setitem}


def varies(node: Node) -> bool:
    """Whether the node's value is a cache, a length, or of a size that changes between calls."""
    return bool(node.meta.get("varies"))


class Request(NamedTuple):
    """For a recording of one call."""

    forward: Callable[..., Any]
    call: Call
    tokens: int  # If there are several, their number is left open.
    key: object  # Two modules can share a graph only if this is the same.
    state: ModuleState  # From then on, it watches what the code has read.
    settings: Callable[[], object]  # They must not change during the call.


class Tracer(TorchFunctionMode):
    """The graph takes the call's inputs and then `constants`: the module's own tensors, and its
    place in the cache.

    Given the log of another block, it only checks that this one makes the same calls.
    """

    def __init__(self, request: Request, is_prompt: bool = False, like: Log | None = None) -> None:
        """A prompt's keys are those of its own tokens."""
        super().__init__()
        self.graph, self.fake_mode = Graph(), FakeTensorMode()
        self.log: Log = []
        self.constants: list[Any] = []
        self._lookups = Lookups(request.forward)
        self._follower, self._like = Follower(self._lookups), like
        self._settings, self._first_settings = request.settings, request.settings()
        self._key_count = "tokens" if is_prompt else "keys"
        self._placeholders: list[Node] = []
        self._inputs = 0
        self._ordinals: dict[int, int] = {}
        self._nodes: dict[int, Node] = {}
        self._twins: dict[Node, Any] = {}  # The values with the second counts, where they differ.
        self._trace(request.forward, *request.call, request.tokens)
        request.state.watch(self._lookups.reads)

    def _trace(self, forward: Any, args: Any, kwargs: dict[str, Any], tokens: int) -> None:
        args, values = map_inputs(partial(self._add_input, tokens), (args, tuple(kwargs.values())))
        with self, _quiet(), self._follower.following():
            out = forward(*args, **dict(zip(kwargs, values, strict=True)))
        if type(out) not in (tuple, FakeTensor):
            raise Unrecognised(f"it returns a {type(out).__name__}")
        self._logged("output", out, lambda: self.graph.output(map_inputs(self._argument, out)))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self._follower.in_traced_call():
            name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
            if name in _FACTS:
                return func(*args, **kwargs or {})
            if name not in _SIZES:
                self._check_settings()
            given = args, kwargs or {}
            return self._logged(func, given, partial(self._add_call, func, name, given))

    def _check_settings(self) -> None:
        if torch.is_grad_enabled() or self._settings() != self._first_settings:
            raise Unrecognised("it switches a setting, such as autocast")

    def _logged(self, function: object, given: Any, add: Callable[[], Any]) -> Any:
        call = function, repr(map_aggregate(given, self._name))
        if self._like is None:
            result = add()
        else:
            expected, result = self._like[len(self.log)]
            if call != expected:
                raise Unrecognised("it is not like the other block")
        self.log.append((call, result))
        return result

    def _name(self, value: Any) -> Any:
        if type(value) is CacheStandIn:
            return "cache", value.place
        if isinstance(value, Length):
            return "length", id(value.source), value.dim
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._lookups.reads:
            return "tensor", id(value)
        if id(value) not in self._ordinals:
            self._ordinals[id(value)] = len(self.constants)
            self.constants.append(value)
        with no_torch_function():
            layout = value.shape, value.stride(), value.dtype, value.device, value.requires_grad
        return "weight", self._ordinals[id(value)], type(value), layout

    def _add_input(self, tokens: int, value: Any) -> Any:
        place, self._inputs = self._inputs, self._inputs + 1
        if not isinstance(value, Tensor):
            return self._stand_in(value, place)
        shape = open_shape(value.shape, tokens)
        return self._logged(
            "input", (), lambda: self._bind(self._placeholder(place), *self._fakes(value, shape))
        )

    def _stand_in(self, cache: object, place: int) -> Any:
        self._placeholder(place).meta["varies"] = True
        return CacheStandIn(type(cache), place, partial(self._update_cache, place))

    def _argument(self, value: Any) -> Any:
        if type(value) is CacheStandIn:
            return self._placeholder(value.place)
        if isinstance(value, Length):
            node = self.graph.call_method("size", (value.source, value.dim))
            node.meta["example_value"], self._twins[node] = value.counts
            node.meta["varies"] = True
            return node
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._nodes:
            if id(value) not in self._ordinals or type(value) not in _WEIGHT_TYPES:
                raise Unrecognised(f"it uses a {type(value).__name__} that is not a plain weight")
            node = self._placeholder(self._inputs + self._ordinals[id(value)])
            node.meta["is_quantized"] = isinstance(value, QuantizedWeight)
            self._bind(node, *self._fakes(value, value.shape))
            self._nodes[id(value)] = node
        return self._nodes[id(value)]

    def _add_call(self, func: Any, name: str, given: Any) -> Any:
        args, kwargs = map_aggregate(given, self._argument)
        if name in _SIZES:
            shape = self._shape(args[0])
            return next((shape[dim] for dim in (*args[1:], *kwargs.values())), shape)
        if name in _FACTS_OF_FIXED_SIZES and not varies(args[0]):
            return func(example(args[0]), **kwargs)
        if name == "unbind" and varies(args[0]):
            raise Unrecognised("it may loop over the tokens or keys")

        if func.__name__ == "__get__":
            node = self.graph.call_function(getattr, (args[0], name))
        elif name in _OPERATORS or func not in _methods(name):
            node = self.graph.call_function(_OPERATORS.get(name, func), args, kwargs)
        else:
            node = self.graph.call_method(name, args, kwargs)
        return self._run(node, partial(_call, func, args, kwargs))

    def _run(self, node: Node, call: Callable[[Callable[[Node], Any]], Any]) -> Any:
        with self.fake_mode:
            value, twin = call(example), None
            if any(each in self._twins for each in node.all_input_nodes):
                twin = call(lambda each: self._twins.get(each, example(each)))
            if node.target == "contiguous":  # Another call's strides may make it copy.
                value = value.detach()
        if is_in_place(node):
            return None if value is None else self._bind(node, value, twin)
        if isinstance(value, Tensor) and any(value is example(x) for x in node.all_input_nodes):
            self.graph.erase_node(node)  # A cast to the same dtype, or an idle dropout.
            return value
        return self._bind(node, value, twin)

    def _bind(self, node: Node, value: Any, twin: Any = None) -> Any:
        node.meta["example_value"] = value
        if isinstance(value, Tensor):
            self._nodes[id(value)] = node
            if twin is not None and twin.shape != value.shape:
                self._twins[node], node.meta["varies"] = twin, True
        elif isinstance(value, tuple | list) and (twin is None or len(twin) == len(value)):
            for index, each in enumerate(value):
                item = self.graph.call_function(operator.getitem, (node, index))
                self._bind(item, each, twin and twin[index])
            node.meta["varies"] = any(map(varies, node.users))
        else:
            raise Unrecognised(f"it calls {node.name}, whose result is not a tensor")
        return value

    def _update_cache(
        self, place: int, key: Tensor, value: Tensor, index: int, *args: Any, **more: Any
    ) -> Any:
        def add() -> Any:
            cache, layer = self._placeholder(place), self._placeholder(self._inputs + ordinal)
            given = map_aggregate(((cache, key, value, layer, *args), more), self._argument)
            pairs = [
                self._fakes(each, (*each.shape[:-2], self._key_count, each.shape[-1]))
                for each in (key, value)
            ]
            node = self.graph.call_function(update_cache, *given)
            return self._bind(node, *zip(*pairs, strict=True))

        with no_torch_function(), self._follower.in_traced_call():
            if type(index) is not int:
                raise Unrecognised(f"its place in the cache is a {type(index).__name__}")
            ordinal = len(self.constants)
            self.constants.append(index)
            return self._logged("update", (place, key, value, args, more), add)

    def _shape(self, node: Node) -> tuple[Any, ...]:
        shape = example(node).shape
        if node not in self._twins:
            return shape  # type: ignore[no-any-return]
        pairs = enumerate(zip(shape, self._twins[node].shape, strict=True))
        return tuple(
            pair[0] if pair[0] == pair[1] else Length(node, dim, pair) for dim, pair in pairs
        )

    def _placeholder(self, place: int) -> Node:
        for name in map("given_{}".format, range(len(self._placeholders), place + 1)):
            with self.graph.inserting_after(next(reversed(self._placeholders), None)):
                self._placeholders.append(self.graph.placeholder(name))
        return self._placeholders[place]

    def _fakes(self, like: Tensor, shape: Sequence[int | str]) -> list[Tensor]:
        """One, or if some sizes are named, one for each of their counts."""
        strides, options = like.stride(), {"dtype": like.dtype, "device": like.device}
        counts = [COUNTS[size] if isinstance(size, str) else (size, size) for size in shape]
        with self.fake_mode:
            if not any(isinstance(size, str) for size in shape):
                return [torch.empty_strided(shape, strides, **options)]  # type: ignore[arg-type]
            return [torch.empty(each, **options) for each in zip(*counts, strict=True)]  # type: ignore[call-overload]


@contextmanager
def _quiet() -> Iterator[None]:
    """Tensors without data log each error that they raise."""
    logger, silence = logging.getLogger(FakeTensorMode.__module__), lambda _: False
    logger.addFilter(silence)
    try:
        yield
    finally:
        logger.removeFilter(silence)


def _methods(name: str) -> tuple[object, ...]:
    return getattr(Tensor, name, None), getattr(TensorBase, name, None)


def _call(func: Any, args: Any, kwargs: Any, value_of: Callable[[Node], Any]) -> Any:
    return func(*map_arg(args, value_of), **map_arg(kwargs, value_of))
