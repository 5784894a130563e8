"""Puts off an output layer, so that it and the loss after it can be one call."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from xpufuse import functional
from xpufuse.capture.losses.logit_formula import LogitFormula
from xpufuse.errors import ArgumentError
from xpufuse.graph.passes.losses import CASTS, RESHAPES
from xpufuse.ops.elementwise.steps import Step
from xpufuse.runtime.autocast import autocast_dtype
from xpufuse.runtime.torch_internals import (
    is_recomputed,
    no_subclass_functions,
    tree_map_only,
    version,
    wrapper_subclass,
)

_SIZES = ("size", "dim", "numel", "__len__", "is_floating_point")
_PROPERTIES = ("shape", "ndim", "dtype", "device", "is_cuda", "is_cpu", "layout", "requires_grad")
_METADATA = {
    *(getattr(Tensor, name) for name in _SIZES),
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
}
_NOT_FUSED = ("weight", "size_average", "reduce")
# gather() refuses every negative index, where a loss would ignore -100.
_NO_INDEX = torch.iinfo(torch.int64).min


class Layer:
    """A linear layer's call that has been put off."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias, self.device_type = weight, bias, x.device.type
        self.cast = None if x.dtype == torch.float64 else autocast_dtype(x)
        self.is_computed = self.is_dropped = False
        self._versions = self._present_versions()
        # Its result, and then all that was made of that.
        self.results: list[weakref.ref[LazyLogits]] = []
        # Those that its result went through on the way to a cross-entropy.
        self.spent_formulas: set[LogitFormula] = set()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device_type, self.cast, enabled=self.cast is not None)

    def __call__(self, x: Tensor) -> Tensor:
        if self.is_dropped or self._versions != self._present_versions():
            raise ArgumentError("optimize: these logits were not kept, as keep_logits is False")
        self.is_computed = True
        with self.autocast():
            return functional.linear(x, self.weight, self.bias)

    def compute(self) -> None:
        """All the results that are still held, or a later write to one would reach its copies."""
        # A checkpoint that is under way will not compute them again, so must not track them.
        unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda each: each)
        with torch.enable_grad(), unhooked if is_recomputed() else nullcontext():
            for reference in self.results:
                if (logits := reference()) is not None and not isinstance(logits.source, Tensor):
                    logits.source = logits.source()

    def settle(self) -> None:
        """When the model's call ends. Only a cross-entropy's own logits may be withheld."""
        held = {each.formula for reference in self.results if (each := reference()) is not None}
        if held - self.spent_formulas:
            self.compute()

    def _present_versions(self) -> list[int]:
        return [version(each) for each in (self.weight, self.bias) if each is not None]


