"""What a product takes over from its neighbours: zero padding, and a BatchNorm in eval."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from xpufuse.graph.effects import memory, why_not_delay, written_after
from xpufuse.graph.escapes import is_exposed, needs_gradient
from xpufuse.graph.nodes import arguments, example, hint, insert, only_reader, operation
from xpufuse.graph.passes.producers import CONVOLUTIONS, Producer, producer_of

# Scaling a smaller weight costs about as much as one more call would.
_SMALL_WEIGHT = 1 << 16


def fold_padding(conv: Producer) -> None:
    pad, padding = conv.args[0], conv.args[4]
    if operation(pad) != "pad" or len(pad.users) != 1:
        return
    found = arguments(pad, input=None, pad=None, mode="constant", value=None)
    if not found or found[2] != "constant" or found[3]:
        return
    dims = example(conv.args[1]).dim() - 2
    sides = [*found[1], *[0] * (2 * dims - len(found[1]))]
    own = padding if isinstance(padding, tuple | list) else [0 if padding == "valid" else padding]
    if not all(isinstance(each, int) and each >= 0 for each in (*sides, *own)):
        return
    if len(sides) > 2 * dims or sides[::2] != sides[1::2]:
        conv.reasons.append("the padding before it differs between two sides")
    elif memory(found[0]) in written_after(pad):
        conv.reasons.append("the unpadded input, which backward would need, is overwritten later")
    elif is_exposed(found[0]) and needs_gradient(conv.nodes[0]):
        conv.reasons.append("the caller may overwrite the unpadded input before backward")
    elif reason := why_not_delay([pad], conv.nodes[0]):
        conv.reasons.append(reason)
    else:
        total = (own[dim % len(own)] + side for dim, side in enumerate(reversed(sides[::2])))
        conv.args[0], conv.args[4] = found[0], tuple(total)
        conv.nodes.insert(0, pad)
        conv.folded.append("pad")


def foldable_batch_norm(product: Node) -> Producer | None:
    """The BatchNorm that follows, if it is in eval and cheaper to apply to the weight."""
    node: Any = only_reader(product)
    if operation(product) not in ("linear", *CONVOLUTIONS) or operation(node) != "batch_norm":
        return None
    norm = producer_of(node)
    if norm is None or norm.args[0] is not product or norm.args[5] or len(product.args) < 2:
        return None
    weight, out = example(product.args[1]), example(product)
    # The scaled weight would be rounded to 16 bits, and in fp16 could underflow or overflow.
    if out.element_size() == 2:
        return None
    weight_size, out_size = (math.prod(map(hint, each.shape)) for each in (weight, out))
    if weight.dim() != out.dim() or weight_size > max(out_size, _SMALL_WEIGHT):
        return None
    return None if example(node).dtype != out.dtype or why_not_delay([product], node) else norm


def fold_batch_norm(product: Producer, norm: Producer) -> None:
    """Each call scales the weight afresh, so it is never stale, and gradients reach both layers."""
    node = norm.nodes[0]
    folded = insert(node, scaled_by_norm, *product.args[1:3], *norm.args[1:5], norm.args[7])
    examples: Any = map_arg(folded.args, example)
    with torch.set_grad_enabled(needs_gradient(node)):
        folded.meta["example_value"] = scaled_by_norm(*examples)
    product.args[1:3] = parts = [insert(node, "__getitem__", folded, at) for at in range(2)]
    for part, value in zip(parts, example(folded), strict=True):
        part.meta["example_value"] = value
    product.nodes.append(node)
    product.folded.append("batch_norm")


def scaled_by_norm(
    weight: Tensor,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The weight and bias of one layer that equals this one and the BatchNorm after it."""
    scale = (variance + eps).rsqrt()
    if gain is not None:
        scale = scale * gain
    offset = (-mean if bias is None else bias - mean) * scale
    if shift is not None:
        offset = offset + shift
    return weight * scale.view(-1, *[1] * (weight.dim() - 1)), offset
