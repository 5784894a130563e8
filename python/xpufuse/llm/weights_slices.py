"""Slices and other views of a QuantizedWeight, which the codes cannot express."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.runtime.torch_internals import (
    as_subclass,
    no_subclass_functions,
    schema_of,
    tree_map_only,
    wrapper_subclass,
)

SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
# They write to a tensor's memory or hand it out, and no operator's schema shows it.
HIDDEN_WRITES = Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.__setitem__, Tensor.__dlpack__
_READS = Tensor.tolist, Tensor.__repr__, Tensor.__format__
_ARRAYS = Tensor.numpy, Tensor.__array__
_COPIES = Tensor.__deepcopy__, Tensor.__reduce_ex__


class WeightSlice(Tensor):
    """Dequantized values that refuse a write, since it would not reach the weight."""

    plain: Tensor

    @staticmethod
    def __new__(cls: Any, plain: Tensor) -> Any:
        if type(plain) is Tensor:
            own = as_subclass(cls, plain)
        else:  # A compiler's stand-in.
            layout = plain.shape, plain.stride(), plain.storage_offset()
            own = wrapper_subclass(cls, *layout, dtype=plain.dtype, device=plain.device)
        own.plain = plain
        return own

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["plain"], None

    @classmethod
    def __tensor_unflatten__(cls, tensors: dict[str, Tensor], *_: object) -> Any:
        return cls(tensors["plain"])

    @classmethod
    def __torch_function__(cls, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], cls):
            plain = args[0].plain
            if func == SET_DATA or func in HIDDEN_WRITES:
                refuse_write(func.__name__)
            if func in _ARRAYS:
                array = func(plain, *args[1:], **kwargs)
                array.flags.writeable = False
                return array
            if func in _COPIES:
                return func(plain.clone(), *args[1:], **kwargs)
            if func in _READS:
                return func(plain, *args[1:], **kwargs)
        with no_subclass_functions():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        result = func.decompose(*args, **kwargs or {})  # In inference mode, these arrive whole.
        if result is NotImplemented:
            return on_values(func, args, kwargs or {}, cls, lambda each: each.plain)
        return result


def on_values(func: Any, args: Any, kwargs: Any, kind: type, values_of: Any) -> Any:
    """The operator, with plain values for each tensor of the kind. It may not write to those."""
    for index, parameter in enumerate(schema_of(func).arguments):
        value = args[index] if index < len(args) else kwargs.get(parameter.name)
        is_written = parameter.alias_info is not None and parameter.alias_info.is_write
        if is_written or func.overloadpacket is torch.ops.aten.set_:
            tree_map_only(kind, lambda _: refuse_write(func), value)
    is_view = (func.is_view or "unsafe_split" in func.name()) and isinstance(args[0], kind)
    with as_view_of(args[0]) if is_view else nullcontext():
        args, kwargs = tree_map_only(kind, values_of, (args, kwargs))
        result = func(*args, **kwargs)
        return tree_map_only(Tensor, WeightSlice, result) if is_view else result


def as_view_of(weight: Tensor) -> AbstractContextManager[object]:
    """A view shares its base's version counter, which an inference tensor has not."""
    if torch.is_inference_mode_enabled() == weight.is_inference():
        return nullcontext()
    return torch.inference_mode(weight.is_inference())


def refuse_write(func: object) -> NoReturn:
    raise ArgumentError(
        f"QuantizedWeight: {func} would write to a weight that is quantized. Make the change "
        "before quantizing, or after llm.dequantize(model)"
    )
