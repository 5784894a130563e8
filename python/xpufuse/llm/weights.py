"""A tensor of 4-bit or 8-bit codes that stands where a layer's weight stood."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from xpufuse import pickles
from xpufuse.errors import ArgumentError
from xpufuse.llm import weights_operators, weights_parts
from xpufuse.llm.libraries import adapt_libraries
from xpufuse.llm.weights_checks import check_state
from xpufuse.ops.quantized.linear import Quantized, in_feature_order
from xpufuse.runtime.torch_internals import wrapper_subclass

_TENSORS = ("codes", "scales", "zeros", "order", "g_idx")
_FACTS = ("kind", "group_size", "stored_group_size", "out_features", "in_features", "transposed")


class QuantizedWeight(Quantized):
    """Looks like a frozen floating-point matrix [out, in], or after `.t()` its transpose.

    F.linear, torch.addmm and F.embedding read the codes. Other operators get the dequantized
    values. Writing to it or to a view of it is an error, except for copying in another such weight,
    or the values that it has.
    """

    group_size: int
    g_idx: Tensor | None  # Kept along with `order`.

    @staticmethod
    def __new__(cls: Any, state: Mapping[str, Any], dtype: torch.dtype) -> Any:
        """A file that is loaded with weights_only can call this."""
        check_state(state)
        return cls._assembled(state, dtype)

    def __init__(self, state: Mapping[str, Any], dtype: torch.dtype) -> None:
        pass

    @classmethod
    def _assembled(cls, state: Mapping[str, Any], dtype: torch.dtype) -> "QuantizedWeight":
        """From a state that is known to hold together, or a compiler's stand-ins for one."""
        if not dtype.is_floating_point:
            raise ArgumentError(f"QuantizedWeight: dtype is {dtype} but must be floating-point")
        weight: QuantizedWeight = wrapper_subclass(
            QuantizedWeight, *_shape_and_strides(state), dtype=dtype, device=state["codes"].device
        )
        vars(weight).update({name: state.get(name) for name in (*_TENSORS, *_FACTS)})
        return weight

    @classmethod
    def from_integers(
        cls,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        *,
        bits: int,
        group_size: int,
        g_idx: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> "QuantizedWeight":
        """weight[o, i] = (codes[o, i] - zeros[o, g]) * scales[o, g], where g = g_idx[i].

        Codes are unsigned. By default zeros are 8 or 128, and g is i // group_size.
        """
        if bits not in (4, 8):
            raise ArgumentError(f"QuantizedWeight: bits is {bits!r} but must be 4 or 8")
        kind = f"int{bits}"
        codes = weights_parts.checked_codes(kind, codes)
        size = weights_parts.checked_group_size(group_size, codes.shape[1])
        state = weights_parts.store(kind, size, codes, scales, zeros, g_idx)
        return cls._assembled(state | {"group_size": group_size}, dtype)

    @classmethod
    def from_nf4(
        cls,
        codes: Tensor,
        absmax: Tensor,
        *,
        group_size: int = 64,
        dtype: torch.dtype = torch.float32,
    ) -> "QuantizedWeight":
        """As in bitsandbytes, absmax has a value for each block of the flattened weight."""
        codes = weights_parts.checked_codes("nf4", codes)
        rows, features = codes.shape
        block = weights_parts.checked_group_size(group_size, features)
        weights_parts.check_table("absmax", absmax, (-(-codes.numel() // block),), codes, block)
        # A block may straddle rows, but these parts of it do not.
        size = math.gcd(block, features)
        starts = torch.arange(0, codes.numel(), size, device=absmax.device)
        scales = absmax[starts // block].view(rows, -1)
        state = weights_parts.store("nf4", size, codes, scales)
        return cls._assembled(state | {"group_size": block}, dtype)

    def integers(self) -> weights_parts.Parts:
        """from_integers' codes, scales, zeros and g_idx, as [out, in] even when transposed."""
        if self.kind == "nf4":
            raise ArgumentError("QuantizedWeight: an nf4 weight has no integer parts")
        size = weights_parts.checked_group_size(self.group_size, self.in_features)
        return weights_parts.restore(self, self.g_idx, size)

    def nf4(self) -> tuple[Tensor, Tensor]:
        """from_nf4's codes and absmax, as [out, in] even when transposed."""
        if self.kind != "nf4":
            raise ArgumentError(f"QuantizedWeight: an {self.kind} weight has no nf4 parts")
        size = math.gcd(self.group_size, self.in_features)
        codes, scales, _, _ = weights_parts.restore(self, self.g_idx, size)
        return codes, scales.flatten()[:: self.group_size // size].contiguous()

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """A plain tensor of the same shape, with values rounded once from fp32."""
        values = in_feature_order(self.fields().dequantize(), self).to(dtype or self.dtype)
        return values.t() if self.transposed else values

    def look_up(self, rows: Tensor) -> Tensor:
        """dequantize()[rows], of a weight that is not transposed."""
        # PyTorch's own lookup refuses the indices that it would refuse for a plain weight.
        torch.embedding(self.scales.new_empty(self.out_features, 1), rows)
        values = in_feature_order(self.fields().dequantize(rows.flatten()), self)
        return values.to(self.dtype).view(*rows.shape, self.in_features)

    @property
    def symmetric(self) -> bool:
        return self.zeros is None

    @property
    def is_reordered(self) -> bool:
        """Whether its groups are not runs of consecutive features."""
        runs = weights_parts.consecutive_groups(self.in_features, self.group_size, self.device)
        return self.g_idx is not None and not self.g_idx.equal(runs)

    @property
    def stored_bytes(self) -> int:
        return sum(each.nbytes for each in self.stored_tensors())

    def checksum(self) -> int:
        """Of its codes and scales, on whichever device they are."""
        parts = self.codes, self.scales
        return sum(int(each.flatten().view(torch.int32).sum()) for each in parts)

    def stored_tensors(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.__tensor_flatten__()[0]]

    def share_memory_(self) -> "QuantizedWeight":
        for each in self.stored_tensors():
            each.share_memory_()
        return self

    def untyped_storage(self) -> torch.UntypedStorage:
        """It has a size and no memory, so PyTorch would share it by reading a null pointer."""
        storage = super().untyped_storage()
        vars(storage)["share_memory_"] = _refuse_sharing
        return storage

    def is_shared(self) -> bool:
        return all(each.is_shared() for each in self.stored_tensors())

    def changed(
        self, change: Callable[[Tensor], Tensor], dtype: torch.dtype, transpose: bool = False
    ) -> "QuantizedWeight":
        """With `change` applied to each of the tensors inside."""
        inner = {name: change(getattr(self, name)) for name in self.__tensor_flatten__()[0]}
        turn = {"transposed": self.transposed != transpose}
        return self._assembled(vars(self) | inner | turn, dtype)

    def __repr__(self, *_: Any, **__: Any) -> str:  # type: ignore[override]
        return (
            f"QuantizedWeight({self.kind}, shape={list(self.shape)}, group_size={self.group_size}, "
            f"dtype={self.dtype}, device={self.device})"
        )

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = [name for name in _TENSORS if getattr(self, name) is not None]
        return names, (*(getattr(self, name) for name in _FACTS), self.dtype)

    @classmethod
    def __tensor_unflatten__(
        cls, tensors: Mapping[str, Tensor], facts: Sequence[Any], *_: object
    ) -> "QuantizedWeight":
        return cls._assembled({**tensors, **dict(zip(_FACTS, facts[:-1], strict=True))}, facts[-1])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"format": pickles.FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict.fromkeys(_TENSORS) | state
        pickles.check_format(state.pop("format", 0))
        if taken := [name for name in state if hasattr(QuantizedWeight, name)]:
            raise ArgumentError(f"QuantizedWeight: a file may not set its {taken[0]}")
        check_state(state)
        codes, (shape, _) = state["codes"], _shape_and_strides(state)
        is_near = self.device.type == codes.device.type or type(codes) is not Tensor
        if self.shape != shape or not self.dtype.is_floating_point or not is_near:
            raise ArgumentError(
                f"QuantizedWeight: it is {self.dtype} {list(self.shape)} on {self.device}, but its "
                f"parts make a floating-point {list(shape)} on {codes.device}"
            )
        self.__class__ = QuantizedWeight
        vars(self).update(state)
        adapt_libraries()

    __torch_function__: Any = classmethod(weights_operators.call_function)
    __torch_dispatch__: Any = classmethod(weights_operators.call_operator)


def _shape_and_strides(state: Mapping[str, Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    shape = state["out_features"], state["in_features"]
    step = -1 if state["transposed"] else 1
    return shape[::step], (shape[1], 1)[::step]


def _refuse_sharing() -> NoReturn:
    raise ArgumentError("QuantizedWeight: its storage holds no values; use weight.share_memory_()")


# Pickles hold the public name. With weights_only, those from before pickles.py need this module's.
QuantizedWeight.__module__ = "xpufuse.llm"
_BY_OLD_NAME = type("QuantizedWeight", (QuantizedWeight,), {"__module__": __name__})
# It holds only tensors and plain values, which are checked as they are loaded.
torch.serialization.add_safe_globals([QuantizedWeight, _BY_OLD_NAME])
