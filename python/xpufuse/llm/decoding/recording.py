"""One kind of call of one block: traced, fused and taped."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.autograd import profiler
from torch.fx import Graph, GraphModule

from xpufuse import recording
from xpufuse.backends import Backend
from xpufuse.fusion.effects import writes
from xpufuse.fusion.rewriting import rewrite
from xpufuse.fusion.settings import Settings
from xpufuse.llm.decoding.cache import update_cache
from xpufuse.llm.decoding.calls import Unrecognised
from xpufuse.llm.decoding.state import BlockState
from xpufuse.llm.decoding.taping import lower
from xpufuse.llm.decoding.tracing import trace
from xpufuse.llm.weights import QuantizedWeight
from xpufuse.ops.quantized.forms import FORMS
from xpufuse.switches import force_kernels, switches

FEW_ROWS = 4

# The switch is the process's, so threads take turns to set it and to set it back.
_switching = threading.Lock()


class Recording:
    def __init__(
        self,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        state: BlockState,
        backend: Backend,
    ) -> None:
        with state.preserved():
            graph = trace(forward, args, kwargs, state.tensor_ids)
        module = GraphModule(nn.Module(), graph)
        placeholders = [node for node in graph.nodes if node.op == "placeholder"]
        self._constants = [
            each.meta["constant"] for each in placeholders if "constant" in each.meta
        ]
        rewrite(module, Settings())
        _refuse_writes_to_inputs(graph)
        _use_quantized_forms(graph)
        module.recompile()
        self._fused = module.forward
        self._choosing = _every_kernel if takes_every_kernel(args[0], backend) else nullcontext
        with self._choosing():
            self._taped = lower(graph, backend)
        self._lock = threading.Lock()

    def __call__(self, inputs: list[Any]) -> Any:
        if recording.listeners or switches.check_finite or profiler._is_profiler_enabled:
            with self._choosing():  # The same kernels, one by one.
                return self._fused(*inputs, *self._constants)
        with self._lock:
            return self._taped(*inputs)


def takes_every_kernel(x: Tensor, backend: Backend) -> bool:
    """Our kernels decline a few rows only for Python's overhead, which a tape has not."""
    return switches.force_kernels or (backend.name in ("cpu", "cuda") and x.shape[0] <= FEW_ROWS)


@contextmanager
def _every_kernel() -> Iterator[None]:
    with _switching, force_kernels():
        yield


def _refuse_writes_to_inputs(graph: Graph) -> None:
    for node in graph.nodes:
        is_in_place = node.target is not update_cache and writes(node)
        if is_in_place and any(each.op == "placeholder" for each in writes(node)):
            raise Unrecognised(f"{node.name} overwrites an argument or a weight")


def _use_quantized_forms(graph: Graph) -> None:
    for node in graph.nodes:
        constants = [each.meta.get("constant") for each in node.all_input_nodes]
        if any(isinstance(each, QuantizedWeight) for each in constants):
            if node.target == "t":
                node.meta["constant"] = constants[0].t()
            node.target = FORMS.get(node.target, node.target)
