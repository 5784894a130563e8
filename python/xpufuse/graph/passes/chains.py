"""Joins each producer and the elementwise steps after it into one call."""

import torch
from torch.fx import Graph, Node

from xpufuse import functional
from xpufuse.graph.effects import is_observable, memory, why_not_delay, writes, written_after
from xpufuse.graph.escapes import is_exposed
from xpufuse.graph.nodes import (
    Site,
    example,
    insert,
    insert_view,
    is_number,
    is_tensor,
    live_nodes,
    only_reader,
    operation,
    replace,
    same_shape,
    same_sizes,
)
from xpufuse.graph.passes.casts import is_only_rounded_to
from xpufuse.graph.passes.folding import fold_batch_norm, fold_padding, foldable_batch_norm
from xpufuse.graph.passes.producers import CONVOLUTIONS, PARAMETERS, Producer, producer_of
from xpufuse.graph.passes.steps import COMPARISONS, NOTHING, step_of
from xpufuse.graph.passes.strides import has_unknown_strides, is_in_order
from xpufuse.graph.settings import Settings
from xpufuse.ops.activations import ACTIVATIONS
from xpufuse.ops.elementwise.steps import Step

# With nothing after them, PyTorch's own are all that we would call.
_ONLY_WITH_STEPS = ("matmul", "conv3d")
_OTHER_PRODUCTS = ("conv_transpose", "einsum", "baddbmm", "bilinear", "tensordot")


def fuse_producers(graph: Graph, settings: Settings) -> None:
    # Backwards, so that a sum of two producers goes to the later, and neither has far to move.
    for node in live_nodes(reversed(graph.nodes)):
        if (name := operation(node)).startswith(_OTHER_PRODUCTS):
            node.meta["site"] = Site(name, "we have no such operator")
        may_fold = name == "batch_norm" and settings.fold_batch_norm
        if name not in PARAMETERS or (may_fold and foldable_batch_norm(node.all_input_nodes[0])):
            continue
        if (producer := producer_of(node)) is None:
            node.meta["site"] = Site(name, "our operator does not take its arguments")
            continue
        if producer.name in CONVOLUTIONS:
            fold_padding(producer)
        if settings.fold_batch_norm and (norm := foldable_batch_norm(node)):
            fold_batch_norm(producer, norm)
        steps = _follow(producer)
        if not steps and producer.name in _ONLY_WITH_STEPS:
            node.meta["site"] = Site(producer.name, producer.reasons[-1])
        else:
            _emit(producer, steps)


def fuse_lone_chains(graph: Graph) -> None:
    tables = _tables(graph)
    for node in live_nodes(graph.nodes):
        if node in tables:
            continue
        for x in filter(is_tensor, node.all_input_nodes):
            step = step_of(node, x)
            if not step or not example(x).is_floating_point() or _why_not(step, node, x):
                continue
            chain = Producer(functional.pointwise, [x], [node])
            if not _ends_a_chain(step) and (steps := _follow(chain)):
                _emit(chain, [step, *steps])
            elif len(chain.nodes) > 1:  # Only steps that do nothing follow.
                replace(chain.nodes[1:], node)
            break


def _tables(graph: Graph) -> set[Node]:
    """What is computed from ranges alone keeps PyTorch's rounding. A frequency's last bit is then
    multiplied by a position in the thousands, and a logarithm's may choose another bucket."""
    tables: set[Node] = set()
    for node in graph.nodes:
        inputs = [each for each in node.all_input_nodes if not is_number(each)]
        if operation(node) in ("arange", "linspace") or (inputs and tables.issuperset(inputs)):
            tables.add(node)
    return tables


def _follow(producer: Producer) -> list[Step]:
    """Adds to the producer's nodes for as long as each is the only reader of the one before."""
    steps: list[Step] = []
    while not (steps and _ends_a_chain(steps[-1])):
        if isinstance(step := _next_step(producer.nodes), str):
            producer.reasons.append(step)
            break
        producer.nodes.extend(producer.nodes[-1].users)
        steps += [] if step is NOTHING else [step]
    return steps


def _next_step(nodes: list[Node]) -> Step | str:
    """Or why the chain of these nodes ends."""
    value = nodes[-1]
    if (user := only_reader(value)) is None or user.op == "output":
        return "its result has several readers" if len(value.users) > 1 else "the graph ends here"
    name = user.meta.get("producer") or operation(user) or user.name
    if any(value in step for step in user.meta.get("steps", ())):
        return f"the step after it is fused into the {name} that makes its other operand"
    if (step := step_of(user, value)) is None:
        return f"{name} follows, which is not an epilogue's step"
    reason = _why_not(step, user, value) or _why_not_after(nodes, step, user)
    reason = reason or why_not_delay(nodes, user)
    return f"{name} follows, but {reason}" if reason else step


