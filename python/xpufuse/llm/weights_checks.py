"""Whether a QuantizedWeight's state holds together. It may come from a file of any origin."""

import math
import sys
from collections.abc import Mapping
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.llm.weights_parts import check_integers, checked_group_size, stored_group_size
from xpufuse.ops.arguments import refusal
from xpufuse.ops.quantized.linear import is_padding
from xpufuse.ops.quantized.matrix import BITS, PANEL_ROWS, RUN_COLUMNS
from xpufuse.runtime.eligibility import KERNEL_DTYPES
from xpufuse.runtime.torch_internals import FakeTensor

_NAME = "QuantizedWeight"
_LONGEST_SIDE = 1 << 30  # As the kernels have it.
_INDICES = torch.int32, torch.int64


def check_state(state: Mapping[str, Any]) -> None:
    _check_facts(state)
    _check_layouts(state)
    codes = state["codes"]
    if type(codes) is Tensor and not codes.is_meta and not _are_values_to_come():
        _check_values(state)


def _check_facts(state: Mapping[str, Any]) -> None:
    if type(kind := state.get("kind")) is not str or kind not in BITS:
        raise refusal(_NAME, "kind", kind, "be 'int8', 'int4' or 'nf4'")
    if type(state.get("transposed")) is not bool:
        raise refusal(_NAME, "transposed", state.get("transposed"), "be True or False")
    for name in ("out_features", "in_features", "stored_group_size"):
        if type(size := state.get(name)) is not int or not 0 < size <= _LONGEST_SIDE:
            raise refusal(_NAME, name, size, "be a whole number from 1 to 2^30")
    if (size := state["stored_group_size"]) % RUN_COLUMNS:
        raise refusal(_NAME, "stored_group_size", size, f"be a multiple of {RUN_COLUMNS}")


def _check_layouts(state: Mapping[str, Any]) -> None:
    kind, features, size = state["kind"], state["in_features"], state["stored_group_size"]
    group, columns = _group_size(state), features
    if size != (needed := stored_group_size(group, features)):
        raise refusal(_NAME, "stored_group_size", size, f"be {needed} for groups of {group}")
    if (order := state.get("order")) is not None or state.get("g_idx") is not None:
        runs = max(1, order.numel() // size) if isinstance(order, Tensor) else 1
        columns = runs * size
        _check_part(state, "order", (columns,), _INDICES)
        _check_part(state, "g_idx", (features,), _INDICES)
    elif group % RUN_COLUMNS and group < features:
        raise refusal(_NAME, "order", None, f"be given for groups of {group}")
    panels = -(-state["out_features"] // PANEL_ROWS)
    words = -(-columns // RUN_COLUMNS) * BITS[kind]  # Of 32 bits.
    table = panels, -(-columns // size), PANEL_ROWS
    _check_part(state, "codes", (panels, words, PANEL_ROWS * 4), (torch.uint8,))
    _check_part(state, "scales", table, tuple(sorted(KERNEL_DTYPES, key=str)))
    if state.get("zeros") is not None:
        if kind == "nf4":
            raise ArgumentError(f"{_NAME}: nf4 has no zeros")
        _check_part(state, "zeros", table, (torch.uint8,))


def _check_part(
    state: Mapping[str, Any], name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
) -> None:
    part, codes = state.get(name), state.get("codes")
    if not isinstance(part, Tensor) or not _is_plain(part):
        raise ArgumentError(f"{_NAME}: {name} must be a plain tensor without a gradient")
    if part.shape != shape or part.dtype not in dtypes:
        kinds = " or ".join(str(each).removeprefix("torch.") for each in dtypes)
        sizes = [state["out_features"], state["in_features"]]
        raise refusal(_NAME, name, part, f"be {kinds} {list(shape)}", weight=sizes)
    # A few bytes in a file could stand for a broadcast tensor of any size.
    if not part.is_contiguous() or part.is_neg():
        raise refusal(_NAME, name, part, "be contiguous")
    if isinstance(codes, Tensor) and part.device != codes.device:
        raise refusal(_NAME, name, part, f"be on {codes.device}, with the codes")


def _is_plain(part: Tensor) -> bool:
    is_dense = part.layout == torch.strided and not part.is_nested
    return type(part) in (Tensor, FakeTensor) and is_dense and not part.requires_grad


def _check_values(state: Mapping[str, Any]) -> None:
    features, order, g_idx = state["in_features"], state.get("order"), state.get("g_idx")
    if state.get("zeros") is not None:
        check_integers("zeros", state["zeros"], 1 << BITS[state["kind"]])
    if order is None or g_idx is None:
        return
    check_integers("order", order, features)
    check_integers("g_idx", g_idx, -(-features // _group_size(state)))
    if features > 1 and not (order[~is_padding(order)].bincount(minlength=features) == 1).all():
        raise ArgumentError(f"{_NAME}: order must name each of the {features} features once")
    groups = g_idx[order].view(-1, state["stored_group_size"])
    if (groups != groups[:, :1]).any():
        raise ArgumentError(f"{_NAME}: order mixes the features of g_idx's groups")


def _are_values_to_come() -> bool:
    """In its format from before zip files, torch.load fills the tensors last. PyTorch checks each
    index as it is used, so the values cannot lead a kernel astray."""
    return any(frame.f_code.co_name == "_legacy_load" for frame, _ in walk_stack(sys._getframe()))


def _group_size(state: Mapping[str, Any]) -> int:
    """The features in a row that share a scale. An NF4 block may straddle rows."""
    size = checked_group_size(state.get("group_size"), state["in_features"])
    return math.gcd(size, state["in_features"]) if state["kind"] == "nf4" else size
