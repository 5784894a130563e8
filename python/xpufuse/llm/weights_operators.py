"""What PyTorch's functions and operators do with a QuantizedWeight."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse.errors import ArgumentError
from xpufuse.llm.libraries import adapt_libraries
from xpufuse.llm.weights_slices import (
    HIDDEN_WRITES,
    SET_DATA,
    WeightSlice,
    as_view_of,
    on_values,
    refuse_write,
)
from xpufuse.ops.quantized.linear import (
    Quantized,
    multiply,
    quantized_linear,
    traced_input_gradient,
    traced_product,
)
from xpufuse.runtime.eligibility import KERNEL_DTYPES, PLAIN_TYPES, is_observed
from xpufuse.runtime.torch_internals import TO_COPY, no_subclass_functions

aten = torch.ops.aten
_FREEZING = Tensor.requires_grad_, Tensor.requires_grad.__set__  # type: ignore[attr-defined]


def call_function(cls: type, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
    """Above autograd, where a product is still one call. Dynamo traces this."""
    kwargs = kwargs or {}
    if func is F.linear and len(args) > 1 and _is_ours_to_run(args[1], args[0], False):
        return quantized_linear(*args, **kwargs)
    if func is torch.addmm and len(args) == 3 and not kwargs:
        bias, x, weight = args
        if _is_ours_to_run(weight, x, True) and x.dim() == 2 and bias.dim() == 1:
            return multiply(x, weight, bias)
    if not torch.compiler.is_compiling() and func in _FREEZING:
        adapt_libraries()
    with no_subclass_functions():
        if func == SET_DATA:
            return _set_data(*args)
        if func in HIDDEN_WRITES and isinstance(args[0], Quantized):
            refuse_write(func.__name__)
        return func(*args, **kwargs)


def call_operator(cls: type, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    if func in _HANDLERS:
        result = _HANDLERS[func](*args, **kwargs)
    else:  # In inference mode, composite operators arrive whole.
        result = func.decompose(*args, **kwargs)
    if result is not NotImplemented:
        return result
    return on_values(func, args, kwargs, Quantized, lambda weight: weight.dequantize())


def _is_weight(weight: Any, x: Any) -> bool:
    return isinstance(weight, Quantized) and not isinstance(x, Quantized)


def _is_ours_to_run(weight: Any, x: Any, transposed: bool) -> bool:
    """A graph keeps the product as it is, for optimize() to find its epilogue."""
    return not is_observed() and _is_weight(weight, x) and weight.transposed == transposed


def _set_data(weight: Any, other: Any) -> None:
    if not isinstance(weight, Quantized) or not isinstance(other, Quantized):
        raise ArgumentError(
            "QuantizedWeight: .data cannot change between quantized and plain; "
            "replace the parameter"
        )
    SET_DATA(weight, other)
    vars(weight).update({name: each for name, each in vars(other).items() if name[0] != "_"})


def _view(weight: Any, transpose: bool = False) -> Any:
    with as_view_of(weight):
        return weight.changed(Tensor.detach, weight.dtype, transpose)


def _slice(weight: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    """Chunked losses take an output layer a few rows at a time."""
    if dim not in (0, -2) or weight.transposed or step < 1 or not _is_plain(weight.codes):
        return NotImplemented
    with as_view_of(weight):
        rows = torch.arange(weight.out_features, device=weight.device)[start:end:step]
        return WeightSlice(weight.look_up(rows)) if len(rows) else NotImplemented


def _to_copy(weight: Any, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    if dtype is not None and not dtype.is_floating_point:
        return NotImplemented
    moving = {"device": device or weight.device, "non_blocking": options.get("non_blocking", False)}
    return weight.changed(lambda inner: inner.to(**moving, copy=True), dtype or weight.dtype)


def _clone(weight: Any, memory_format: Any = None) -> Any:
    if weight.transposed and memory_format == torch.contiguous_format:
        return NotImplemented
    return weight.changed(Tensor.clone, weight.dtype)


def _copy(weight: Any, source: Any, non_blocking: bool = False) -> Any:
    """In place, so that every view of the weight sees it."""
    if not all(isinstance(each, Quantized) for each in (weight, source)):
        return weight if _has_values(weight, source) else NotImplemented
    if _layout(weight) != _layout(source):
        raise ArgumentError(
            f"QuantizedWeight: cannot copy {source} into {weight}, which is quantized differently; "
            "load_state_dict(assign=True) replaces it"
        )
    for ours, theirs in zip(weight.stored_tensors(), source.stored_tensors(), strict=True):
        ours.copy_(theirs)
    return weight


def _has_values(weight: Any, source: Any) -> bool:
    """As when an adapter's file is loaded, which has this very weight dequantized."""
    if not isinstance(weight, Quantized) or not _is_plain(source) or not _is_plain(weight.codes):
        return False
    dtype = min(source.dtype, weight.dtype, key=lambda each: each.itemsize)
    values = weight.dequantize().to(dtype)
    return source.is_floating_point() and values.equal(source.to(values))


def _is_plain(tensor: Any) -> bool:
    """And not a compiler's stand-in."""
    return type(tensor) in PLAIN_TYPES and not tensor.is_meta


def _layout(weight: Any) -> object:
    """All but the values, their device and the dtype that it shows."""
    names, facts = weight.__tensor_flatten__()
    return names, facts[:-1], [(each.shape, each.dtype) for each in weight.stored_tensors()]


def _addmm(bias: Any, x: Any, weight: Any, **factors: Any) -> Any:
    """With the weight turned either way, since a traced backward pass comes here too."""
    if not _is_weight(weight, x) or x.dtype not in KERNEL_DTYPES or x.dim() != 2 or factors:
        return NotImplemented
    if not weight.transposed:
        return NotImplemented if bias is not None else traced_input_gradient(x, weight)
    return traced_product(x, weight, bias) if bias is None or bias.dim() == 1 else NotImplemented


_HANDLERS: dict[object, Callable[..., Any]] = {
    aten.detach.default: _view,
    aten.alias.default: _view,
    aten.t.default: lambda weight: _view(weight, True),
    aten.transpose.int: lambda weight, first, second: _view(weight, (first - second) % 2 == 1),
    aten.permute.default: lambda weight, dims: _view(weight, dims[0] % 2 == 1),
    aten.slice.Tensor: _slice,
    TO_COPY: _to_copy,
    aten.clone.default: _clone,
    aten.copy_.default: _copy,
    aten.mm.default: partial(_addmm, None),
    aten.addmm.default: _addmm,
    aten.embedding.default: lambda weight, rows, *_: (
        NotImplemented if weight.transposed else weight.look_up(rows)
    ),
}
