"""Puts off an output layer, so that it and the loss after it can be one call."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse import functional
from xpufuse.errors import ArgumentError
from xpufuse.graph.passes.losses import CASTS, RESHAPES
from xpufuse.runtime.autocast import autocast_dtype
from xpufuse.runtime.torch_internals import (
    is_recomputed,
    no_subclass_functions,
    tree_map_only,
    wrapper_subclass,
)

_SIZES = ("size", "dim", "numel", "__len__", "is_floating_point")
_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cuda", "is_cpu", "layout", "requires_grad")
_METADATA = {
    *(getattr(Tensor, name) for name in _SIZES),
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
}
_NOT_FUSED = ("weight", "size_average", "reduce")


class _Layer:
    """A linear layer's call that has been put off."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias, self.device_type = weight, bias, x.device.type
        self.cast = None if x.dtype == torch.float64 else autocast_dtype(x)
        self.is_computed = self.has_given_loss = self.is_dropped = False

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device_type, self.cast, enabled=self.cast is not None)

    def __call__(self, x: Tensor) -> Tensor:
        if self.is_dropped:
            raise ArgumentError("optimize: these logits were not kept, as keep_logits is False")
        self.is_computed = True
        with self.autocast():
            return functional.linear(x, self.weight, self.bias)


class LazyLogits(Tensor):
    """Logits that are computed only if anything but a cross-entropy reads them."""

    layer: _Layer
    x: Tensor  # Its rows are arranged as those of these logits.
    compute: Callable[[], Tensor]
    _value: Tensor | None = None

    @classmethod
    def linear(cls, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Self:
        layer = _Layer(x, weight, bias)
        return cls._of(layer, x, layer.cast or x.dtype, lambda: layer(x))

    @classmethod
    def _of(
        cls, layer: _Layer, x: Tensor, dtype: torch.dtype, compute: Callable[[], Tensor]
    ) -> Self:
        logits: Self = _Link.apply(x, layer.weight, layer.bias, dtype)
        logits.layer, logits.x, logits.compute = layer, x, compute
        return logits

    def value(self) -> Tensor:
        if self._value is None:
            # A checkpoint that is under way will not compute it again, so must not track it.
            unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda each: each)
            with torch.enable_grad(), unhooked if is_recomputed() else nullcontext():
                self._value = self.compute()
        return self._value

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with no_subclass_functions():
                return func(*args, **kwargs)
        if args and isinstance(first := args[0], cls) and first._may_wait():
            follow = first._loss if func is F.cross_entropy else first._rearranged
            if (result := follow(func, *args[1:], **kwargs)) is not None:
                return result
        args, kwargs = tree_map_only(cls, cls.value, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.value, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _may_wait(self) -> bool:
        is_spent = self.layer.is_computed or self.layer.is_dropped
        return torch.is_grad_enabled() and not is_spent and not is_recomputed()

    def _rearranged(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Self | None:
        name, x, dtype = getattr(func, "__name__", ""), self.x, self.dtype
        if name == "__getitem__" and _takes_whole_rows(args[0], x):
            x = x[args[0]]
        elif name in CASTS:
            cast = func(x.new_empty([0] * x.dim(), dtype=dtype), *args, **kwargs)
            wide = torch.promote_types(dtype, torch.float32)
            if cast.device != x.device or cast.dtype not in (dtype, wide):
                return None
            dtype = cast.dtype
        elif name in RESHAPES:
            like = func(torch.empty(self.shape, dtype=dtype, device="meta"), *args, **kwargs)
            if like.shape[-1:] != self.shape[-1:] or like.dtype != dtype:
                return None
            x = x.reshape(*like.shape[:-1], x.size(-1))
        else:
            return None
        return self._of(self.layer, x, dtype, lambda: func(self.value(), *args, **kwargs))

    def _loss(self, _: object, /, target: Tensor, **options: Any) -> Tensor | None:
        """F.cross_entropy hands over all of its options by name."""
        unusual = [options.pop(name, None) is not None for name in _NOT_FUSED]
        if any(unusual) or self.dim() != 2 or target.dtype != torch.int64:
            return None
        layer = self.layer
        is_widened = torch.is_autocast_enabled(layer.device_type) and self.dtype != torch.float64
        dtype = torch.float32 if is_widened else self.dtype
        layer.has_given_loss = True
        with layer.autocast():
            return functional.linear_cross_entropy(
                self.x, layer.weight, target, layer.bias, dtype=dtype, **options
            )


def _takes_whole_rows(index: object, x: Tensor) -> bool:
    indices = index if isinstance(index, tuple) else (index,)
    if not all(each is Ellipsis or isinstance(each, slice) for each in indices):
        return False
    reaches_last = Ellipsis in indices or len(indices) == x.dim()
    return not reaches_last or indices[-1] in (Ellipsis, slice(None))


class _Link(torch.autograd.Function):
    """Another autograd.Function takes its inputs as they are, so they need a history."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: object, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        shape = (*x.shape[:-1], weight.size(0))
        return wrapper_subclass(LazyLogits, shape, dtype=dtype, device=x.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        rows = grad.reshape(-1, grad.size(-1))
        return (
            grad @ weight.to(grad.dtype) if needs[0] else None,
            rows.t() @ x.reshape(-1, x.size(-1)).to(grad.dtype) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
            None,
        )
