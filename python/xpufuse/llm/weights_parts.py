"""Between a weight's plain parts, which checkpoints hold, and the matrix that the kernels read.

Kernels take groups of one size that lie side by side. Any other grouping is stored with its columns
sorted by group and padded with zero weights, and x is put in the same order for each product.
"""

import math
from typing import Any

import torch
from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.ops.arguments import refusal
from xpufuse.ops.quantized.linear import Quantized, in_feature_order, is_padding
from xpufuse.ops.quantized.matrix import (
    BITS,
    RUN_COLUMNS,
    from_panels,
    middle_code,
    pack_codes,
    to_panels,
)
from xpufuse.runtime.eligibility import KERNEL_DTYPES

_NAME = "QuantizedWeight"
# The codes, scales, zeros and g_idx of its from_integers.
Parts = tuple[Tensor, Tensor, Tensor, Tensor]


def consecutive_groups(features: int, group_size: int, device: torch.device) -> Tensor:
    return torch.arange(features, dtype=torch.int32, device=device) // group_size


def stored_group_size(group_size: int, features: int) -> int:
    return math.ceil(min(group_size, features) / RUN_COLUMNS) * RUN_COLUMNS


def store(
    kind: str,
    group_size: int,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    g_idx: Tensor | None = None,
) -> dict[str, Any]:
    """A QuantizedWeight's state. Only the codes and the group size have been checked."""
    rows, features = codes.shape
    shape = rows, math.ceil(features / group_size)
    consecutive = consecutive_groups(features, group_size, codes.device)
    zeros = codes.new_full(shape, middle_code(kind)) if zeros is None else zeros
    g_idx = consecutive if g_idx is None else g_idx
    check_table("scales", scales, shape, codes, group_size)
    if scales.dtype not in KERNEL_DTYPES:
        raise refusal(_NAME, "scales", scales, "be float16, bfloat16 or float32")
    check_table("zeros", zeros, shape, codes, group_size)
    check_integers("zeros", zeros, 1 << BITS[kind])
    check_table("g_idx", g_idx, (features,), codes, group_size)
    check_integers("g_idx", g_idx, shape[1])

    scales, zeros, g_idx = scales.detach(), zeros.to(torch.uint8), g_idx.int()
    is_symmetric, order = (zeros == middle_code(kind)).all(), None
    size = stored_group_size(group_size, features)
    if (group_size % RUN_COLUMNS and group_size < features) or not g_idx.equal(consecutive):
        runs = g_idx.argsort(stable=True).split(g_idx.bincount().tolist())
        order = torch.cat([torch.cat((run, run[-1:].repeat(-len(run) % size))) for run in runs])
        groups, filled = g_idx[order[::size]], (~is_padding(order)).nonzero()[:, 0]
        scales, zeros, places = scales[:, groups], zeros[:, groups], filled[order[filled].argsort()]
        codes = zeros.repeat_interleave(size, 1).index_copy_(1, places, codes)
    sizes = {"out_features": rows, "in_features": features, "stored_group_size": size}
    return sizes | {
        "kind": kind,
        "transposed": False,
        "codes": pack_codes(codes, kind),
        "scales": to_panels(scales),
        "zeros": None if is_symmetric else to_panels(zeros),
        "order": order,
        "g_idx": None if order is None else g_idx,
    }


def restore(weight: Quantized, g_idx: Tensor | None, group_size: int) -> Parts:
    """The inverse. A group with no features comes back with a scale of 1."""
    matrix, order, middle = weight.fields(), weight.order, middle_code(weight.kind)
    codes, scales = matrix.unpacked_codes(), from_panels(matrix.scales, matrix.rows)
    zeros = codes.new_full(scales.shape, middle)
    if matrix.zeros is not None:
        zeros = from_panels(matrix.zeros, matrix.rows)
    if order is None or g_idx is None:
        g_idx = consecutive_groups(matrix.columns, group_size, codes.device)
        return codes.contiguous(), scales.contiguous(), zeros.contiguous(), g_idx
    groups = g_idx[order[:: matrix.group_size]].long()
    shape = matrix.rows, math.ceil(len(g_idx) / group_size)
    scales = scales.new_ones(shape).index_copy_(1, groups, scales)
    zeros = zeros.new_full(shape, middle).index_copy_(1, groups, zeros)
    return in_feature_order(codes, weight), scales, zeros, g_idx


def checked_codes(kind: str, codes: Tensor) -> Tensor:
    if codes.dim() != 2 or codes.numel() == 0:
        raise refusal(_NAME, "codes", codes, "be a matrix that is not empty")
    check_integers("codes", codes, 1 << BITS[kind])
    return codes.to(torch.uint8)


def checked_group_size(group_size: object, features: int) -> int:
    if not isinstance(group_size, int) or (group_size < 1 and group_size != -1):
        raise refusal(_NAME, "group_size", group_size, "be positive, or -1 for whole rows")
    return features if group_size == -1 else group_size


def check_table(
    name: str, table: Tensor, shape: tuple[int, ...], codes: Tensor, group_size: int
) -> None:
    if table.shape != shape or table.device != codes.device:
        raise refusal(_NAME, name, table, f"be {list(shape)}", codes=codes, group_size=group_size)


def check_integers(name: str, tensor: Tensor, limit: int) -> None:
    if tensor.is_floating_point() or tensor.is_complex():
        raise refusal(_NAME, name, tensor, "hold integers")
    least, most = map(int, torch.aminmax(tensor))
    if least < 0 or most >= limit:
        found = least if least < 0 else most
        raise ArgumentError(f"{_NAME}: {name} has {found}, outside 0 to {limit - 1}")
