"""Between a weight's plain parts, which checkpoints hold, and the matrix that the kernels read.

Kernels take groups of one size that lie side by side. Any other grouping is stored with its columns
sorted by group and padded with zero weights, and x is put in the same order for each product.
"""

import math
from typing import Any

import torch
from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.ops.arguments import describe
from xpufuse.ops.quantized.matrix import (
    BITS,
    RUN_COLUMNS,
    QuantizedMatrix,
    from_panels,
    middle_code,
    pack_codes,
    to_panels,
)
from xpufuse.runtime.eligibility import KERNEL_DTYPES

# The codes, scales, zeros and g_idx of QuantizedWeight.from_integers.
Parts = tuple[Tensor, Tensor, Tensor, Tensor]


def consecutive_groups(features: int, group_size: int, device: torch.device) -> Tensor:
    return torch.arange(features, dtype=torch.int32, device=device) // group_size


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
        raise _error(f"scales is {describe(scales)} but must be float16, bfloat16 or float32")
    check_table("zeros", zeros, shape, codes, group_size)
    _check_integers("zeros", zeros, 1 << BITS[kind])
    check_table("g_idx", g_idx, (features,), codes, group_size)
    _check_integers("g_idx", g_idx, shape[1])

    scales, zeros, g_idx = scales.detach(), zeros.to(torch.uint8), g_idx.int()
    is_symmetric, order = (zeros == middle_code(kind)).all(), None
    size = math.ceil(min(group_size, features) / RUN_COLUMNS) * RUN_COLUMNS
    if (group_size % RUN_COLUMNS and group_size < features) or not g_idx.equal(consecutive):
        places, groups = _arrangement(g_idx, size)
        scales, zeros = scales[:, groups], zeros[:, groups]
        codes = zeros.repeat_interleave(size, 1).index_copy_(1, places, codes)
        # Padding repeats the last feature of its group.
        filled, in_turn = places.sort()
        columns = torch.arange(codes.shape[1], device=codes.device)
        order = in_turn[torch.searchsorted(filled, columns, right=True) - 1]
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


def restore(matrix: QuantizedMatrix, g_idx: Tensor | None, group_size: int) -> Parts:
    """The inverse. A group with no features comes back with a scale of 1."""
    codes, scales = matrix.unpacked_codes(), from_panels(matrix.scales, matrix.rows)
    middle = codes.new_full(scales.shape, middle_code(matrix.kind))
    zeros = middle if matrix.zeros is None else from_panels(matrix.zeros, matrix.rows)
    if g_idx is None:
        g_idx = consecutive_groups(matrix.columns, group_size, codes.device)
        return codes.contiguous(), scales.contiguous(), zeros.contiguous(), g_idx
    places, groups = _arrangement(g_idx, matrix.group_size)
    shape = matrix.rows, math.ceil(len(g_idx) / group_size)
    scales = scales.new_ones(shape).index_copy_(1, groups, scales)
    zeros = zeros.new_full(shape, middle_code(matrix.kind)).index_copy_(1, groups, zeros)
    return codes[:, places].contiguous(), scales, zeros, g_idx


def _arrangement(g_idx: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The stored column of each feature, and the given group of each stored group of that size."""
    counts = torch.bincount(g_idx)
    taken = (counts + size - 1) // size
    padding = taken * size - counts
    sorted_groups, features = torch.sort(g_idx.long(), stable=True)
    places = torch.empty_like(features)
    ranks = torch.arange(len(g_idx), device=g_idx.device)
    places[features] = ranks + (padding.cumsum(0) - padding)[sorted_groups]
    return places, torch.repeat_interleave(taken)


def checked_codes(kind: str, codes: Tensor) -> Tensor:
    if codes.dim() != 2 or codes.numel() == 0:
        raise _error(f"codes is {describe(codes)} but must be a matrix that is not empty")
    _check_integers("codes", codes, 1 << BITS[kind])
    return codes.to(torch.uint8)


def checked_group_size(group_size: int, features: int) -> int:
    if not isinstance(group_size, int) or (group_size < 1 and group_size != -1):
        raise _error(f"group_size is {group_size!r} but must be positive, or -1 for whole rows")
    return features if group_size == -1 else group_size


def check_table(
    name: str, table: Tensor, shape: tuple[int, ...], codes: Tensor, group_size: int
) -> None:
    if table.shape != shape or table.device != codes.device:
        raise _error(
            f"{name} is {describe(table)} but must be {list(shape)}, since codes is "
            f"{describe(codes)} in groups of {group_size}"
        )


def _check_integers(name: str, tensor: Tensor, limit: int) -> None:
    if tensor.is_floating_point() or tensor.is_complex():
        raise _error(f"{name} is {describe(tensor)} but must hold integers")
    least, most = map(int, torch.aminmax(tensor))
    if least < 0 or most >= limit:
        raise _error(f"{name} has {least if least < 0 else most}, outside 0 to {limit - 1}")


def _error(problem: str) -> ArgumentError:
    return ArgumentError(f"QuantizedWeight: {problem}")
