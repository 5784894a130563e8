"""Cuts a rewritten graph into segments, each of which is one call and one autograd node."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from xpufuse.capture.dynamo import active_ddp
from xpufuse.capture.replay import copies
from xpufuse.capture.replay.extraction import (
    extract,
    hand_on_bases,
    inputs_of,
    is_pinned,
    launches,
    unpacks,
)
from xpufuse.capture.replay.obstacles import why_not_graph, why_not_node
from xpufuse.graph.effects import is_input, memory, writes
from xpufuse.graph.escapes import needs_gradient, roots_of
from xpufuse.graph.nodes import bytes_of, example, is_in_place
from xpufuse.graph.settings import Settings
from xpufuse.runtime.backends import device_graphs

# A replay, with its copies, costs the host about as much as two calls.
FEWEST_KERNELS = 3
# A segment hands over all its gradients at once, and DDP can overlap only with what follows.
MOST_GRADIENT_BYTES = 64 * 2**20
# Without DDP it may have this many large layers, whose gradients are not copied.
MOST_LARGE_LAYERS = 6
# A layer keeps the device busy for longer than the host takes to call it, if its parameters are
# more than this, or if they are large and its output is not small beside them.
MOST_BYTES_OF_A_CALL = 128 * 2**20
SMALL_OUTPUT = 1 / 16

# Equal to no node's roots.
_ENDED: frozenset[object] = frozenset({None})


def partition(module: GraphModule, settings: Settings) -> None:
    """On a GPU, replaces the segments by calls, and notes under `unreplayed` why the rest stays."""
    graph = module.graph
    for body in {node.meta["checkpointed"] for node in graph.nodes if "checkpointed" in node.meta}:
        partition(body, settings)
    tensors = (each for node in graph.nodes if isinstance(each := example(node), Tensor))
    device = next((t.device for t in tensors if t.device.type in device_graphs.GRAPH_CLASSES), None)
    if device is None:
        return
    unreplayed: dict[str, list[str]] = module.meta.setdefault("unreplayed", defaultdict(list))
    if reason := device_graphs.why_no_graphs(device) or why_not_graph(graph, settings):
        unreplayed[reason].append("a whole graph")
        return
    _gather(graph)
    runs = [part for run in _runs(graph, device, unreplayed) for part in _by_size(run)]
    for nodes in runs:
        hand_on_bases(nodes)
        names = [node.name for node in nodes if launches(node)]
        if not (reason := _why_not_run(nodes)):
            extract(graph, nodes, device)
        elif names:
            unreplayed[reason] += names
    module.recompile()


def _why_not_run(nodes: Sequence[Node]) -> str | None:
    if sum(map(launches, nodes)) < FEWEST_KERNELS:
        return "there are too few calls in a row to gain from it"
    inputs, written = inputs_of(nodes), set().union(*map(writes, nodes))
    if any(memory(each) in written and not is_input(each) for each in inputs):
        return "it overwrites a value from before its segment"
    if any(map(needs_gradient, nodes)) and not any(map(is_pinned, inputs)):
        return "without parameters, one block's calls cannot be told from another's"
    return None


def _gather(graph: Graph) -> None:
    """So that no cut falls between a call and the unpacking of its results."""
    for node in list(graph.nodes):
        if unpacks(node) and len(sources := node.all_input_nodes) == 1 and not is_input(*sources):
            sources[0].append(node)


def _runs(
    graph: Graph, device: torch.device, unreplayed: dict[str, list[str]]
) -> Iterator[list[Node]]:
    """The longest runs of nodes that one node of autograd's can stand for.

    They have the same roots, or one output would lose the gradient that it gets through another.
    """
    roots = roots_of(graph)
    run: list[Node] = []
    shared_roots: frozenset[object] | None = None
    for node in graph.nodes:
        if is_input(node) or node.op == "output":
            continue
        reason = why_not_node(node, device) or _why_not_write(node, run) or _why_not_size(node)
        parts_ways = bool(shared_roots and roots[node]) and roots[node] != shared_roots
        if reason or (parts_ways and not unpacks(node)):
            yield run
            run, shared_roots, parts_ways = [], None, False
        if reason:
            if "checkpointed" not in node.meta:  # Its body has segments of its own.
                unreplayed[reason].append(node.name)
        elif run or not unpacks(node):
            run.append(node)
            # One of a call's results may be watched, so the run ends when they are unpacked.
            shared_roots = _ENDED if parts_ways else shared_roots or roots[node]
    yield run


def _by_size(run: list[Node]) -> Iterator[list[Node]]:
    """Cuts where the fewest tensors cross, among the places that leave a segment half full."""
    limit = MOST_GRADIENT_BYTES
    largest = max((_bytes(_trained_by(node)) for node in run), default=0)
    if (ddp := active_ddp()) is not None:
        limit = min(limit, ddp.bucket_bytes_cap)
    elif largest > copies.LARGE_GRADIENT_BYTES:
        limit = MOST_LARGE_LAYERS * largest
    start = 0
    while start < len(run):
        trained: set[Node] = set()
        cuts: list[tuple[bool, int, int]] = []
        awaited: dict[Node, set[Node]] = {}
        for at, node in enumerate(run[start:], start):
            if trained and not unpacks(node):
                cuts.append((2 * _bytes(trained) < limit, len(awaited), -at))
            trained |= _trained_by(node)
            if cuts and _bytes(trained) > limit:
                end = -min(cuts)[2]
                break
            if not isinstance(example(node), int | torch.SymInt):
                awaited[node] = set(node.users)
            awaited = {each: rest for each, users in awaited.items() if (rest := users - {node})}
        else:
            end = len(run)
        yield run[start:end]
        start = end


def _trained_by(node: Node) -> set[Node]:
    return {each for each in node.all_input_nodes if is_pinned(each) and needs_gradient(each)}


def _bytes(nodes: set[Node]) -> int:
    return sum(map(bytes_of, nodes))


def _why_not_size(node: Node) -> str | None:
    size = _bytes(_trained_by(node))
    if size <= copies.LARGE_GRADIENT_BYTES:
        return None
    is_linear = "linear" in node.meta.get("producer", "")
    if is_linear and bytes_of(node) <= SMALL_OUTPUT * size and size <= MOST_BYTES_OF_A_CALL:
        return None
    return "its parameters are so large that the device is the slower side"


def _why_not_write(node: Node, run: Sequence[Node]) -> str | None:
    """A replay works on copies of the values that were made before it."""
    if not (written := writes(node)):
        return None
    for source in (each for reader in (*run, node) for each in reader.all_input_nodes):
        if memory(source) in written and source not in run and not is_input(source):
            return "it overwrites a value from before its segment"
    gains_history = is_in_place(node) and needs_gradient(node)
    if any(is_input(each) and (gains_history or needs_gradient(each)) for each in written):
        return "it overwrites an input that needs a gradient"
    return None
