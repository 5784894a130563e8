"""A block's graph in a form for replay, whose sizes do not follow the number of keys.

The new tokens are written to the slots that a table gives. Attention is given the cache's whole
room, with the lengths in a table too, or with a mask that hides the spare places.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from xpufuse import functional
from xpufuse.graph.nodes import example
from xpufuse.graph.passes.attention import unrepeated
from xpufuse.llm.decoding.cache import Form, update_cache
from xpufuse.llm.decoding.calls import is_mask
from xpufuse.llm.decoding.segments import ATTENTIONS, function_of


class Pages(NamedTuple):
    """Stands for the cache. Each sequence has one block, as long as the room."""

    memory: list[Tensor]  # Each layer's keys, and then its values.
    slots: Tensor
    lengths: Tensor
    block_tables: Tensor

    def first_slot(self) -> Tensor:
        """Which is the cache's length before the call."""
        return self.slots[0]


class Static(NamedTuple):
    function: Callable[..., Tensor]
    form: Form | None  # None if the block has no cache.
    after_result: tuple[None, ...] | None  # If the block returns a tuple, the rest of it.


def make_static(graph: Graph) -> Static | None:
    """Changes the graph. It gives nothing if the block may be replayed only as it stands."""
    x, *_, output = graph.nodes
    returned = output.args[0]
    result, *rest = returned if isinstance(returned, tuple) and returned else [returned]
    updates = [node for node in graph.nodes if node.target is update_cache]
    if (
        len(updates) > 1
        or any(each is not None for each in rest)
        or _layout(result) != _layout(x)
        or not stays_on(example(x).device, graph)
        or (attentions := _readers_of_keys(graph)) is None
    ):
        return None
    form = None
    for update in updates:
        cache, key, value, index = update.args[:4]
        form = Form.of(example(key), example(value))
        if form is None or example(key).shape[::2] != example(x).shape[:2]:
            return None
        update.target, update.args, update.kwargs = _write, (cache, key, value, index), {}
        for node in attentions:
            if node.kwargs.get("attn_mask") is None:
                node.target, node.args = _attend, (cache, *node.args)
                node.kwargs = {"scale": node.kwargs.get("scale")}
    output.args = (result,)
    return Static(function_of(graph), form, tuple(rest) if isinstance(returned, tuple) else None)


def _write(pages: Pages, key: Tensor, value: Tensor, index: int) -> list[Tensor]:
    key, value = (each.transpose(1, 2).flatten(0, 1) for each in (key, value))
    keys, values = stored = pages.memory[2 * index : 2 * index + 2]
    functional.write_paged_cache(key, value, keys, values, pages.slots)
    return stored


def _attend(pages: Pages, query: Tensor, keys: Tensor, values: Tensor, scale: Any) -> Tensor:
    tables = pages.block_tables, pages.lengths
    return functional.paged_attention(query[:, :, 0], keys, values, *tables, scale=scale)[
        :, :, None
    ]


def _layout(node: Any) -> object:
    value = example(node)
    return isinstance(value, Tensor) and (value.shape, value.dtype)


def stays_on(device: object, graph: Graph) -> bool:
    values = map(example, graph.nodes)
    return all(each.device == device for each in values if isinstance(each, Tensor))


def _readers_of_keys(graph: Graph) -> list[Node] | None:
    """The attentions to the cache, unless anything else could tell how many keys it has."""
    stored = [each for node in graph.nodes if node.target is update_cache for each in node.users]
    masks = [each for each in graph.nodes if each.op == "placeholder" and is_mask(example(each))]
    attentions, passing = [], {*stored, *masks}
    for node in graph.nodes:
        if node.target not in ATTENTIONS:
            continue
        query, key, value = node.args
        mask, heads = node.kwargs.get("attn_mask"), [unrepeated(key), unrepeated(value)]
        if (
            [heads[0] or key, heads[1] or value] == stored
            and len({example(each).dtype for each in (node, *node.args)}) == 1
            and not (node.kwargs.get("is_causal") or node.kwargs.get("dropout_p"))
            and example(query).shape[:1] == example(key).shape[:1]
            and (example(query).shape[2:-1] == (1,) if mask is None else mask in masks)
        ):
            attentions.append(node)
            for each, head in zip((key, value), heads, strict=True):
                while head and each is not head:
                    passing.add(each)
                    each = each.args[0]
    passing |= {user for each in passing for user in each.users if user.target == "size"}
    readers = {user for each in passing for user in each.users if user.target is not update_cache}
    return attentions if readers <= {*passing, *attentions} else None
