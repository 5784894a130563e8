"""Follows one call of a model, and says what was fused, what was not, and why."""

import random
import sys
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from rich.table import Table
from torch import Tensor, nn
from torch.fx import GraphModule, Interpreter, Node

from xpufuse.capture.forward import Forward, detach, settings_of
from xpufuse.capture.reports import tally
from xpufuse.capture.reports.census import members
from xpufuse.capture.reports.notes import listed, notes_on, show, table
from xpufuse.capture.running import graphs_run_by
from xpufuse.graph.settings import Settings
from xpufuse.recording import Call, record
from xpufuse.runtime.private_names import warn_if_unsupported, why_unsupported
from xpufuse.runtime.torch_internals import Convolution, own_parameters

_SKIPS_CAPTURE = tally.GLOBAL_HOOK, tally.DISPATCH_MODE, tally.TRACED


@dataclass(frozen=True)
class Entry:
    """One call. `reason` says why nothing was fused into it, and `calls` which kernels ran."""

    layer: str
    pattern: str
    reason: str | None
    calls: tuple[Call, ...]

    @property
    def ran(self) -> str:
        return "\n".join(dict.fromkeys(call.ran_in for call in self.calls)) or "PyTorch"


@dataclass
class Explanation:
    entries: list[Entry] = field(default_factory=list)
    # Graph breaks, uncaptured Python, the layout, and the layers that no graph holds.
    notes: list[str] = field(default_factory=list)

    @property
    def fused(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.reason is None]

    @property
    def unfused(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.reason is not None]

    def print(self) -> None:
        show(_table("Fused", self.fused), _table("Not fused", self.unfused), *self.notes)

    def __repr__(self) -> str:
        return f"<Explanation: {len(self.fused)} calls fused, {len(self.unfused)} not>"


def _table(title: str, entries: list[Entry]) -> Table:
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for entry in entries:
        groups[entry.pattern, entry.ran, *filter(None, [entry.reason])].append(entry.layer)
    why = ["Why"] if entries and entries[0].reason else []
    rows = ((len(layers), listed(layers), *cells) for cells, layers in groups.items())
    return table(title, ["Calls", "Layers", "Pattern", "Ran in", *why], rows)


def observed(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Explanation:
    """The model is optimized for this call, whether or not it was before."""
    if warn_if_unsupported():
        return Explanation(notes=[f"The model runs unchanged, because {why_unsupported()}."])
    with ExitStack() as undo:
        if settings_of(model) is None:
            regions = {own: own.region for own in map(Forward.within, model.modules()) if own}
            for forward in detach(model):
                undo.callback(forward.install)
            for own, region in regions.items():
                undo.callback(setattr, own, "region", region)
            Forward(model, Settings()).install()
            undo.callback(detach, model)
        _keep_state(model, undo)
        for each in members(model):  # report() is of the real calls.
            undo.callback(setattr, each.region, "tally", each.region.tally)
            each.region.tally = tally.Tally()
        with graphs_run_by(observer := Observer(model)):
            model(*inputs, **keywords)
        return observer.finish(model)


def _keep_state(model: nn.Module, undo: ExitStack) -> None:
    for buffer in model.buffers():
        if not nn.parameter.is_lazy(buffer):
            undo.callback(lambda kept, value: kept.data.copy_(value), buffer, buffer.clone())
    undo.callback(random.setstate, random.getstate())
    if numpy_random := sys.modules.get("numpy.random"):
        undo.callback(numpy_random.set_state, numpy_random.get_state())
    gpus = {each.device for each in model.parameters() if each.device.type in ("cuda", "xpu")}
    device_type = next((gpu.type for gpu in gpus), "cuda")
    undo.enter_context(torch.random.fork_rng(gpus, device_type=device_type))


class Observer:
    """Runs each graph a node at a time."""

    def __init__(self, model: nn.Module) -> None:
        self.explanation = Explanation()
        # A layer is known by its parameters, which are a graph's inputs.
        self.layers = {
            id(parameter): name.rpartition(".")[0] or name
            for name, parameter in model.named_parameters()
        }
        self.unseen = {
            id(layer.weight)
            for layer in model.modules()
            if isinstance(layer, nn.Linear | Convolution) and "weight" in own_parameters(layer)
        }

    def __call__(self, module: GraphModule, *args: Any) -> Any:
        self.unseen -= set(map(id, args))
        end = getattr(module, "compile_subgraph_reason", None)
        if end is not None and end.graph_break:
            self._note(f"A graph ends early: {end.reason.splitlines()[0]}")
        for note in notes_on(module):
            self._note(note)
        return _Stepper(module, self).run(*args)

    def finish(self, model: nn.Module) -> Explanation:
        for each in members(model):
            for reason in each.region.refusals:
                self._note(f"Some Python runs uncaptured: {reason}")
            if (why := each.region.tally.reason) in _SKIPS_CAPTURE:
                self._note(f"Modules run unchanged, because {why}.")
        if layers := [name for key, name in self.layers.items() if key in self.unseen]:
            self._note(
                f"Layers that were not called, or not captured: {len(layers)} ({listed(layers)})"
            )
        return self.explanation

    def _note(self, text: str) -> None:
        if text not in self.explanation.notes:
            self.explanation.notes.append(text)


class _Stepper(Interpreter):
    def __init__(self, module: GraphModule, observer: Observer) -> None:
        super().__init__(module, garbage_collect_values=True)
        self.extra_traceback = False
        self.observer = observer
        self.layer_of: dict[Node, str] = {}

    def run_node(self, node: Node) -> Any:
        if segment := node.meta.get("segment"):
            inputs, _ = self.fetch_args_kwargs_from_env(node)
            return _Stepper(segment.module, self.observer).run(*inputs)
        with record() as calls:
            result = super().run_node(node)
        inherited = (self.layer_of[each] for each in node.all_input_nodes if each in self.layer_of)
        layer = next(inherited, "")
        if site := node.meta.get("site"):
            entry = Entry(layer, site.pattern, site.reason, tuple(calls))
            self.observer.explanation.entries.append(entry)
        elif isinstance(result, Tensor) and id(result) in self.observer.layers:
            self.layer_of[node] = self.observer.layers[id(result)]
        elif layer and all(self._is_weight(each) for each in node.all_input_nodes):
            self.layer_of[node] = layer  # Such as a weight that was transposed or scaled.
        return result

    def _is_weight(self, node: Node) -> bool:
        return node in self.layer_of or (node.op == "placeholder" and "buffers" in node.name)