def _ends_a_chain(step: Step) -> bool:
    # Delaying a dropout could change the order in which random numbers are drawn.
    return step[0] in (*COMPARISONS, "dropout")


def _why_not(step: Step, node: Node, value: Node) -> str | None:
    if is_observable(node):
        return "it overwrites a tensor that has other readers"
    before, after = example(value), example(node)
    if not is_tensor(node) or not same_sizes(before.shape, after.shape):
        return "it broadcasts the result to a larger shape"
    if after.dtype != (torch.bool if step and step[0] in COMPARISONS else before.dtype):
        return f"its result is {after.dtype}"
    operands = [example(each) for each in step if is_tensor(each)]
    if writes(node) and any(each.dtype != before.dtype for each in operands):
        return "it works in place on operands of different dtypes"
    if has_unknown_strides(node) and node.all_input_nodes[0] is not value:
        return "its result takes its strides from the other operand"
    # Our backward pass may read what PyTorch's has no need of.
    kept = {memory(each) for each in (node.all_input_nodes if step else [node])} - writes(node)
    if after.requires_grad and kept & written_after(node):
        return "a tensor that backward needs is overwritten later"
    return None


def _why_not_after(nodes: list[Node], step: Step, node: Node) -> str | None:
    """`nodes` are the chain so far."""
    if step is NOTHING:
        is_saved = example(node).requires_grad and operation(nodes[-1]) not in ("add", "sub")
        return "the caller may overwrite that copy" if is_saved and is_exposed(node) else None
    # PyTorch saves nothing for that sum, so backward may pass through it more than once.
    starts_gradient = example(node).requires_grad and not example(nodes[-1]).requires_grad
    if step[0] in ("add", "sub", "rsub") and starts_gradient:
        return "only its other operand needs a gradient"
    if step[0] != "dropout":
        return None
    if not example(node).is_cpu:
        return "only PyTorch's own kernel draws its numbers on a GPU"
    return None if _keeps_its_order(nodes) else "its numbers would be dealt out in another order"


def _keeps_its_order(nodes: list[Node]) -> bool:
    """Whether one call's value would lie in memory as the last of these does."""
    inputs = [] if operation(nodes[0]) in ("linear", "addmm", "mm") else nodes[0].all_input_nodes
    values = [example(each) for each in (*inputs, *nodes) if is_tensor(each)]
    return all(map(is_in_order, values)) or all(
        each.dim() < 2 or (each.dim() == 4 and is_in_order(each.movedim(1, -1))) for each in values
    )


def _emit(producer: Producer, steps: list[Step]) -> None:
    last = producer.nodes[-1]
    name = producer.name
    fused = [*producer.folded, *(step[0] for step in steps)]
    site = Site(" + ".join([name, *fused]), None if fused else "; ".join(producer.reasons))
    if name == "pointwise":
        producer.args.append(tuple(steps))
    else:
        _take_first_addend(producer, steps)
        producer.options |= as_options(steps, last)
    if name == "group_norm" and "then" not in producer.options:
        dtype = example(producer.args[0]).dtype
        if dtype != example(last).dtype and is_only_rounded_to(last, dtype):
            producer.options["out_dtype"] = dtype

    call = insert(last, producer.function, *producer.args, like=last, **producer.options)
    statistics = writes(producer.nodes[0]) if name == "batch_norm" else set()
    call.meta |= {"producer": name, "steps": steps, "writes": statistics, "site": site}
    replace(producer.nodes, call)


def _first_addend(steps: list[Step]) -> Node | None:
    return steps[0][1] if steps and steps[0][0] == "add" and is_tensor(steps[0][1]) else None


def _take_first_addend(producer: Producer, steps: list[Step]) -> None:
    """A linear layer's bias and a GroupNorm's shift come before the activation at no cost."""
    if not (addend := _first_addend(steps)):
        return
    shape, out = example(addend).shape, example(producer.nodes[-1]).shape
    if producer.name == "linear" and producer.args[2] is None and same_sizes(shape, out[-1:]):
        if example(addend).dtype == example(producer.args[1]).dtype:
            producer.args[2] = steps.pop(0)[1]
    elif producer.name == "group_norm" and same_sizes(shape, (*out[:2], *[1] * (len(out) - 2))):
        producer.options["shift"] = insert_view(producer.nodes[-1], "flatten", addend, 1)
        steps.pop(0)


def as_options(steps: list[Step], last: Node) -> dict[str, object]:
    """An activation and a residual take the operators' shortest path."""
    options: dict[str, object] = {}
    rest = list(steps)
    if rest and rest[0][0] in ACTIVATIONS:
        options["activation"] = rest.pop(0)[0]
    addend = _first_addend(rest)
    if addend and same_shape(addend, last):
        options["residual"] = rest.pop(0)[1]
    return {"then": tuple(steps)} if rest else options