class LazyLogits(Tensor):
    """Logits that are computed only if anything reads them but a cross-entropy, or a gather of
    their log-softmax."""

    layer: Layer
    x: Tensor  # Its rows are arranged as those of these logits.
    formula: LogitFormula
    earlier_formulas: tuple[LogitFormula, ...] = ()
    # How to compute them, and then their value.
    source: Callable[[], Tensor] | Tensor

    @classmethod
    def linear(
        cls, x: Tensor, weight: Tensor, bias: Tensor | None = None, then: Sequence[Step] = ()
    ) -> Self:
        layer = Layer(x, weight, bias)
        logits = cls._of(layer, x, layer.cast or x.dtype, LogitFormula(), lambda: layer(x))
        for name, *operands in then:
            logits = getattr(logits, name)(*operands)
        return logits

    @classmethod
    def _of(
        cls,
        layer: Layer,
        x: Tensor,
        dtype: torch.dtype,
        formula: LogitFormula,
        compute: Callable[[], Tensor],
    ) -> Self:
        logits: Self = _Link.apply(x, layer.weight, layer.bias, dtype, formula)
        logits.layer, logits.x, logits.formula, logits.source = layer, x, formula, compute
        layer.results.append(weakref.ref(logits))
        return logits

    def value(self) -> Tensor:
        if not isinstance(self.source, Tensor):
            self.layer.compute()
        return cast(Tensor, self.source)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            with no_subclass_functions():
                return func(*args, **kwargs)
        if args and isinstance(first := args[0], cls) and first._may_wait():
            name = getattr(func, "__name__", "")
            follow: Callable[..., Tensor | None] = first._followed
            if func is F.cross_entropy:
                follow = first._loss
            elif name == "gather":
                follow = first._gathered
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

    def _followed(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Self | None:
        name, x, dtype, formula = getattr(func, "__name__", ""), self.x, self.dtype, self.formula
        if name == "__getitem__" and _takes_whole_rows(args[0], x):
            x = x[args[0]]
        elif name in RESHAPES:
            like = func(torch.empty(self.shape, dtype=dtype, device="meta"), *args, **kwargs)
            if like.shape[-1:] != self.shape[-1:] or like.dtype != dtype:
                return None
            x = x.reshape(*like.shape[:-1], x.size(-1))
        elif name in CASTS or (name == "log_softmax" and self._is_last(*args, **kwargs)):
            like = func(x.new_empty([0] * x.dim(), dtype=dtype), *args, **kwargs)
            wide = torch.promote_types(dtype, torch.float32)
            if like.device != x.device or like.dtype not in (dtype, wide):
                return None
            dtype = like.dtype
            formula = formula if name in CASTS else formula._replace(is_normalized=True)
        elif not kwargs and (longer := formula.then(name, *args)):
            formula = longer
        else:
            return None

        def compute() -> Tensor:
            # By then autocast, which widens a log-softmax on a GPU, may have begun or ended.
            with torch.autocast(x.device.type, enabled=False):
                value = self.value().to(dtype) if name == "log_softmax" else self.value()
                return cast(Tensor, func(value, *args, **kwargs))

        logits = self._of(self.layer, x, dtype, formula, compute)
        logits.earlier_formulas = (*self.earlier_formulas, self.formula)
        return logits

    def _is_last(self, dim: object = None, *_: object, **options: object) -> bool:
        return "out" not in options and isinstance(dim, int) and dim in (-1, self.dim() - 1)

    def _gathered(self, _: object, /, dim: object, index: Tensor, **options: Any) -> Tensor | None:
        fits = index.dim() == self.dim() and index.shape[:-1] == self.shape[:-1]
        is_plain = not options and index.dtype == torch.int64 and index.numel() > 0
        if not (self.formula.is_normalized and self._is_last(dim) and fits and is_plain):
            return None
        return self._log_probs(index, _NO_INDEX).to(self.dtype)

    def _loss(self, _: object, /, target: Tensor, **options: Any) -> Tensor | None:
        """F.cross_entropy hands over all of its options by name."""
        unusual = [options.pop(name, None) is not None for name in _NOT_FUSED]
        if any(unusual) or self.dim() != 2 or target.dim() != 1 or target.dtype != torch.int64:
            return None
        layer, scale = self.layer, self.formula.inner
        is_widened = torch.is_autocast_enabled(layer.device_type) and self.dtype != torch.float64
        dtype = torch.float32 if is_widened else self.dtype
        # A factor can go into the layer's input, unless that might leave fp16's range.
        is_linear = scale == 1 or (layer.cast or self.x.dtype) != torch.float16
        if is_linear and self.formula.outer is None:
            x, bias = self.x, layer.bias
            if scale != 1:
                x, bias = x * scale, None if bias is None else bias * scale
            with layer.autocast():
                loss = functional.linear_cross_entropy(
                    x, layer.weight, target, bias, dtype=dtype, **options
                )
        elif options["label_smoothing"] == 0:
            ignored = options["ignore_index"]
            chosen = self._log_probs(target[:, None], ignored)
            counted = torch.where(target == ignored, -100, 0)
            loss = F.nll_loss(chosen, counted, reduction=options["reduction"]).to(dtype)
        else:
            return None
        layer.spent_formulas |= {*self.earlier_formulas, self.formula}
        return loss

    def _log_probs(self, target: Tensor, ignore_index: int) -> Tensor:
        layer, scale, softcap = self.layer, self.formula.scale, self.formula.outer
        options: dict[str, Any] = {"scale": scale, "softcap": softcap, "ignore_index": ignore_index}
        with layer.autocast():
            found = functional.linear_log_probs(self.x, layer.weight, target, layer.bias, **options)
        return found.log_probs


def _takes_whole_rows(index: object, x: Tensor) -> bool:
    indices = index if isinstance(index, tuple) else (index,)
    if not all(each is Ellipsis or isinstance(each, slice) for each in indices):
        return False
    reaches_last = Ellipsis in indices or len(indices) == x.dim()
    return not reaches_last or indices[-1] in (Ellipsis, slice(None))


class _Link(torch.autograd.Function):
    """Another autograd.Function takes its inputs as they are, so they need a history."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, dtype: torch.dtype, formula: LogitFormula
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.formula = formula
        shape = (*x.shape[:-1], weight.size(0))
        logits: Tensor = wrapper_subclass(LazyLogits, shape, dtype=dtype, device=x.device)
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved: list[Any] = [None if x is None else x.to(grad.dtype) for x in ctx.saved_tensors]
        (x, weight, bias), needs = saved, ctx.needs_input_grad
        if ctx.formula != LogitFormula():
            grad = ctx.formula.backward(F.linear(x, weight, bias), grad)
        rows = grad.reshape(-1, grad.size(-1))
        return (
            grad @ weight if needs[0] else None,
            rows.t() @ x.reshape(-1, x.size(-1)) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
            None,
            None,
        )
