"""Finds LoRA's base(x) + up(down(x)) · scale, and the layers whose weights are quantized."""

from typing import Any

from torch.fx import Graph, Node

from xpufuse.graph.effects import why_not_delay
from xpufuse.graph.nodes import (
    Site,
    example,
    hint,
    insert,
    is_number,
    live_nodes,
    only_reader,
    replace,
    same_shape,
)
from xpufuse.graph.passes.chains import as_options
from xpufuse.graph.passes.gates import is_linear
from xpufuse.ops.elementwise.steps import Step
from xpufuse.ops.quantized.forms import FORMS, any_linear
from xpufuse.ops.quantized.linear import Quantized


def fuse_adapters(graph: Graph) -> None:
    """Runs after the epilogues are found, which leaves the sum among the steps of `up`."""
    for up in filter(is_linear, live_nodes(graph.nodes)):
        steps = _steps_of(up)
        is_scaled = steps and steps[0][0] == "mul" and is_number(steps[0][1])
        scale = steps.pop(0)[1] if is_scaled else 1.0
        base = steps.pop(0)[1] if steps and steps[0][0] == "add" else None
        down: Any = up.args[0]
        if not isinstance(base, Node) or not _is_adapter(base, down, up):
            continue
        layers = sorted((base, down))
        if any(each in step for step in steps for each in layers) or why_not_delay(layers, up):
            continue
        own_input = None if down.args[0] is base.args[0] else down.args[0]
        options = {"adapter": (down.args[1], up.args[1], scale, own_input), **as_options(steps, up)}
        call = insert(up, any_linear, *base.args, like=up, **options)
        site = Site(" + ".join(["linear", "adapter", *(step[0] for step in steps)]))
        call.meta |= {"producer": "linear", "steps": steps, "site": site}
        replace([*layers, up], call)


def use_quantized_forms(graph: Graph) -> None:
    """Runs late, since the other passes know the plain operators."""
    for node in graph.nodes:
        is_quantized = any(isinstance(example(each), Quantized) for each in node.all_input_nodes)
        if is_quantized and node.target in FORMS:
            node.target = FORMS[node.target]


def _steps_of(linear: Node) -> list[Step]:
    """From its arguments, which unlike its notes have followed the graph's changes."""
    options: Any = linear.kwargs
    activation = [(options["activation"],)] if "activation" in options else []
    residual = [("add", options["residual"])] if "residual" in options else []
    return [*activation, *residual, *options.get("then", ())]


def _is_adapter(base: Node, down: Node, up: Node) -> bool:
    """Whether `up` widens a narrow layer, and is the only reader of that and of a plain layer."""
    return (
        down is not base
        and all(is_linear(each) and not each.kwargs for each in (base, down))
        and only_reader(base) is only_reader(down) is up
        and all(each.args[2] is None for each in (down, up))
        and not any(isinstance(example(each.args[1]), Quantized) for each in (down, up))
        and 2 * hint(example(down.args[1]).size(0)) <= hint(example(down.args[1]).size(1))
        and same_shape(base.args[0], down.args[0])
        and same_shape(base, up)
        and example(base).dtype == example(down).dtype == example(up).dtype
    )
